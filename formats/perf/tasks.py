"""The records that say what threads were called and what their processes had mapped."""

from collections import namedtuple
from collections.abc import Callable, Iterator
from typing import Any

import construct as c
import numpy as np

from tracekit.columns.arrow import Array
from tracekit.columns.intervals import History
from tracekit.columns.rows import NO_ROWS, Fields, join, take
from tracekit.columns.strings import Names
from tracekit.formats.binary.interning import gather_text
from tracekit.formats.binary.layout import offset_of, size_of
from tracekit.formats.linux.recording import IDLE_TID, Threads
from tracekit.formats.perf import constants, layouts
from tracekit.formats.perf.constants import Record
from tracekit.formats.perf.framing import Chunk
from tracekit.formats.perf.ordering import Window

_READ_FIELDS = {
    Record.COMM: (layouts.COMM, ("pid", "tid")),
    Record.FORK: (layouts.FORK_OR_EXIT, ("pid", "tid", "parent_pid", "parent_tid")),
    Record.MMAP: (layouts.MMAP, ("pid", "start", "length", "file_offset")),
    Record.MMAP2: (layouts.MMAP2, ("pid", "start", "length", "file_offset", "protection")),
    Record.KSYMBOL: (layouts.KSYMBOL, ("start", "length", "flags")),
    Record.CGROUP: (layouts.CGROUP, ("id",)),
}
# Keeps the Python objects of a replay to a few MB.
_ROWS_AT_ONCE = 1 << 16


class TaskRecords:
    """Holds those records as columns. `name` and `build_id` are codes in `texts`."""

    def __init__(self) -> None:
        self.texts = Names()
        self._parts: dict[Record, list[Fields]] = {kind: [] for kind in _READ_FIELDS}

    def add(self, records: Window) -> None:
        for kind, (layout, names) in _READ_FIELDS.items():
            chosen = records.take(records.chunk.is_a(kind))
            if len(chosen.chunk):
                fields = chosen.chunk.read(layout)
                rows = {name: fields[name] for name in ("type", "misc", *names)}
                rows |= {"time": chosen.times, "number": chosen.numbers}
                if kind != Record.FORK:
                    rows["name"] = self._names(chosen.chunk, layout)
                if kind == Record.MMAP2:
                    rows["build_id"] = self._build_ids(chosen.chunk)
                self._parts[kind].append(rows)

    def replay(self, kinds: tuple[Record, ...], columns: str) -> Iterator[Any]:
        """Yield some kinds of record in time order, as named tuples. A missing column is 0."""
        names = ["number", "time", *columns.split()]
        row = namedtuple("row", names)  # type: ignore[misc]
        parts = [
            {name: part.get(name, np.zeros(len(part["time"]), np.uint8)) for name in names}
            for kind in kinds
            for part in self._parts[kind]
        ]
        if parts:
            rows = join(parts)
            order = np.lexsort((rows["number"], rows["time"]))
            for start in range(0, len(order), _ROWS_AT_ONCE):
                some = take(rows, order[start : start + _ROWS_AT_ONCE])
                yield from map(row, *(column.tolist() for column in some.values()))

    def threads(self) -> Threads:
        """Follow COMM and FORK records. A new thread has its parent's name."""
        names: dict[int, str | None] = {IDLE_TID: "swapper"}
        changes = []
        for task in self.replay((Record.COMM, Record.FORK), "type pid tid parent_tid name"):
            is_named = task.type == Record.COMM
            names[task.tid] = self.texts[task.name] if is_named else names.get(task.parent_tid)
            changes.append((task.tid, task.time, task.pid, names[task.tid]))
        return Threads(changes)

    def tids(self) -> Array:
        parts = self._parts[Record.COMM] + self._parts[Record.FORK]
        return np.concatenate([NO_ROWS, *(part["tid"] for part in parts)])

    def cgroups(self) -> tuple[Names, Callable[[Array], Array]]:
        """Return the cgroups' paths, and a function from cgroup ids to codes among them."""
        paths, listed = Names(), self.replay((Record.CGROUP,), "id name")
        coded = [(each.id, -1, paths.code(self.texts[each.name])) for each in listed]
        history = History(*np.array(coded, np.int64).reshape(-1, 3).T)
        return (
            paths,
            lambda ids: history.at(ids, np.zeros_like(ids)) if coded else np.full_like(ids, -1),
        )

    def _names(self, chunk: Chunk, layout: c.Struct) -> Array:
        starts = chunk.offsets + size_of(layout)
        return self.texts.encode(gather_text(chunk.data, starts, chunk.ends - starts))

    def _build_ids(self, chunk: Chunk) -> Array:
        fields = chunk.read(layouts.MMAP2)
        sizes = np.minimum(fields["build_id_size"], fields["build_id"].shape[1]).astype(np.int64)
        sizes[fields["misc"] & constants.MISC_MMAP_BUILD_ID == 0] = 0
        starts = chunk.offsets + offset_of(layouts.MMAP2, "build_id")
        return self.texts.encode(gather_text(chunk.data, starts, sizes, bytes.hex, until_nul=False))
