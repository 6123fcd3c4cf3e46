"""The first and last packets of a file, and whether another file's packets carry on from them."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, nullable
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.quiet import QuietSink
from tracekit.formats.binary.records import MalformedError
from tracekit.formats.pcap import classic, layouts
from tracekit.formats.pcap.decoding import decode
from tracekit.formats.pcap.frames import Frames
from tracekit.formats.pcap.magic import is_pcap
from tracekit.formats.pcap.ng import sections
from tracekit.formats.pcap.ng.interfaces import Interfaces
from tracekit.model.rotation import Seam

# Each end holds at least 8 of the 64 KiB packets that offload makes.
_END_BYTES = 512 << 10
# The packets of each end that are compared. A connection that is busy at the cut is among them.
_END_PACKETS = 1000
_FIN, _SYN, _RST, _ACK = 1, 2, 4, 16


class _Packet(NamedTuple):
    """Some columns of `packets`, without their leading underscores."""

    src: str | None
    dst: str | None
    src_port: int | None
    dst_port: int | None
    ip_proto: int | None
    ip_id: int | None
    tcp_seq: int | None
    tcp_ack: int | None
    tcp_flags: int | None
    payload_len: int | None
    fingerprint: int | None
    src_mac: int | None
    dst_mac: int | None
    ttl: int | None

    @property
    def flow(self) -> Hashable:
        return self.src, self.dst, self.src_port, self.dst_port, self.ip_proto

    @property
    def reverse_flow(self) -> Hashable:
        return self.dst, self.src, self.dst_port, self.src_port, self.ip_proto


class PacketEnds:
    """The `Ends` of a pcap or pcapng file. Headers are decoded only if a seam is asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings, stretches = _read_ends(path)
        times = [f.times[rows if f.timed is None else rows[f.timed[rows]]] for f, rows in stretches]
        ends = [np.sort(each) for each in times if len(each)]
        self.times = (min(int(t[0]) for t in ends), max(int(t[-1]) for t in ends)) if ends else None
        self.longest_pause = max((int(np.diff(t).max(initial=0)) for t in ends), default=0)

    def seam(self, later: "PacketEnds") -> Seam:
        (head, before), (after, _) = _packets(self), _packets(later)
        if not before or not after:
            return Seam.UNKNOWN
        if _repeats(head, after) or _repeats(before, after) or _is_elsewhere(before, after):
            return Seam.APART
        steps = list(_tcp_steps(before, after))
        if any(step > 0 for step in steps):
            return Seam.SKIPS
        if 0 in steps or _ids_continue(before, after):
            return Seam.CONTINUES
        return Seam.ALIKE if _hosts(before) & _hosts(after) else Seam.UNKNOWN


def read_ends(path: Path) -> PacketEnds | None:
    try:
        return PacketEnds(path)
    except MalformedError:
        return None


class _WithoutMiddle(ByteFile):
    """A file's two ends, back to back. Framing takes the joint for damage, and recovers."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.left_out = max(0, self.size - 2 * _END_BYTES)

    def chunk(self, offset: int, size: int) -> Array:
        head = super().chunk(offset, min(size, _END_BYTES - offset))
        rest = max(offset, _END_BYTES) + self.left_out
        return np.concatenate((head, super().chunk(rest, size - len(head))))


def _read_ends(path: Path) -> tuple[Hashable, list[tuple[Frames, Int64s]]]:
    """Return the recorder's settings, and the packets at both ends, as rows of chunks."""
    with _WithoutMiddle(path) as file:
        settings, frames = _frames(file)
        found = list(frames)
    head_bytes = _END_BYTES if file.left_out else file.size
    head = [(each, np.flatnonzero(each.starts + each.cap_len <= head_bytes)) for each in found]
    tail = [(each, np.flatnonzero(each.starts > head_bytes)) for each in found]
    if file.left_out and not any(len(rows) for _, rows in tail):
        # Framing does not trust a leap of over a day, so a longer file is followed to its end.
        with ByteFile(path) as whole:
            tail = [(each, np.arange(len(each))) for each in deque(_frames(whole)[1], maxlen=2)]
    return settings(), [(each, rows) for each, rows in (*head, *tail) if len(rows)]


def _frames(file: ByteFile) -> tuple[Callable[[], Hashable], Iterator[Frames]]:
    """The settings are known once the frames have been read."""
    header, sink = file.read(0, size_of(layouts.PCAP_HEADER)), QuietSink()
    if is_pcap(header):
        return lambda: header, classic.read_frames(file, "", sink)
    interfaces = Interfaces("", sink, {})
    return interfaces.settings, sections.read_frames(file, interfaces, sink)


@lru_cache(maxsize=32)
def _packets(ends: PacketEnds) -> tuple[list[_Packet], list[_Packet]]:
    """Return the IP packets among the first of a file, and among its last."""
    _, stretches = _read_ends(ends.path)
    (head, first), (tail, last) = stretches[0], stretches[-1]
    return _decoded(head, first[:_END_PACKETS]), _decoded(tail, last[-_END_PACKETS:])


def _decoded(frames: Frames, rows: Int64s) -> list[_Packet]:
    columns = {name.lstrip("_"): values for name, values in decode(frames).columns.items()}

    def listed(name: str) -> list[object]:
        values = columns.get(name)
        values = nullable(values) if isinstance(values, np.ndarray) else values
        return (
            values.take(rows).to_pylist() if isinstance(values, pa.Array) else [values] * len(rows)
        )

    packets = map(_Packet._make, zip(*map(listed, _Packet._fields), strict=True))
    return [packet for packet in packets if packet.src is not None]


def _repeats(earlier: Sequence[_Packet], later: Sequence[_Packet]) -> bool:
    """Tell whether most packets are in both, leaving out any that a sender repeats anyway."""
    counts = (Counter(p[: _Packet._fields.index("src_mac")] for p in s) for s in (earlier, later))
    one, other = ({packet for packet, count in each.items() if count == 1} for each in counts)
    return 2 * len(one & other) > min(len(one), len(other))


def _is_elsewhere(before: Sequence[_Packet], after: Sequence[_Packet]) -> bool:
    """At another point, packets between the same hosts have other MAC addresses or TTLs."""
    ways: list[dict[Hashable, set[Hashable]]] = [defaultdict(set), defaultdict(set)]
    for seen, packets in zip(ways, (before, after), strict=True):
        for packet in packets:
            seen[packet.src, packet.dst].add((packet.src_mac, packet.dst_mac, packet.ttl))
    shared = ways[0].keys() & ways[1].keys()
    return 2 * sum(ways[0][hosts].isdisjoint(ways[1][hosts]) for hosts in shared) > len(shared)


def _hosts(packets: Sequence[_Packet]) -> set[Hashable]:
    """Return each address with its MAC address, which differs on the two sides of a router."""
    return {host for p in packets for host in ((p.src, p.src_mac), (p.dst, p.dst_mac))}


def _tcp_steps(before: Sequence[_Packet], after: Sequence[_Packet]) -> Iterator[int]:
    """Yield, for each direction of a connection in both files, the bytes that are in neither.

    ACKs count as positions too. They stand still when the network loses bytes, so only what the
    capture missed makes a step above 0.
    """
    reopened = {p.flow for p in after if (p.tcp_flags or 0) & (_SYN | _ACK) == _SYN}
    after = [p for p in after if p.flow not in reopened and p.reverse_flow not in reopened]
    reached, resumed = _positions(before, at_end=True), _positions(after, at_end=False)
    senders = {packet.flow for packet in before}
    for flow in reached.keys() & resumed.keys():
        origin = reached[flow][-1]
        furthest = max(_distance(position, origin) for position in reached[flow])
        step = min(_distance(position, origin) for position in resumed[flow]) - furthest
        # ACKs alone do not say how far a sender had got, as more may have been in flight.
        if step <= 0 or flow in senders:
            yield step


def _positions(packets: Sequence[_Packet], at_end: bool) -> dict[Hashable, list[int]]:
    found = defaultdict(list)
    for packet in packets:
        flags = packet.tcp_flags
        if flags is None or packet.tcp_seq is None or flags & _RST:
            continue
        length = (packet.payload_len or 0) + bool(flags & (_SYN | _FIN))
        found[packet.flow].append(packet.tcp_seq + length * at_end)
        if flags & _ACK and packet.tcp_ack is not None:
            found[packet.reverse_flow].append(packet.tcp_ack)
    return found


def _distance(later: int, earlier: int) -> int:
    """Subtract sequence numbers, which wrap."""
    return (later - earlier + (1 << 31)) % (1 << 32) - (1 << 31)


def _ids_continue(before: Sequence[_Packet], after: Sequence[_Packet]) -> bool:
    """Many senders count their IPv4 packets, which does for datagrams what TCP's numbers do."""
    last = {packet.flow: packet.ip_id for packet in before}
    first = {packet.flow: packet.ip_id for packet in reversed(after)}
    return any(id_ is not None and first.get(flow) == id_ + 1 for flow, id_ in last.items())
