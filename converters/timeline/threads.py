"""Each machine's threads and their states. How to show them is up to the format."""

from collections.abc import Iterator

from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Shape, Threads, ThreadStates

_COLUMNS = (
    *("dur", "pid", "tid", "comm", "cpu", "state"),
    *("waker_tid", "_waker_cpu", "_end_state", "_priority"),
)


def draw(canvas: Canvas) -> Iterator[Shape]:
    # A viewer that only numbers machines, as they appear, then tends to show their domain ids.
    for source, machine in sorted(
        canvas.machine_of.items(), key=lambda item: canvas.domain_of.get(item[1], ("~", 0))
    ):
        for rows in canvas.tables.batches("_threads", ["pid", "tid", "comm"], source):
            yield Threads(machine, rows)
    for source, rows in canvas.by_source("thread_states", _COLUMNS):
        yield ThreadStates(canvas.machine_of[source], rows)
