"""Telling, for all of a chunk's TCP segments at once, which ones begin something that we read."""

from enum import IntEnum

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.pcap.protocols.findings import Payloads
from tracekit.formats.pcap.requests import layouts


class Opening(IntEnum):
    NONE = 0
    HTTP = 1
    HTTP2 = 2
    DNS = 3
    TLS_HELLO = 4
    TLS_DATA = 5
    TLS_ALERT = 6


# Other methods are read too, but only on a connection that is already known to carry HTTP.
_HTTP_STARTS = (
    *("HTTP", "GET ", "POST", "PUT ", "HEAD", "DELETE", "PATCH", "OPTIONS", "CONNECT", "TRACE"),
    *("QUERY", "PURGE", "PROPFIND", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT", "SEARCH"),
    *("NOTIFY", "SUBSCRIBE", "UNSUBSCRIBE"),
)
_LETTERS = size_of(layouts.FIRST_LETTERS)
_HTTP2_PREFACE = int.from_bytes(b"PRI ", "little")
# A segment may be as short as one byte.
_HTTP_PREFIXES = [
    int.from_bytes(start[:length].encode(), "little")
    for start in _HTTP_STARTS
    for length in range(1, _LETTERS + 1)
]
_KEPT_BITS = np.array([(1 << 8 * length) - 1 for length in range(_LETTERS + 1)], np.uint32)
_ALERT, _HANDSHAKE, _DATA = 21, 22, 23
_CLIENT_HELLO = 1
_TLS_MAJOR, _LAST_TLS_MINOR = 3, 4
# TLS 1.3 disguises an alert as data: two bytes, their real type and a tag.
_DISGUISED_ALERT_BYTES = 19

# By the first two bytes, which rule out nearly every other payload at once.
_TWO_BYTES = 0xFFFF
_MAY_OPEN = np.zeros(_TWO_BYTES + 1, np.bool_)
_MAY_OPEN[[prefix & _TWO_BYTES for prefix in (*_HTTP_PREFIXES, _HTTP2_PREFACE)]] = True
_MAY_OPEN[[_TLS_MAJOR << 8 | kind for kind in (_ALERT, _HANDSHAKE, _DATA)]] = True


def openings(data: Array, payloads: Payloads) -> Array:
    """Return the `Opening` of each payload, judged by its first bytes as if it were TCP's."""
    found = np.zeros(len(payloads.starts), np.int8)
    letters = Records(layouts.FIRST_LETTERS, data, payloads.starts)["letters"]
    rows = np.flatnonzero(_MAY_OPEN.take(letters & _TWO_BYTES) | (payloads.lengths == 1))
    rows = rows[payloads.captured[rows] > 0]
    if len(rows):
        starts, lengths = payloads.starts[rows], payloads.lengths[rows]
        captured = payloads.captured[rows]
        letters = letters[rows] & _KEPT_BITS[np.minimum(lengths, _LETTERS)]
        whole = captured >= np.minimum(lengths, _LETTERS)
        found[rows] = np.select(
            [whole & np.isin(letters, _HTTP_PREFIXES), whole & (letters == _HTTP2_PREFACE)],
            [Opening.HTTP, Opening.HTTP2],
            _tls_openings(Records(layouts.TLS_HANDSHAKE, data, starts), lengths, captured),
        )
    return found


def _tls_openings(records: Records, lengths: Int64s, captured: Int64s) -> Array:
    """Three bytes match by chance in any large download, so a record must also fill its segment."""
    types, stated = records["type"], records["length"]
    is_tls = (records["major"] == _TLS_MAJOR) & (records["minor"] <= _LAST_TLS_MINOR)
    is_tls &= captured >= size_of(layouts.TLS_HANDSHAKE)
    fills = is_tls & (stated == lengths - size_of(layouts.TLS_RECORD))
    return np.select(
        [
            is_tls & (types == _HANDSHAKE) & (records["message"] == _CLIENT_HELLO),
            fills & ((types == _ALERT) | (types == _DATA) & (stated == _DISGUISED_ALERT_BYTES)),
            fills & (types == _DATA),
        ],
        [Opening.TLS_HELLO, Opening.TLS_ALERT, Opening.TLS_DATA],
    )
