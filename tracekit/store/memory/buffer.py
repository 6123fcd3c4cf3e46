"""Collecting a table's rows as they are emitted, in parts of a useful size."""

from dataclasses import dataclass

import pyarrow as pa

from tracekit.columns.spool import Kept, Spool
from tracekit.model.catalog import TABLES
from tracekit.model.reading import Columns
from tracekit.model.schema import is_event_table
from tracekit.model.tables import BATCH_ROWS
from tracekit.store.memory.columns import Constant, common_type, conform, natural_type, to_arrow

# Shorter batches are joined, since every reader of a part pays a fixed price for it.
_SMALLEST_PART_ROWS = BATCH_ROWS // 4
_LARGEST_PENDING_BYTES = 4 << 20


@dataclass(frozen=True)
class Part:
    """At most `BATCH_ROWS` rows. A column in neither mapping is null."""

    rows: int
    arrays: dict[str, Kept]
    constants: dict[str, Constant]
    clock: str | None


class TableBuffer:
    """The rows of one table, as given: casts and constant columns wait until they are read."""

    def __init__(self, name: str, spool: Spool) -> None:
        self._name = name
        self._spool = spool
        declared = TABLES["events" if is_event_table(name) else name].schema
        self._types = dict(zip(declared.names, declared.types, strict=True))
        self._declared = frozenset(self._types)
        self._parts: list[Part] = []
        self._pending: list[pa.RecordBatch] = []
        self._pending_constants: dict[str, Constant] = {}
        self._pending_clock: str | None = None
        self._pending_rows = self._pending_bytes = 0

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(self._types)

    def append(self, columns: Columns, clock: str | None = None) -> None:
        given = {name: to_arrow(values) for name, values in columns.items() if values is not None}
        arrays = {name: values for name, values in given.items() if isinstance(values, pa.Array)}
        constants = {name: value for name, value in given.items() if name not in arrays}
        batch = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
        if arrays and not batch.num_rows:
            return
        self._learn_fields(given)
        if not arrays:
            self.flush()
            self._parts.append(Part(1, {}, constants, clock))
            return
        if clock != self._pending_clock or not self._continues_pending(batch, constants):
            self.flush()
        self._pending.append(batch)
        self._pending_constants, self._pending_clock = constants, clock
        self._pending_rows += batch.num_rows
        self._pending_bytes += batch.get_total_buffer_size()
        if (
            self._pending_rows >= _SMALLEST_PART_ROWS
            or self._pending_bytes >= _LARGEST_PENDING_BYTES
        ):
            self.flush()

    def flush(self) -> None:
        if not self._pending:
            return
        pending, self._pending = self._pending, []
        self._pending_rows = self._pending_bytes = 0
        joined = pending[0] if len(pending) == 1 else pa.concat_batches(pending)
        names = joined.schema.names
        for start in range(0, joined.num_rows, BATCH_ROWS):
            batch = joined.slice(start, BATCH_ROWS)
            arrays = dict(zip(names, map(self._spool.keep, batch.columns), strict=True))
            part = Part(batch.num_rows, arrays, self._pending_constants, self._pending_clock)
            self._parts.append(part)

    def parts(self) -> list[Part]:
        self.flush()
        return list(self._parts)

    def column(self, part: Part, name: str) -> pa.Array:
        kept = part.arrays.get(name)
        values = part.constants.get(name) if kept is None else self._spool.fetch(kept)
        return conform(values, self._types[name], part.rows)

    def _continues_pending(self, batch: pa.RecordBatch, constants: dict[str, Constant]) -> bool:
        return (
            bool(self._pending)
            and batch.num_rows < _SMALLEST_PART_ROWS
            and constants == self._pending_constants
            and batch.schema == self._pending[0].schema
        )

    def _learn_fields(self, given: dict[str, pa.Array | Constant]) -> None:
        for name, values in given.items():
            if name in self._declared:
                continue
            if not is_event_table(self._name):
                raise ValueError(f"the table {self._name} has no column {name}")
            kind = natural_type(values)
            self._types[name] = common_type(self._types.get(name, kind), kind)
