"""The second pass: every record in time order across CPUs, a chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import rows_by_key
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.xentrace._framing import PAYLOAD_ROOM, Merger
from tracekit.formats.xentrace.first_pass import FRAMING, FirstPass
from tracekit.formats.xentrace.layouts.framing import TIMESTAMP

# About 20 MB of columns: enough to hide Python's cost per chunk.
CHUNK_RECORDS = 1 << 19
# Each CPU's stream is read through a buffer of this size, unless that would exceed the total.
BUFFER_BYTES = 256 << 10
ALL_BUFFERS_BYTES = 64 << 20


@dataclass(frozen=True)
class Chunk:
    """Records from rank `first` on, as `Merger.merge` describes them."""

    first: int
    times: Int64s
    cpus: Array
    headers: Array
    kinds: Array
    starts: Int64s
    payloads: Array

    def __len__(self) -> int:
        return len(self.times)

    @property
    def byte_count(self) -> int:
        """About how much of the file this is: a little too much if some records are untimed."""
        return len(self.payloads) + len(self) * (FRAMING["header_size"] + FRAMING["time_size"])


class _Stream:
    """The whole records of one CPU's windows, read as if they were one file."""

    def __init__(self, file: ByteFile, windows: Array, strays: dict[str, Array]) -> None:
        self._file = file
        self._ranges = zip(map(int, windows["start"]), map(int, windows["stop"]), strict=True)
        self._at = self._stop = 0
        self._stray_offsets, self._stray_times = strays["at"], strays["time"]

    def read_into(self, out: Array) -> int:
        parts = list(self._next_parts(out))
        got = self._file.read_parts(parts)
        for offset, part in parts if len(self._stray_offsets) else ():
            self._mend(offset, part)
        return got

    def _next_parts(self, out: Array) -> Iterator[tuple[int, Array]]:
        """Divide `out` among the windows to come, and give each part its offset in the file."""
        while len(out):
            if self._at == self._stop:
                if not (following := next(self._ranges, None)):
                    return
                self._at, self._stop = following
            part = out[: self._stop - self._at]
            yield self._at, part
            self._at, out = self._at + len(part), out[len(part) :]

    def _mend(self, offset: int, part: Array) -> None:
        """Overwrite stray timestamps, or as much of each as lies in `part`."""
        reach = [offset - FRAMING["time_size"] + 1, offset + len(part)]
        for stray in range(*np.searchsorted(self._stray_offsets, reach)):
            at = int(self._stray_offsets[stray]) - offset
            time = TIMESTAMP.build({"cycles": int(self._stray_times[stray])})
            inside = time[max(0, -at) : len(part) - at]
            part[max(0, at) :][: len(inside)] = list(inside)


def merged_chunks(file: ByteFile, found: FirstPass) -> Iterator[Chunk]:
    windows = found.windows[["cpu", "start", "stop"]]
    cpus, by_cpu = zip(*rows_by_key(windows["cpu"]), strict=True)
    strays = {name: np.ascontiguousarray(found.strays[name]) for name in ("at", "time")}
    streams = [_Stream(file, windows[rows], strays) for rows in by_cpu]
    buffer_bytes = min(BUFFER_BYTES, ALL_BUFFERS_BYTES // len(cpus))
    merger = Merger(FRAMING, found.headers, list(cpus), buffer_bytes)
    first = 0
    while not merger.finished:
        chunk = _next_chunk(merger, streams, first)
        if not found.has_times:
            chunk.times[:] = -1
        if len(chunk):
            yield chunk
        first += len(chunk)


def _next_chunk(merger: Merger, streams: list[_Stream], first: int) -> Chunk:
    columns: list[Array] = [np.empty(CHUNK_RECORDS, kind) for kind in ("i8", "i2", "u4", "i4")]
    times, cpus, headers, kinds = columns
    starts = np.empty(CHUNK_RECORDS + 1, np.int64)
    payloads = np.empty(CHUNK_RECORDS * PAYLOAD_ROOM, np.uint8)
    rows = starts[0] = 0
    while True:
        rows = merger.merge(times, cpus, headers, kinds, starts, payloads, rows)
        if rows == CHUNK_RECORDS or merger.finished:
            break
        merger.refill(lambda index, out: streams[index].read_into(out))
    times, cpus, headers, kinds = (column[:rows] for column in columns)
    return Chunk(first, times, cpus, headers, kinds, starts[: rows + 1], payloads[: starts[rows]])
