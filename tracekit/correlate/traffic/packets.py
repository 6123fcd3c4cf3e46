"""The IP packets of the pcaps, as matching sees them: by their innermost headers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask, is_valid, to_numpy
from tracekit.columns.groups import IdSet, hashed
from tracekit.columns.rows import NONE, Rows
from tracekit.columns.strings import Names
from tracekit.correlate.identity import endpoint, innermost
from tracekit.correlate.traffic.points import Points, capture_names
from tracekit.model.catalog.network import PROTOCOLS, Mark
from tracekit.model.tables import Tables

PROTOCOL_NAMES = list(PROTOCOLS)
TCP, UDP = PROTOCOL_NAMES.index("TCP"), PROTOCOL_NAMES.index("UDP")
FIN, SYN, RST, PSH, ACK = 0x01, 0x02, 0x04, 0x08, 0x10
ASKS, ANSWERS = 1, 2

_ECHO_REQUESTS = (8, 128)
_OF_EACH_LAYER = ("ip_id", "src_port", "dst_port", "tcp_seq", "tcp_ack", "tcp_flags", "payload_len")
_COLUMNS = [
    *("ts", "frame", "interface", "direction", "protocol", "len", "_link_len", "_ttl"),
    *("_fingerprint", "_fragment_offset", "_icmp_type", "_echo_id", "_echo_seq"),
    *("_dns_id", "_dns_reply", "_lead", "_segment", "connection", "_marks"),
    *(prefix + name for prefix in ("", "inner_") for name in ("src", "dst", *_OF_EACH_LAYER)),
]


@dataclass(frozen=True)
class Content(Rows):
    """What a packet says, wherever it is seen. An absent number is `NONE`."""

    # Names the sender and receiver. The flow in the other direction is `flow ^ 1`.
    flow: Array
    protocol: Array
    src: Array
    dst: Array
    src_port: Array
    dst_port: Array
    # TCP's sequence number, an echo's, or the id of a DNS message.
    seq: Array
    ack: Array
    # TCP's flags. For an echo or DNS, `ASKS` or `ANSWERS`; otherwise 0.
    flags: Array
    length: Array
    # Hashes of the start of the payload, and of its first word; 0 if that was not captured.
    fingerprint: Array
    lead: Array


@dataclass(frozen=True)
class Packets(Rows):
    ts: Int64s
    capture_point: Array
    frame: Int64s
    ip_id: Array
    ttl: Array
    fragment_offset: Array
    # The length from the outermost IP header on, which is what tracepoints can be checked by.
    size: Array
    connection: Int64s
    marks: Array
    # Its connection's exchanges are the requests that were parsed, if any.
    is_parsed: Mask
    content: Content

    @property
    def is_mirrored(self) -> Mask:
        return has_mark(self.marks, Mark.MIRRORED)


@dataclass(frozen=True)
class Connections(Rows):
    """Columns of `connections`, by id. `NONE` leads to a last row, which says nothing."""

    turns_from: Int64s
    has_retransmissions: Mask
    server_rtt: Int64s


def _read_connections(tables: Tables) -> Connections:
    count = sum(map(len, tables.batches("connections", ["source"]))) + 2
    found = Connections(np.zeros(count, np.int64), np.zeros(count, np.bool_), np.full(count, NONE))
    columns = ["connection", "_turns_from", "retransmissions", "_server_rtt_ns"]
    for batch in tables.batches("connections", columns):
        ids, turns_from, retransmissions, server_rtt = map(to_numpy, batch.columns)
        found.turns_from[ids], found.server_rtt[ids] = turns_from, server_rtt
        found.has_retransmissions[ids] = retransmissions > 0
    return found


def has_mark(marks: Array, wanted: Mark) -> Mask:
    """Tell which have any of the `wanted` marks."""
    found: Mask = marks & np.uint8(wanted) != 0
    return found


class PacketReader:
    """`addresses` gives the meaning of `src` and `dst`, and grows as packets are read."""

    def __init__(self, tables: Tables, points: Points) -> None:
        self._tables, self._points = tables, points
        self._protocols = Names(PROTOCOL_NAMES)
        self._captures = {
            (t.source, t.interface, t.direction): i for i, t in enumerate(points.capture_points)
        }
        self.addresses = Names()
        self._senders = IdSet()
        self.connections = _read_connections(tables)
        # Tags and tunnels differ from point to point, so they part the flows of a lone point only.
        self._by_segment = (
            len({(each.source, each.interface) for each in points.capture_points}) == 1
        )

    def judge_addresses(self, rule: Callable[[str, bool], bool]) -> Mask:
        """Ask `rule` about each address, and tell it whether that has sent a packet so far."""
        names = self.addresses.all[:]
        has_sent = self._senders.contains(np.arange(len(names))).tolist()
        return np.fromiter(map(rule, names, has_sent), np.bool_)

    def read(self, source: int) -> Iterator[Packets]:
        """Yield the dated IP packets of each batch of a source."""
        for batch in self._tables.batches("packets", _COLUMNS, self._points.sources[source].name):
            content = self._content(batch, self._points.sources[source].clock_group)
            frames, connections = to_numpy(batch["frame"]), to_numpy(batch["connection"])
            packets = Packets(
                to_numpy(batch["ts"]),
                self._capture_column(batch, source),
                frames,
                _innermost(batch, "ip_id", np.int64),
                _column(batch, "_ttl", np.int16),
                _column(batch, "_fragment_offset"),
                _column(batch, "len") - _column(batch, "_link_len"),
                connections,
                _column(batch, "_marks", np.uint8),
                frames < self.connections.turns_from.take(connections),
                content,
            )
            is_ip = (content.src != NONE) & (packets.capture_point != NONE)
            yield packets[is_ip & is_valid(batch["ts"])]

    def _capture_column(self, batch: pa.RecordBatch, source: int) -> Array:
        codes, names = capture_names(batch)
        # A packet without an interface finds the last value.
        capture_points = np.full(max(names, default=NONE) + 2, NONE, np.int32)
        capture_points[list(names)] = [self._captures[source, *name] for name in names.values()]
        return capture_points.take(codes)

    def _content(self, batch: pa.RecordBatch, clock_group: int) -> Content:
        protocol = self._protocols.encode(batch["protocol"]).astype(np.int8)
        src, dst = (innermost(batch, end, self.addresses.encode) for end in ("src", "dst"))
        self._senders.add(np.flatnonzero(np.bincount(src + 1)) - 1)
        ports = _innermost(batch, "src_port"), _innermost(batch, "dst_port")
        seq = _innermost(batch, "tcp_seq", np.uint32)
        flags = np.maximum(_innermost(batch, "tcp_flags", np.int16), 0)
        ends = ports
        if _has_values(batch, "_echo_id"):
            echo, asks = is_valid(batch["_echo_id"]), _is_echo_request(batch)
            seq = np.where(echo, _column(batch, "_echo_seq", np.uint32), seq)
            flags[echo] = np.where(asks[echo], ASKS, ANSWERS)
            # An echo's id serves as the port of the side that asks, and NAT treats it so.
            ids = _column(batch, "_echo_id")
            ends = np.where(asks, ids, ports[0]), np.where(echo & ~asks, ids, ports[1])
        if _has_values(batch, "_dns_id"):
            dns = is_valid(batch["_dns_id"])
            seq = np.where(dns, _column(batch, "_dns_id", np.uint32), seq)
            flags[dns] = np.where(to_numpy(batch["_dns_reply"], 0)[dns], ANSWERS, ASKS)
        network = protocol + np.int32(clock_group * len(PROTOCOL_NAMES))
        if self._by_segment:
            network = network + to_numpy(batch["_segment"], 0) * len(PROTOCOL_NAMES)
        return Content(
            _flows(network, endpoint(src, ends[0]), endpoint(dst, ends[1])),
            protocol,
            src,
            dst,
            *ports,
            seq,
            _innermost(batch, "tcp_ack", np.uint32),
            flags,
            _innermost(batch, "payload_len"),
            to_numpy(batch["_fingerprint"], 0),
            np.maximum(_column(batch, "_lead"), 0),
        )


def _flows(network: Array, sender: Int64s, receiver: Int64s) -> Array:
    """Captures whose clocks are not tied are different networks, and so share no journey."""
    flows = hashed(network, np.minimum(sender, receiver), np.maximum(sender, receiver))
    flows <<= 1
    flows |= sender > receiver
    return flows


def _is_echo_request(batch: pa.RecordBatch) -> Mask:
    return is_valid(batch["_echo_id"]) & np.isin(to_numpy(batch["_icmp_type"]), _ECHO_REQUESTS)


def _innermost(batch: pa.RecordBatch, name: str, dtype: type[np.integer] = np.int32) -> Array:
    return innermost(batch, name).astype(dtype, copy=False)


def _column(batch: pa.RecordBatch, name: str, dtype: type[np.integer] = np.int32) -> Array:
    if not _has_values(batch, name):
        return np.full(len(batch), np.int8(NONE).astype(dtype))
    return to_numpy(batch[name]).astype(dtype, copy=False)


def _has_values(batch: pa.RecordBatch, name: str) -> bool:
    return bool(batch[name].null_count < len(batch))
