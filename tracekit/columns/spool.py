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
from tracekit.columns.arrow import Array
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
    """Where some bytes lie in the temporary file. A column lies there as an Arrow stream."""

    offset: int
    size: int


@dataclass(frozen=True)
class _Packed:
    """Integers, or the codes of `dictionary`. The first `offset` of `rows` only align the bitmap.

    `data` is that bitmap, if there are nulls, and then the packed values.
    """

    kind: pa.DataType
    rows: int
    offset: int
    bitmap_size: int
    data: Array | _Spilled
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
        size = -(-rows // 8) if column.null_count else 0
        packed = np.append(np.frombuffer(bitmap or b"", np.uint8)[skipped:][:size], pack(values))
        held = packed if self._makes_room(packed.nbytes) else self._spill(packed.data)
        dictionary = self._hold(column.dictionary) if is_coded else None
        return _Packed(kind, rows, offset, size, held, dictionary)

    def fetch(self, kept: Kept) -> pa.Array:
        """Return what `keep` was given. Safe on any thread."""
        if not isinstance(kept, _Packed):
            return self._load(kept)
        data = self._read(kept.data) if isinstance(kept.data, _Spilled) else kept.data
        values = np.empty(kept.rows, f"u{kept.kind.byte_width}")
        unpack(data[kept.bitmap_size :], values)
        bitmap = pa.py_buffer(data[: kept.bitmap_size].copy()) if kept.bitmap_size else None
        buffers, rows = [bitmap, pa.py_buffer(values)], kept.rows - kept.offset
        column = pa.Array.from_buffers(kept.kind, rows, buffers, offset=kept.offset)
        if kept.dictionary is None:
            return column
        return pa.DictionaryArray.from_arrays(column, self._load(kept.dictionary), safe=False)

    def _makes_room(self, size: int) -> bool:
        if fits := size <= _SMALLEST_SPILL_BYTES or _has_room(size):
            _held[id(self)] += size
        return fits

    def _hold(self, column: pa.Array) -> pa.Array | _Spilled:
        if self._makes_room(column.nbytes):
            return column
        batch, stream = pa.RecordBatch.from_arrays([column], ["column"]), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, batch.schema) as writer:
            writer.write_batch(batch)
        return self._spill(memoryview(stream.getvalue()))

    def _load(self, kept: pa.Array | _Spilled) -> pa.Array:
        if not isinstance(kept, _Spilled):
            return kept
        return pa.ipc.open_stream(pa.py_buffer(self._read(kept))).read_next_batch().column(0)

    def _spill(self, data: memoryview) -> _Spilled:
        with writing_temporary_files():
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="tracekit-")  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.tell()
            self._file.write(data)
            self._file.flush()
        return _Spilled(offset, data.nbytes)

    def _read(self, spilled: _Spilled) -> Array:
        assert self._file is not None
        data = np.empty(spilled.size, np.uint8)
        os.preadv(self._file.fileno(), [data.data], spilled.offset)
        return data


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
