"""TLS, timed by turns: what the client sends, and what the server sends until it sends again."""

from tracekit.formats.pcap.requests import problems
from tracekit.formats.pcap.requests._tcp import UNTIL_OPENING, Piece
from tracekit.formats.pcap.requests.conversation import Conversation
from tracekit.formats.pcap.requests.openings import Opening
from tracekit.formats.pcap.requests.rows import Request, RequestRows, Route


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
