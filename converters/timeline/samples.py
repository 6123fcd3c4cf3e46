"""The samples that make a profile, with their call stacks."""

from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, contiguous, filtered, is_in, nullable, to_numpy
from tracekit.columns.groups import distinct
from tracekit.columns.strings import map_to_text, used_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import CallStacks, Samples, Shape

_COLUMNS = ("event", "period", "cpu", "pid", "tid", "comm", "mode", "stack")
_UNKNOWN = "[unknown]"


def draw(canvas: Canvas) -> Iterator[Shape]:
    recorded = canvas.tables.rows("_sampled_events")
    # Tracepoint hits would swamp a profile, so they are the last resort.
    profiled = [row for row in recorded if row["kind"] != "tracepoint"] or recorded
    several_units = len({row["event"] if row["kind"] != "clock" else None for row in profiled}) > 1
    for source in dict.fromkeys(row["source"] for row in profiled):
        events = dict.fromkeys(row["event"] for row in profiled if row["source"] == source)
        machine = canvas.machine_of[source]
        stacks = None
        for batch in canvas.batches("samples", _COLUMNS, source):
            for event in events:
                rows = filtered(batch, is_in(batch["event"], event))
                if len(rows):
                    stacks = stacks or _Stacks(canvas, source)
                    stack, firsts = distinct(rows["stack"])
                    used = stacks.select(to_numpy(rows["stack"])[firsts])
                    roots = (machine, event) if several_units else (machine,)
                    yield Samples(machine, event, rows, stack, used, roots)


class _Stacks:
    """A source's rows of `stacks`, ordered by stack and then from the root."""

    def __init__(self, canvas: Canvas, source: str) -> None:
        table = canvas.tables.table("stacks", ["stack", "depth", "module", "symbol"], source)
        stack = to_numpy(table["stack"])
        self._order = np.lexsort((-to_numpy(table["depth"]), stack))
        self._stack = stack[self._order]
        self._names = pa.record_batch({key: contiguous(table[key]) for key in ("module", "symbol")})

    def select(self, ids: Int64s) -> CallStacks:
        """Gather these stacks. One that the table lacks has no frames."""
        starts = np.searchsorted(self._stack, ids)
        depths = np.searchsorted(self._stack, ids, side="right") - starts
        bounds = np.concatenate([[0], np.cumsum(depths)])
        rows = self._order[np.arange(bounds[-1]) + np.repeat(starts - bounds[:-1], depths)]
        names = self._names.take(nullable(rows))
        frames, firsts = distinct(used_text(names["module"])[0], used_text(names["symbol"])[0])
        module, symbol = names.take(nullable(firsts)).columns
        functions = map_to_text(lambda name, path: name or _unresolved(path), symbol, module)
        return CallStacks(bounds, frames, functions, map_to_text(lambda m: m or _UNKNOWN, module))


def _unresolved(module: str | None) -> str:
    """Name a frame by its module, so that the module's unresolved addresses add up."""
    name = PurePosixPath(module or _UNKNOWN).name
    return name if name.startswith("[") else f"[{name}]"
