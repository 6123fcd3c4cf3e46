"""Choosing the TCP segments of a chunk that matter, and sorting them by connection."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.protocols.transport import DNS_PORT
from tracekit.formats.pcap.requests.innermost import innermost, routes
from tracekit.formats.pcap.requests.openings import Opening, openings
from tracekit.formats.pcap.requests.rows import Route

PORTS = 1 << 16
_FIN, _SYN, _RST, _ACK = 0x01, 0x02, 0x04, 0x10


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


def by_connection(decoded: Decoded, busy_ports: Array) -> Iterator[Segments]:
    """Yield the segments with data, SYN, FIN or RST that may be on a connection that we read.

    `busy_ports` is not zero for both ports of every connection that is being read already.
    """
    if "tcp_flags" not in decoded.columns and "inner_tcp_flags" not in decoded.columns:
        return
    rows, opens = _chosen(decoded, busy_ports)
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


def _chosen(decoded: Decoded, busy_ports: Array) -> tuple[Int64s, Array]:
    payloads = decoded.payloads
    opens = openings(decoded.frames.data, payloads)
    src, dst = innermost(decoded, "src_port"), innermost(decoded, "dst_port")
    dns = np.flatnonzero((src == DNS_PORT) | (dst == DNS_PORT))
    opens[dns[(payloads.lengths[dns] > 0) & (opens[dns] == Opening.NONE)]] = Opening.DNS
    if not (opens.any() or busy_ports.any()):
        return dns[:0], opens[:0]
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
