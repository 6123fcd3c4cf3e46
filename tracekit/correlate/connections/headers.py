"""The columns of `packets` that the tracker reads."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s, Mask, codes_and_names, is_valid, to_numpy
from tracekit.columns.groups import distinct_by_hash, hashed
from tracekit.columns.rows import NONE, Rows, in_time_order
from tracekit.columns.strings import Names
from tracekit.correlate.identity import endpoint, innermost

# The tracker's numbers for the first two. Others are followed only to find their copies.
TRANSPORTS = ("TCP", "UDP")

_NO_OPTION = -2
_TLS_ALERT, _TLS_DATA, _TLS_HEADER_BYTES = 21, 23, 5
# TLS 1.3 dresses an alert as data: two bytes, its true type, and a tag of 16.
_HIDDEN_ALERT_BYTES = 19

_OF_EACH_LAYER = ("src", "dst", "src_port", "dst_port", "ip_id", "payload_len")
_OF_TCP = ("tcp_seq", "tcp_ack", "tcp_flags")
COLUMNS = [
    *("ts", "frame", "interface", "direction", "protocol", "_segment", "_quic", "_fingerprint"),
    *("tcp_window", "_tcp_scale", "_tcp_mss", "_sack_left", "_sack_right"),
    *("_tls_type", "_tls_length"),
    *("_dns_id", "_echo_seq", "_fragment_offset", "_ttl"),
    *(prefix + name for prefix in ("", "inner_") for name in (*_OF_EACH_LAYER, *_OF_TCP)),
]


@dataclass(frozen=True)
class Headers(Rows):
    """`src` and `dst` are endpoints, `key` is the same both ways, and what is absent is `NONE`."""

    ts: Int64s
    key: Array
    src: Int64s
    dst: Int64s
    protocol: Array
    point: Array
    ip_id: Int64s
    length: Array
    seq: Int64s
    ack: Int64s
    flags: Array
    window: Array
    scale: Array
    mss: Array
    ttl: Array
    sack: Int64s
    sack_end: Int64s
    is_quic: Array


class HeaderReader:
    """Reads one source. `addresses` gives the meaning of the endpoints."""

    def __init__(self) -> None:
        self.addresses = Names()
        self._protocols, self._interfaces = Names(TRANSPORTS), Names()

    def read(self, batch: pa.RecordBatch) -> tuple[Headers, Int64s | slice]:
        """Return the dated IP packets, each flow's in time order, and their rows in the batch."""
        addresses = [innermost(batch, end, self.addresses.encode) for end in ("src", "dst")]
        src, dst = map(endpoint, addresses, (innermost(batch, f"{e}_port") for e in ("src", "dst")))
        protocol = self._protocols.encode(batch["protocol"])
        segment = to_numpy(batch["_segment"], 0)
        seq, ack = innermost(batch, "tcp_seq"), innermost(batch, "tcp_ack")
        window = to_numpy(batch["tcp_window"])
        if (is_datagram := protocol != 0).any():
            # These tell a datagram from its copy, as TCP's numbers do.
            numbers = np.maximum(to_numpy(batch["_dns_id"]), to_numpy(batch["_echo_seq"]))
            seq = np.where(is_datagram, numbers, seq)
            ack = np.where(is_datagram, to_numpy(batch["_fingerprint"], 0).view(np.int64), ack)
            window = np.where(is_datagram, to_numpy(batch["_fragment_offset"]), window)
        headers = Headers(
            to_numpy(batch["ts"]),
            hashed(protocol, np.minimum(src, dst), np.maximum(src, dst), segment),
            src,
            dst,
            protocol,
            self._interfaces.encode(batch["interface"]) * np.int32(4) + self._ways(batch),
            innermost(batch, "ip_id"),
            innermost(batch, "payload_len"),
            seq,
            ack,
            np.maximum(innermost(batch, "tcp_flags"), 0),
            window,
            to_numpy(batch["_tcp_scale"], _NO_OPTION).astype(np.int32),
            to_numpy(batch["_tcp_mss"]),
            to_numpy(batch["_ttl"]).astype(np.int32, copy=False),
            to_numpy(batch["_sack_left"]),
            to_numpy(batch["_sack_right"]),
            is_valid(batch["_quic"]).view(np.uint8),
        )
        # A TCP header that the snap length cut says nothing that can be followed.
        is_usable = (addresses[0] != NONE) & is_valid(batch["ts"]) & (is_datagram | (seq != NONE))
        rows = _each_in_time_order(headers)
        if not is_usable.all():
            rows = np.arange(len(batch))[rows][is_usable[rows]]
        return headers[rows], rows

    def _ways(self, batch: pa.RecordBatch) -> Array:
        codes, names = codes_and_names(batch["direction"])
        return np.array([1 + (name == "out") for name in names] + [0], np.int32).take(codes)


def _each_in_time_order(headers: Headers) -> Int64s | slice:
    """Each flow keeps its places in the file, so that its id does not depend on the batches."""
    by_time = in_time_order(headers.ts)
    if isinstance(by_time, slice):
        return by_time
    flows, rows = distinct_by_hash(headers.key)[0], np.empty_like(by_time)
    rows[order_by(flows)] = by_time[order_by(flows[by_time])]
    return rows


def is_tls_alert(batch: pa.RecordBatch) -> Mask:
    """Mark the segments that hold an alert and nothing else."""
    kind, length = to_numpy(batch["_tls_type"]), to_numpy(batch["_tls_length"])
    is_alert: Mask = (kind == _TLS_ALERT) | ((kind == _TLS_DATA) & (length == _HIDDEN_ALERT_BYTES))
    is_alert &= innermost(batch, "payload_len") == length.astype(np.int32) + _TLS_HEADER_BYTES
    return is_alert
