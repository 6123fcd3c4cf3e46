"""Choosing the TCP segments of a chunk that matter, and sorting them by connection."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, contiguous, to_numpy
from tracekit.formats.binary.records import Records
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import layouts
from tracekit.formats.pcap.messages.conversation import Opening
from tracekit.formats.pcap.messages.rows import Route

PORTS = 1 << 16
_FIN, _SYN, _RST, _ACK = 0x01, 0x02, 0x04, 0x10


class Starts(NamedTuple):
    """The payloads that detectors judge. `letters` is their first four bytes, or 0 if cut off."""

    data: Array
    at: Int64s
    length: Int64s
    captured: Int64s
    letters: Array
    src_port: Array
    dst_port: Array


Detectors = Sequence[Callable[[Starts], Array]]


class Segment(NamedTuple):
    """The columns that the kernel takes. `captured` bytes lie in the chunk from `start` on."""

    side: Array
    # That of its first byte of data, which in a SYN is one more than the header says.
    seq: Array
    # -1 without the ACK flag.
    ack: Array
    opens: Array
    is_syn: Array
    is_fin: Array
    is_reset: Array
    length: Array
    start: Array
    captured: Array
    time: Array
    frame: Array


class Segments(NamedTuple):
    """Those of one connection, in order of capture. Side 0 sends along `route`."""

    route: Route
    rows: Int64s
    opens: bool


def by_connection(decoded: Decoded, busy_ports: Array, detectors: Detectors) -> Iterator[Segments]:
    """Yield the segments with data, SYN, FIN or RST that may be on a connection that we read.

    `busy_ports` is not zero for both ports of every connection that is being read already.
    """
    if "tcp_flags" not in decoded.columns and "inner_tcp_flags" not in decoded.columns:
        return
    rows, opens = _chosen(decoded, busy_ports, detectors)
    if not len(rows):
        return
    src, dst = (
        innermost(decoded, end)[rows].astype(np.int64) * PORTS
        + innermost(decoded, f"{end}_port")[rows]
        for end in ("src", "dst")
    )
    low, high = np.minimum(src, dst), np.maximum(src, dst)
    order = np.lexsort((low, high))
    rows, opens, src = rows[order], opens[order], src[order]
    is_first = np.append(True, (np.diff(low[order]) != 0) | (np.diff(high[order]) != 0))
    firsts = np.flatnonzero(is_first)
    sides = src != src[firsts][np.cumsum(is_first) - 1]
    table = np.stack(_columns(decoded, rows, sides, opens), axis=1, dtype=np.int64)
    any_opens = np.logical_or.reduceat(opens != Opening.NONE, firsts).tolist()
    yield from map(Segments, routes(decoded, rows[firsts]), np.split(table, firsts[1:]), any_opens)


def _openings(decoded: Decoded, src: Array, dst: Array, detectors: Detectors) -> Array:
    """Return the `Opening` of each payload. The first detector that finds one decides."""
    payloads, data = decoded.payloads, decoded.frames.data
    rows = np.flatnonzero(payloads.lengths > 0)
    at, length, captured = payloads.starts[rows], payloads.lengths[rows], payloads.captured[rows]
    kept = np.minimum(length, 4)
    letters = Records(layouts.FIRST_LETTERS, data, at)["letters"] & (1 << 8 * kept) - 1
    starts = Starts(data, at, length, captured, letters * (captured >= kept), src[rows], dst[rows])
    opens, found = np.zeros(len(src), np.int8), [detect(starts) for detect in detectors]
    opens[rows] = np.select([each != 0 for each in found], found)
    return opens


def _chosen(decoded: Decoded, busy_ports: Array, detectors: Detectors) -> tuple[Int64s, Array]:
    payloads = decoded.payloads
    src, dst = innermost(decoded, "src_port"), innermost(decoded, "dst_port")
    opens = _openings(decoded, src, dst, detectors)
    flags = innermost(decoded, "tcp_flags")
    matters = (flags >= 0) & (payloads.lengths >= (flags & (_FIN | _SYN | _RST) == 0))
    if decoded.frames.timed is not None:
        matters &= decoded.frames.timed
    opening = np.flatnonzero(matters & (opens != Opening.NONE))
    wanted = busy_ports != 0
    wanted[src[opening]] = wanted[dst[opening]] = True
    rows = np.flatnonzero(matters & wanted.take(src) & wanted.take(dst))
    return rows, opens[rows]


def _columns(decoded: Decoded, rows: Int64s, sides: Array, opens: Array) -> Segment:
    payloads, frames = decoded.payloads, decoded.frames
    seq, ack, flags = (innermost(decoded, f"tcp_{name}")[rows] for name in ("seq", "ack", "flags"))
    return Segment(
        side=sides,
        seq=seq + (flags & _SYN != 0),
        ack=np.where(flags & _ACK, ack, -1),
        opens=opens,
        is_syn=flags & _SYN,
        is_fin=flags & _FIN,
        is_reset=flags & _RST,
        length=payloads.lengths[rows],
        # An empty payload may start beyond the bytes that were captured.
        start=np.minimum(payloads.starts[rows], len(frames.data)),
        captured=np.minimum(payloads.captured[rows], payloads.lengths[rows]),
        time=frames.times[rows],
        frame=rows + frames.first_frame,
    )


def innermost(decoded: Decoded, name: str) -> Array:
    """Return a numeric column, or the codes of a column of addresses. Unknown is -1."""
    outer = _numbers(decoded, name)
    if "inner_src" not in decoded.columns:
        return outer
    return np.where(_numbers(decoded, "inner_src") >= 0, _numbers(decoded, f"inner_{name}"), outer)


def routes(decoded: Decoded, rows: Int64s) -> list[Route]:
    # All address columns of a chunk share one dictionary.
    names = contiguous(decoded.columns["src"]).dictionary
    src, dst, src_port, dst_port = (innermost(decoded, name)[rows] for name in Route._fields)
    addresses = (names.take(codes).to_pylist() for codes in (src, dst))
    return list(map(Route, *addresses, src_port.tolist(), dst_port.tolist()))


def _numbers(decoded: Decoded, name: str) -> Array:
    column = decoded.columns.get(name)
    if column is None:
        return np.full(len(decoded.frames), -1)
    return to_numpy(column.indices if isinstance(column, pa.DictionaryArray) else column)
