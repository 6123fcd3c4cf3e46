"""Holding columns within a memory budget. Past it, they go to a temporary file."""

import os
import tempfile
import weakref
from dataclasses import dataclass
from typing import IO

import pyarrow as pa

from tracekit.model.errors import writing_temporary_files

MEMORY_BUDGET_BYTES = 320 << 20

# A smaller column costs about as much to remember as to keep.
_SMALLEST_SPILL_BYTES = 1024


@dataclass(frozen=True)
class Spilled:
    """Where a column lies in the temporary file, as an Arrow stream."""

    offset: int
    size: int


class Spool:
    """One trace's columns. The file has no name, so that even a kill leaves nothing behind."""

    def __init__(self) -> None:
        self._bytes_left = MEMORY_BUDGET_BYTES
        self._file: IO[bytes] | None = None

    def keep(self, column: pa.Array) -> pa.Array | Spilled:
        size = column.nbytes
        if size <= max(self._bytes_left, _SMALLEST_SPILL_BYTES):
            self._bytes_left -= size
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
