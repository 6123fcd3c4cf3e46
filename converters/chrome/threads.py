"""Scheduling and samples as plain slices, since the format has no tracks of its own for them."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, is_in, is_valid, labels, nullable, to_numpy
from tracekit.columns.strings import map_to_ids
from tracekit.converters.timeline.applications import ProcessTracks
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Samples, Shape, Slices, Threads, ThreadStates
from tracekit.converters.timeline.threads import runs
from tracekit.converters.timeline.tracks import Section

# As in Perfetto's own thread tracks, a thread that waits for work is a gap.
_NOT_DRAWN = ("sleeping", "idle")


def as_slices(canvas: Canvas, shapes: Iterable[Shape]) -> Iterator[Shape]:
    threads = _ThreadTracks(canvas)
    for shape in shapes:
        if isinstance(shape, Threads):
            threads.learn_names(shape)
        elif isinstance(shape, ThreadStates):
            yield from _states(threads, shape)
            yield from runs(canvas, shape, is_valid(shape.rows["cpu"]))
        elif isinstance(shape, Samples):
            yield _samples(threads, shape)
        else:
            yield shape


class _ThreadTracks:
    def __init__(self, canvas: Canvas) -> None:
        self._canvas, self._processes = canvas, ProcessTracks(canvas)
        self._names: dict[tuple[str, int], str] = {}

    def learn_names(self, threads: Threads) -> None:
        for row in threads.rows.to_pylist():
            if row["comm"]:
                self._names[threads.machine, row["tid"]] = row["comm"]

    def of(self, machine: str, tids: pa.Array, event: str | None = None) -> Array:
        """Return each thread's track of states, or the one under it for samples of `event`."""
        tracks = self._canvas.tracks
        group = tracks.get(self._canvas.machine_group(machine), "Threads", Section.THREADS)

        def track(tid: int | None) -> int:
            name = "unknown thread"
            if tid is not None:
                name = f"{self._names.get((machine, tid), 'thread')} [{tid}]"
            title = f"{name} {event} samples" if event else name
            if process := self._processes.group_of_thread(machine, tid):
                title = title if event else f"{name} states"
                return tracks.get(process, title, Section.THREADS, tid or 0)
            return tracks.get(group, title, Section.THREADS, tid or 0)

        return map_to_ids(track, tids)


def _states(threads: _ThreadTracks, states: ThreadStates) -> Iterator[Slices]:
    rows = states.rows.filter(~is_in(states.rows["state"], *_NOT_DRAWN))
    if len(rows):
        yield Slices(
            "thread_state",
            threads.of(states.machine, rows["tid"]),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            rows["state"],
            {"cpu": rows["cpu"], "waker_tid": rows["waker_tid"]},
        )


def _samples(threads: _ThreadTracks, samples: Samples) -> Slices:
    """Draw instants named by the leaf function, with the stack folded as flame graph tools do."""
    rows, stacks = samples.rows, samples.stacks
    functions = stacks.functions.dictionary_decode().take(stacks.frames)
    folded = pc.binary_join(pa.LargeListArray.from_arrays(nullable(stacks.bounds), functions), ";")
    leaves = functions.take(nullable(stacks.bounds[1:] - 1, np.diff(stacks.bounds) > 0))
    return Slices(
        "sample",
        threads.of(samples.machine, rows["tid"], samples.event),
        to_numpy(rows["ts"]),
        None,
        labels(samples.stack, leaves.fill_null(samples.event)),
        {"cpu": rows["cpu"], "period": rows["period"], "stack": labels(samples.stack, folded)},
    )
