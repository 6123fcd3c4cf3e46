"""Holding columns within the memory budget. Past it, they go to a temporary file."""

import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from tracekit.columns.budget import MB, table_bytes
from tracekit.errors import writing_temporary_files

# Every budget has room for this much, so small traces never ask for theirs.
_ALWAYS_HELD_BYTES = 24 * MB
# A smaller column costs about as much to remember as to keep.
_SMALLEST_SPILL_BYTES = 1024

# What each live spool holds in memory, by its `id`.
_held: dict[int, int] = {}


@dataclass(frozen=True)
class Spilled:
    """Where a column lies in the temporary file, as an Arrow stream."""

    offset: int
    size: int


class Spool:
    """Columns that are freed together. All spools of a process share one budget.

    The file has no name, so that even a kill leaves nothing behind.
    """

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        _held[id(self)] = 0
        weakref.finalize(self, _held.pop, id(self))

    def keep(self, column: pa.Array) -> pa.Array | Spilled:
        size = column.nbytes
        if size <= _SMALLEST_SPILL_BYTES or _has_room(size):
            _held[id(self)] += size
            return column
        with writing_temporary_files():
            return self._spill(column)

    def fetch(self, kept: pa.Array | Spilled) -> pa.Array:
        """Return what `keep` was given. Safe on any thread."""
        if not isinstance(kept, Spilled):
            return kept
        assert self._file is not None
        buffer = pa.allocate_buffer(kept.size)
        os.preadv(self._file.fileno(), [buffer], kept.offset)
        return pa.ipc.open_stream(buffer).read_next_batch().column(0)

    def _spill(self, column: pa.Array) -> Spilled:
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="tracekit-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.tell()
        batch = pa.RecordBatch.from_arrays([column], ["column"])
        with pa.ipc.new_stream(self._file, batch.schema) as writer:
            writer.write_batch(batch)
        self._file.flush()
        return Spilled(offset, self._file.tell() - offset)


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
        self._batches: list[list[pa.Array | Spilled]] = []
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
