"""Each machine's threads and their states. How to show them is up to the format."""

from collections.abc import Iterator

from tracekit.columns.arrow import Mask, filtered, is_in, is_valid, to_numpy
from tracekit.columns.strings import map_to_ids, map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Shape, Slices, Threads, ThreadStates
from tracekit.converters.timeline.tracks import Section

_COLUMNS = (
    *("dur", "pid", "tid", "comm", "cpu", "state"),
    *("waker_tid", "_waker_cpu", "_end_state", "_priority"),
)


def draw(canvas: Canvas) -> Iterator[Shape]:
    # A viewer that only numbers machines, as they appear, then tends to show their domain ids.
    for source, machine in sorted(
        canvas.machine_of.items(), key=lambda item: canvas.domain_of(item[1]) or ("~", 0)
    ):
        for rows in canvas.tables.batches("_threads", ["pid", "tid", "comm", "cgroup"], source):
            yield Threads(machine, rows)
    for source, rows in canvas.by_source("thread_states", _COLUMNS):
        states = ThreadStates(canvas.machine_of[source], rows)
        yield states
        if rows["cpu"].null_count:
            yield from runs(canvas, states, ~is_valid(rows["cpu"]))


def runs(canvas: Canvas, states: ThreadStates, wanted: Mask) -> Iterator[Slices]:
    """Draw the running rows among `wanted` as plain slices, on a track for each CPU."""

    def track(cpu: int | None) -> int:
        name = "Unknown CPU scheduling" if cpu is None else f"CPU {cpu} scheduling"
        return canvas.tracks.get(canvas.machine_group(states.machine), name, Section.CPUS, cpu or 0)

    chosen = wanted & is_in(states.rows["state"], "running")
    if chosen.any():
        rows = filtered(states.rows, chosen)
        yield Slices(
            "thread_run",
            map_to_ids(track, rows["cpu"]),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            map_to_text(lambda comm: comm or "unknown", rows["comm"]),
            {"pid": rows["pid"], "tid": rows["tid"], "end_state": rows["_end_state"]},
        )
