"""The samples that make a profile, with their call stacks."""

from collections.abc import Iterator
from pathlib import PurePosixPath

import numpy as np

from tracekit.analysis.profile.stacks import Functions, read_stacks
from tracekit.columns.arrow import Int64s, as_text, contiguous, filtered, is_in, to_numpy
from tracekit.columns.groups import distinct
from tracekit.columns.rows import spread
from tracekit.columns.strings import map_to_text
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import CallStacks, Samples, Shape

_CPU_TIME = "CPU time (ns)"
_COLUMNS = ("event", "period", "cpu", "pid", "tid", "comm", "mode", "stack")
_UNKNOWN = "[unknown]"


def draw(canvas: Canvas) -> Iterator[Shape]:
    # perf adds a `dummy` event for its own records. It never fires.
    recorded = [
        row for row in canvas.tables.rows("_sampled_events") if not row["event"].startswith("dummy")
    ]
    # Tracepoint hits would swamp a profile, so they are the last resort.
    profiled = [row for row in recorded if row["kind"] != "tracepoint"] or recorded
    several_units = len({row["event"] if row["kind"] != "clock" else None for row in profiled}) > 1
    clocks = {row["event"] for row in profiled if row["kind"] == "clock"}
    stacks = None
    for source in dict.fromkeys(row["source"] for row in profiled):
        events = dict.fromkeys(row["event"] for row in profiled if row["source"] == source)
        machine = canvas.machine_of[source]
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
