"""Reading a file a piece at a time. Mapping it instead would count its pages as our memory."""

import os
from collections.abc import Iterable
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np

from tracekit.columns.arrow import Array

# Large enough to hide Python's cost per call, small enough to stay near the CPU's caches.
CHUNK_BYTES = 8 << 20
# Many records' worth, so that a file that was overwritten no longer ends the same.
TAIL_BYTES = 4096


class ByteFile:
    """A file read by offset, from any thread. Reads stop at its end, whatever size is asked.

    Once its last bytes are overwritten, reads give nothing: they would be of another recording.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size
        self._tail = self._read_tail()

    def read(self, offset: int, size: int) -> bytes:
        return self.chunk(offset, size).tobytes()

    def chunk(self, offset: int, size: int) -> Array:
        """Read into a new array of bytes."""
        data = np.empty(max(0, min(size, self.size - offset)), np.uint8)
        return data[: self.read_into(offset, data)]

    def read_into(self, offset: int, out: Array) -> int:
        """Fill `out` as far as the file allows, and return how far that was."""
        return self.read_parts([(offset, out)])

    def read_parts(self, parts: Iterable[tuple[int, Array]]) -> int:
        """Fill each array from its offset, until one is cut short. Return the bytes in all."""
        total = 0
        for offset, out in parts:
            view, done = out.data, 0
            while done < len(out) and (
                got := os.preadv(self._descriptor, [view[done:]], offset + done)
            ):
                done += got
            total += done
            if done < len(out):
                break
        return total if self._tail.startswith(self._read_tail()) else 0

    def _read_tail(self) -> bytes:
        size = min(self.size, TAIL_BYTES)
        return os.pread(self._descriptor, size, self.size - size)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        os.close(self._descriptor)
