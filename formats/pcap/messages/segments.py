"""Choosing the TCP segments of a chunk that matter, and sorting them by connection."""

from collections.abc import Callable, Iterable, Sequence

import construct as c
import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s, Mask, contiguous
from tracekit.columns.groups import distinct_by_hash
from tracekit.formats.binary.records import Records
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import layouts
from tracekit.formats.pcap.messages._records import Framing
from tracekit.formats.pcap.messages.rows import RouteFields
from tracekit.formats.pcap.protocols.transport import ACK, FIN, RST, SYN

# Time that goes back by less is a tap or a card's queues storing packets out of order. NTP steps a
# clock by 128 ms at least, and then the order in the file is the true one.
_REORDERED_NS = 100 * 10**6


class Starts:
    """The payloads of some packets, for a detector. Bytes past `captured` may be anything."""

    def __init__(self, decoded: Decoded, rows: Int64s, ports: tuple[Array, Array]) -> None:
        payloads = decoded.payloads
        self._data, self._at = decoded.frames.data, payloads.starts[rows]
        self.length, self.captured = payloads.lengths[rows], payloads.captured[rows]
        self._ports = ports[0][rows], ports[1][rows]
        # Row `i` is byte `i` of each payload.
        self.bytes = np.ascontiguousarray(self.read(layouts.FIRST_BYTES)["bytes"].T)

    def read(self, layout: c.Struct) -> Records:
        return Records(layout, self._data, self._at)

    def has_port(self, port: int) -> Mask:
        found: Mask = (self._ports[0] == port) | (self._ports[1] == port)
        return found

    def byte_in(self, place: int, values: Iterable[int]) -> Mask:
        table = np.zeros(256, np.bool_)
        table[list(values)] = True
        found: Mask = table.take(self.bytes[place])
        return found

    def sizes(self, framing: Framing) -> Int64s:
        """Return the whole size of the record that each would start with."""
        digits = self.bytes[framing.length_at : framing.length_at + framing.length_size]
        sizes = np.zeros(len(self.length), np.int64)
        for digit in digits[::-1] if framing.little_endian else digits:
            sizes <<= 8
            sizes |= digit
        return sizes + framing.uncounted


Detectors = Sequence[Callable[[Starts], Mask]]


# What the kernel takes. `captured` bytes lie in the chunk from `start` on. `seq` is that of the
# first byte of data, which in a SYN is one more than the header says. `ack` is -1 without the flag.
# Bit `i` of `opens` is set if detector `i` accepted it.
SEGMENT = np.dtype(
    [(name, np.int64) for name in ("time", "frame", "start", "seq", "ack")]
    + [("length", np.int32), ("captured", np.int32)]
    + [("opens", np.uint16), ("side", np.uint8), ("flags", np.uint8)]
)


def detected(decoded: Decoded, detectors: Detectors) -> Array:
    """Return the `opens` of every packet."""
    has_data = (decoded.innermost("tcp_flags") >= 0) & (decoded.payloads.lengths > 0)
    timed = decoded.frames.timed
    rows = np.flatnonzero(has_data if timed is None else has_data & timed)
    starts, bits = Starts(decoded, rows, ports_of(decoded)), np.zeros(len(rows), np.uint16)
    for number, detect in enumerate(detectors):
        bits |= detect(starts).astype(np.uint16) << number
    opens = np.zeros(len(has_data), np.uint16)
    opens[rows] = bits
    return opens


def by_connection(
    decoded: Decoded, busy_ports: Array, opens: Array
) -> tuple[Array, Iterable[tuple[RouteFields, int, bool]]] | None:
    """Return the segments that may be on a connection that we read, as `Connections` takes them.

    `busy_ports` is not zero for both ports of every connection that is being read already.
    """
    flags, ports = decoded.innermost("tcp_flags"), ports_of(decoded)
    if not len(rows := _chosen(decoded, flags, ports, busy_ports, opens)):
        return None
    rows = in_time_order(decoded, rows)
    src, dst = (
        decoded.innermost(end)[rows].astype(np.int64) << 16 | port[rows]
        for end, port in zip(("src", "dst"), ports, strict=True)
    )
    networks = decoded.numbers("_segment")[rows]
    groups, firsts = distinct_by_hash(np.minimum(src, dst), np.maximum(src, dst), networks)
    order, stops = order_by(groups), np.cumsum(np.bincount(groups))
    sides, chosen = (src != src[firsts][groups])[order], rows[order]
    segments = _segments(decoded, chosen, sides, opens[chosen], flags[chosen])
    any_opens = np.maximum.reduceat(segments["opens"], np.append(0, stops[:-1])) > 0
    return segments, zip(
        routes(decoded, rows[firsts], ports), stops.tolist(), any_opens.tolist(), strict=True
    )


def ports_of(decoded: Decoded) -> tuple[Array, Array]:
    return decoded.innermost("src_port"), decoded.innermost("dst_port")


def in_time_order(decoded: Decoded, rows: Int64s) -> Int64s:
    times = decoded.frames.times[rows]
    steps = np.diff(times, prepend=times[:1])
    if (steps >= 0).all():
        return rows
    return rows[np.argsort(times - np.cumsum(steps * (steps < -_REORDERED_NS)), kind="stable")]


def routes(decoded: Decoded, rows: Int64s, ports: tuple[Array, Array]) -> Iterable[RouteFields]:
    # All address columns of a chunk share one dictionary.
    names = contiguous(decoded.columns["src"]).dictionary.to_numpy(zero_copy_only=False)
    src, dst = (names[decoded.innermost(end)[rows]].tolist() for end in ("src", "dst"))
    numbers = (column[rows].tolist() for column in (*ports, decoded.numbers("_segment")))
    return zip(src, dst, *numbers, strict=True)


def _chosen(
    decoded: Decoded, flags: Array, ports: tuple[Array, Array], busy_ports: Array, opens: Array
) -> Int64s:
    """Return the rows with data, SYN, FIN or RST between ports in use."""
    matters = (flags >= 0) & (decoded.payloads.lengths >= (flags & (FIN | SYN | RST) == 0))
    if decoded.frames.timed is not None:
        matters &= decoded.frames.timed
    wanted, opening = busy_ports != 0, np.flatnonzero(opens != 0)
    for port in ports:
        wanted[port[opening]] = True
    return np.flatnonzero(matters & wanted.take(ports[0]) & wanted.take(ports[1]))


def _segments(decoded: Decoded, rows: Int64s, sides: Array, opens: Array, flags: Array) -> Array:
    payloads, frames = decoded.payloads, decoded.frames
    segments, lengths = np.empty(len(rows), SEGMENT), payloads.lengths[rows]
    segments["side"], segments["opens"], segments["flags"] = sides, opens, flags
    segments["time"], segments["frame"] = frames.times[rows], rows + frames.first_frame
    segments["seq"] = decoded.innermost("tcp_seq")[rows] + (flags & SYN != 0)
    segments["ack"] = np.where(flags & ACK, decoded.innermost("tcp_ack")[rows], -1)
    segments["length"], segments["captured"] = lengths, np.minimum(payloads.captured[rows], lengths)
    # An empty payload may start beyond the bytes that were captured.
    segments["start"] = np.minimum(payloads.starts[rows], len(frames.data))
    return segments
