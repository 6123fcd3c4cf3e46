"""Each machine's threads and their states. How to show them is up to the format."""

from collections.abc import Iterator

from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Shape, Threads, ThreadStates

_COLUMNS = (
    *("dur", "pid", "tid", "comm", "cpu", "state"),
    *("waker_tid", "_waker_cpu", "_end_state", "_priority"),
)


def draw(canvas: Canvas) -> Iterator[Shape]:
    for source, machine in canvas.machine_of.items():
        for rows in canvas.tables.batches("_threads", ["pid", "tid", "comm"], source):
            yield Threads(machine, rows)
    for source, rows in canvas.by_source("thread_states", _COLUMNS):
        yield ThreadStates(canvas.machine_of[source], rows)
