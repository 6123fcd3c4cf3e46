"""Choosing the TCP segments of a chunk that matter, and sorting them into runs."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.protocols.transport import DNS_PORT
from tracekit.formats.pcap.requests.innermost import innermost, routes
from tracekit.formats.pcap.requests.openings import Opening, openings
from tracekit.formats.pcap.requests.rows import Route
from tracekit.formats.pcap.requests.streams import SEQUENCE_SPACE, Piece
from tracekit.model.arrays import Array, Int64s

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
PORTS = 1 << 16

# Which side sent it, its first row, the row after its last, and its SYN, FIN and RST flags.
Run = tuple[int, int, int, int]


def choose_segments(decoded: Decoded, busy_ports: Array) -> "Segments | None":
    """Keep the segments with data, SYN, FIN or RST that may be on a connection that we read.

    `busy_ports` is not zero for both ports of every connection that is being read already.
    """
    if "tcp_flags" not in decoded.columns and "inner_tcp_flags" not in decoded.columns:
        return None
    payloads, flags = decoded.payloads, innermost(decoded, "tcp_flags")
    matters = (flags >= 0) & (payloads.lengths >= (flags & (FIN | SYN | RST) == 0))
    if decoded.frames.timed is not None:
        matters &= decoded.frames.timed
    rows = np.flatnonzero(matters)
    lengths = payloads.lengths[rows]
    captured = np.minimum(payloads.captured[rows], lengths)
    opens = openings(decoded.frames.data, payloads.starts[rows], lengths, captured)
    src, dst = (innermost(decoded, name)[rows] for name in ("src_port", "dst_port"))
    opens[((src == DNS_PORT) | (dst == DNS_PORT)) & (opens == 0) & (captured > 0)] = Opening.DNS
    wanted = busy_ports != 0
    wanted[src[opens != 0]] = wanted[dst[opens != 0]] = True
    kept = wanted[src] & wanted[dst]
    return Segments(decoded, rows[kept], opens[kept]) if kept.any() else None


class Segments:
    """Segments by connection, then in order of capture.

    A run is a stretch of them from one side in which each follows on from the one before. What a
    reader does not need to see of a run reaches it as one piece, at the cost of one segment.
    """

    def __init__(self, decoded: Decoded, rows: Int64s, opens: Array) -> None:
        src, dst = (
            innermost(decoded, end)[rows].astype(np.int64) * PORTS
            + innermost(decoded, f"{end}_port")[rows]
            for end in ("src", "dst")
        )
        low, high = np.minimum(src, dst), np.maximum(src, dst)
        order = np.lexsort((low, high))
        rows, opens, sides = rows[order], opens[order], (src > dst)[order]
        is_first = _changes(low[order]) | _changes(high[order])

        payloads, frames = decoded.payloads, decoded.frames
        seq, ack, flags = (innermost(decoded, f"tcp_{n}")[rows] for n in ("seq", "ack", "flags"))
        lengths, control = payloads.lengths[rows], flags & (FIN | SYN | RST)
        # A SYN takes a sequence number before any data that it carries.
        seq = (seq + (flags & SYN != 0)) % SEQUENCE_SPACE
        breaks = is_first | _changes(sides) | (control != 0)
        breaks[1:] |= (control[:-1] != 0) | (seq[1:] != (seq + lengths)[:-1] % SEQUENCE_SPACE)
        starts = np.flatnonzero(breaks)
        bounds = [*starts.tolist(), len(rows)]
        self._runs: list[Run] = list(
            zip(sides[starts].tolist(), bounds, bounds[1:], control[starts].tolist(), strict=False)
        )
        self._first_runs = [*np.flatnonzero(is_first[starts]).tolist(), len(starts)]
        self._routes = routes(decoded, rows[is_first])
        self._opening_rows = [*np.flatnonzero(opens).tolist(), len(rows)]

        # Indexing a memoryview gives a Python number, and only for the rows that are looked at.
        self.seq = seq.data
        self.ack = np.where(flags & ACK, ack, -1).data
        self._opens = opens.data
        self._offsets = np.append(0, np.cumsum(lengths)).data
        self._starts = payloads.starts[rows].data
        self._ends = (payloads.starts[rows] + np.minimum(payloads.captured[rows], lengths)).data
        self._times = frames.times[rows].data
        self._frames = (rows + frames.first_frame).data
        self._data = frames.data.data

    def connections(self) -> Iterator[tuple[Route, list[Run], bool]]:
        """Yield the route of each connection's first run, its runs, and whether any opens."""
        for route, (first, end) in zip(self._routes, pairwise(self._first_runs), strict=True):
            runs = self._runs[first:end]
            yield route, runs, self.next_opening(runs[0][1]) < runs[-1][2]

    def next_opening(self, row: int) -> int:
        """Return the first row from this one on that opens something, or the number of rows."""
        return self._opening_rows[bisect_left(self._opening_rows, row)]

    def rows_within(self, row: int, end: int, size: int) -> int:
        """Return the row after those from `row` to `end` that fit into `size` bytes."""
        return bisect_right(self._offsets, self._offsets[row] + size, row, end + 1) - 1

    def piece(self, row: int, end: int) -> Piece:
        """Join some rows of a run. Only the first one's bytes come along."""
        return Piece(
            self.seq[row],
            self._offsets[end] - self._offsets[row],
            self._data[self._starts[row] : self._ends[row]].tobytes(),
            self._times[row],
            self._times[end - 1],
            self._frames[row],
            self.ack[row],
            self._opens[row],
        )


def _changes(values: Array) -> Array:
    return np.append(True, values[1:] != values[:-1])
