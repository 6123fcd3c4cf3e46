"""The samples that make a profile, with their call stacks."""

from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from tracekit.analysis.profile.stacks import Functions, read_stacks
from tracekit.columns.arrow import Int64s, as_text, contiguous, filtered, is_in, nullable, to_numpy
from tracekit.columns.groups import distinct
from tracekit.columns.rows import spread
from tracekit.columns.strings import map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import CallStacks, Samples, Shape, Slices
from tracekit.converters.timeline.tracks import Section

_CPU_TIME = "CPU time (ns)"
_COLUMNS = ("event", "period", "cpu", "pid", "tid", "comm", "mode", "stack")
_UNKNOWN = "[unknown]"
# Enough to size a function that takes 1% of the time to within a tenth.
_OVERVIEW_SAMPLES = 10_000


def draw(canvas: Canvas) -> Iterator[Shape]:
    recorded = canvas.tables.rows("_sampled_events")
    # Tracepoint hits would swamp a profile, so they are the last resort.
    profiled = [row for row in recorded if row["kind"] != "tracepoint"] or recorded
    several_units = len({row["event"] if row["kind"] != "clock" else None for row in profiled}) > 1
    clocks = {row["event"] for row in profiled if row["kind"] == "clock"}
    stacks = None
    for source in dict.fromkeys(row["source"] for row in profiled):
        events = dict.fromkeys(row["event"] for row in profiled if row["source"] == source)
        machine = canvas.machine_of[source]
        overview = _Overview(canvas, source, next(iter(events)))
        for batch in canvas.batches("samples", _COLUMNS, source):
            for event in events:
                rows = filtered(batch, is_in(batch["event"], event))
                if len(rows):
                    stacks = stacks or _Stacks(canvas)
                    stack, firsts = distinct(rows["stack"])
                    used = stacks.select(to_numpy(rows["stack"])[firsts])
                    roots = (machine, event) if several_units else (machine,)
                    measure = _CPU_TIME if event in clocks else event
                    yield Samples(machine, event, measure, rows, stack, used, roots)
                    yield from overview.draw(event, rows, stacks)


class _Overview:
    """A row of one event's samples in a machine's group, so that an area there has a flame graph.

    Samples belong to threads, which Perfetto does not group by machine.
    """

    def __init__(self, canvas: Canvas, source: str, event: str) -> None:
        self._canvas, self._source, self._event = canvas, source, event
        batches = canvas.tables.batches("samples", ["event"], source)
        count = sum(int(is_in(batch["event"], event).sum()) for batch in batches)
        self._one_in = -(-count // _OVERVIEW_SAMPLES)
        # A fixed stride could fall in step with the CPUs' turns.
        self._random = np.random.default_rng(0)

    def draw(self, event: str, rows: pa.RecordBatch, stacks: "_Stacks") -> Iterator[Slices]:
        if event != self._event:
            return
        if not len(
            rows := filtered(rows, self._random.integers(self._one_in, size=len(rows)) == 0)
        ):
            return
        canvas, share = self._canvas, f", 1 in {self._one_in:,}" * (self._one_in > 1)
        name = f"{event.partition('/')[0]} samples{share}"
        track = canvas.tracks.get(canvas.source_group(self._source), name, Section.KERNEL)
        own = stacks.select(to_numpy(rows["stack"]))
        leaves = nullable(own.bounds[1:] - 1, np.diff(own.bounds) > 0)
        yield Slices(
            "machine_sample",
            np.full(len(rows), track, np.int32),
            to_numpy(rows["ts"]),
            None,
            map_to_text(lambda name: name or _UNKNOWN, own.functions.take(own.frames).take(leaves)),
            {"comm": rows["comm"], "tid": rows["tid"]},
            call_stacks=own,
        )


class _Stacks:
    def __init__(self, canvas: Canvas) -> None:
        functions = Functions()
        self._stacks, self._functions = read_stacks(canvas.tables, functions), functions.table()

    def select(self, ids: Int64s) -> CallStacks:
        """Gather these stacks, each from its root. One that the table lacks has no frames."""
        ids = ids.clip(max=len(self._stacks.starts) - 1)
        depths = self._stacks.lengths[ids]
        used = self._stacks.functions[spread(self._stacks.starts[ids] + depths - 1, depths, -1)]
        frames, firsts = distinct(used)
        module, symbol = (as_text(contiguous(c)) for c in self._functions.take(used[firsts]))
        functions = map_to_text(lambda name, path: name or _unresolved(path), symbol, module)
        modules = map_to_text(lambda path: path or _UNKNOWN, module)
        return CallStacks(np.append(0, np.cumsum(depths)), frames, functions, modules)


def _unresolved(module: str | None) -> str:
    """Name a frame by its module, so that the module's unresolved addresses add up."""
    name = PurePosixPath(module or _UNKNOWN).name
    return name if name.startswith("[") else f"[{name}]"
