"""Holding columns within the memory budget. Past it, they go to a temporary file.

Integers are packed first, as a fresh page of memory or of a file costs more than packing it does.
"""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, TypeAlias

import numpy as np
import pyarrow as pa

from tracekit.columns._packing import pack, unpack
from tracekit.columns.arrow import nullable, to_numpy
from tracekit.columns.budget import MB, table_bytes
from tracekit.errors import writing_temporary_files

# Every budget has room for this much, so small traces never ask for theirs.
_ALWAYS_HELD_BYTES = 24 * MB
# A smaller column costs about as much to remember as to keep.
_SMALLEST_SPILL_BYTES = 1024
# Below this, the calls that pack a column and unpack it cost more than its pages.
_FEWEST_PACKED_ROWS = 4096

# What each live spool holds in memory, by its `id`.
_held: dict[int, int] = {}


@dataclass(frozen=True)
class _Spilled:
    """Where a column lies in the temporary file, as an Arrow stream."""

    offset: int
    size: int


@dataclass(frozen=True)
class _Packed:
    """Integers, or the codes of `dictionary`. The first `offset` of `rows` only align `valid`."""

    kind: pa.DataType
    rows: int
    offset: int
    values: pa.Array | _Spilled
    valid: pa.Array | _Spilled | None
    dictionary: pa.Array | _Spilled | None


Kept: TypeAlias = pa.Array | _Spilled | _Packed


class Spool:
    """Columns that are freed together. All spools of a process share one budget.

    The file has no name, so that even a kill leaves nothing behind.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        _held[id(self)] = 0
        weakref.finalize(self, _held.pop, id(self))

    def keep(self, column: pa.Array) -> Kept:
        is_coded = pa.types.is_dictionary(column.type)
        if len(column) < _FEWEST_PACKED_ROWS or not (is_coded or pa.types.is_integer(column.type)):
            return self._hold(column)
        kind = column.type.index_type if is_coded else column.type
        skipped, offset = divmod(column.offset, 8)
        rows, (bitmap, data) = offset + len(column), column.buffers()
        values = np.frombuffer(data, f"u{kind.byte_width}")[8 * skipped :][:rows]
        valid = None
        if column.null_count:
            valid = self._hold(nullable(np.frombuffer(bitmap, np.uint8, -(-rows // 8), skipped)))
        dictionary = self._hold(column.dictionary) if is_coded else None
        return _Packed(kind, rows, offset, self._hold(nullable(pack(values))), valid, dictionary)

    def fetch(self, kept: Kept) -> pa.Array:
        """Return what `keep` was given. Safe on any thread."""
        if not isinstance(kept, _Packed):
            return self._load(kept)
        values = np.empty(kept.rows, f"u{kept.kind.byte_width}")
        unpack(to_numpy(self._load(kept.values)), values)
        bitmap = None if kept.valid is None else self._load(kept.valid).buffers()[1]
        buffers = [bitmap, pa.py_buffer(values)]
        column = pa.Array.from_buffers(kept.kind, kept.rows, buffers).slice(kept.offset)
        if kept.dictionary is None:
            return column
        return pa.DictionaryArray.from_arrays(column, self._load(kept.dictionary), safe=False)

    def _hold(self, column: pa.Array) -> pa.Array | _Spilled:
        size = column.nbytes
        if size <= _SMALLEST_SPILL_BYTES or _has_room(size):
            _held[id(self)] += size
            return column
        with writing_temporary_files():
            return self._spill(column)

    def _load(self, kept: pa.Array | _Spilled) -> pa.Array:
        if not isinstance(kept, _Spilled):
            return kept
        assert self._file is not None
        buffer = pa.allocate_buffer(kept.size)
        os.preadv(self._file.fileno(), [buffer], kept.offset)
        return pa.ipc.open_stream(buffer).read_next_batch().column(0)

    def _spill(self, column: pa.Array) -> _Spilled:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="tracekit-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.tell()
        batch = pa.RecordBatch.from_arrays([column], ["column"])
        with pa.ipc.new_stream(self._file, batch.schema) as writer:
            writer.write_batch(batch)
        self._file.flush()
        return _Spilled(offset, self._file.tell() - offset)


def _has_room(size: int) -> bool:
    total = sum(_held.copy().values()) + size
    return total <= _ALWAYS_HELD_BYTES or total <= table_bytes()


class SpooledRows:
    """Batches that can be read any number of times, also by DuckDB, as a relation of a query."""

    def __init__(
        self, schema: pa.Schema, batches: Iterable[pa.RecordBatch] = (), spool: Spool | None = None
    ) -> None:
        self.schema = schema
        self.nbytes = 0
        self._spool = spool or Spool()
        self._batches: list[list[Kept]] = []
        self.extend(batches)

    def extend(self, batches: Iterable[pa.RecordBatch]) -> None:
        for batch in filter(len, batches):
            self.nbytes += batch.nbytes
            self._batches.append(list(map(self._spool.keep, batch.columns)))

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        for kept in self._batches:
            yield pa.RecordBatch.from_arrays(list(map(self._spool.fetch, kept)), schema=self.schema)

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, iter(self)).__arrow_c_stream__()
