"""TLS, timed by turns: what the client sends, and what the server sends until it sends again."""

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._tcp import UNTIL_OPENING, Piece
from tracekit.formats.pcap.messages.conversation import Conversation, Opening
from tracekit.formats.pcap.messages.rows import Request, RequestRows, Route
from tracekit.formats.pcap.messages.segments import Starts

_ALERT, _HANDSHAKE, _DATA = 21, 22, 23
_CLIENT_HELLO = 1
_TLS_MAJOR, _LAST_TLS_MINOR = 3, 4
# TLS 1.3 disguises an alert as data: two bytes, their real type and a tag.
_DISGUISED_ALERT_BYTES = 19


class Tls(Conversation):
    """A turn without an answer gets no span, as nothing shows that it was a request."""

    def __init__(self, routes: tuple[Route, Route], rows: RequestRows) -> None:
        super().__init__(routes, rows)
        # Without the handshake, the client is taken to be the side with the higher port.
        self._client = int(routes[1].src_port > routes[0].src_port)
        self._turn: Request | None = None

    def unwanted(self, side: int) -> int:
        return UNTIL_OPENING

    def take(self, side: int, piece: Piece) -> None:
        # An alert closes the connection, perhaps long after the last reply.
        if piece.opens == Opening.TLS_ALERT or not piece.frame:
            return
        is_hello = piece.opens == Opening.TLS_HELLO
        if is_hello:
            self._client = side
        if side != self._client:
            if self._turn:
                self._turn.end = max(piece.last_time, self._turn.raw_ts)
        elif self._turn is None or self._turn.end is not None:
            self.close(ended=True)
            route, method = self.routes[side], "handshake" if is_hello else None
            self._turn = Request(route, "TLS", piece.first_time, piece.frame, piece.identity())
            self._turn.method = method

    def close(self, ended: bool) -> int:
        if self._turn and self._turn.end is not None:
            self.rows.add(self._turn)
            self.rows.problems[problems.TIMING_ONLY] += 1
        self._turn = None
        return 0


def detect(starts: Starts) -> Array:
    """Three bytes match by chance in any large download, so a record must also fill its segment."""
    records = Records(layouts.TLS_HANDSHAKE, starts.data, starts.at)
    types, stated = records["type"], records["length"]
    is_tls = (records["major"] == _TLS_MAJOR) & (records["minor"] <= _LAST_TLS_MINOR)
    is_tls &= starts.captured >= size_of(layouts.TLS_HANDSHAKE)
    fills = is_tls & (stated == starts.length - size_of(layouts.TLS_RECORD))
    return np.select(
        [
            is_tls & (types == _HANDSHAKE) & (records["message"] == _CLIENT_HELLO),
            fills & ((types == _ALERT) | (types == _DATA) & (stated == _DISGUISED_ALERT_BYTES)),
            fills & (types == _DATA),
        ],
        [Opening.TLS_HELLO, Opening.TLS_ALERT, Opening.TLS_DATA],
    )
