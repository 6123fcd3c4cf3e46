"""HTTP/1.0 and 1.1: how long each body is, and which reply answers which request."""

import re
from collections import deque
from typing import NamedTuple

from tracekit.formats.pcap.requests import heads, problems
from tracekit.formats.pcap.requests.conversation import UNTIL_OPENING, Conversation
from tracekit.formats.pcap.requests.framing import Body, Framer
from tracekit.formats.pcap.requests.openings import Opening
from tracekit.formats.pcap.requests.rows import Request, RequestRows, Route
from tracekit.formats.pcap.requests.streams import Piece, distance

_SWITCHING_PROTOCOLS, _OK, _REDIRECTION = 101, 200, 300
_WITHOUT_BODY = (204, 304)
_LENGTH = re.compile(rb"(\d{1,18})\s*(?:,|\Z)")


class _Waiting(NamedTuple):
    """A request, where it starts in its stream, and how much of the other stream it had seen."""

    request: Request
    seq: int
    ack: int


class Http1(Conversation):
    """Replies come in the order of their requests."""

    OPENINGS = (Opening.HTTP,)

    def __init__(self, routes: tuple[Route, Route], rows: RequestRows) -> None:
        super().__init__(routes, rows)
        self._framers = [Framer(0, self), Framer(1, self)]
        self._waiting: deque[_Waiting] = deque()
        self._answered: Request | None = None
        self._server = 0

    def unwanted(self, side: int) -> int:
        return self._framers[side].unwanted

    def take(self, side: int, piece: Piece) -> None:
        self._framers[side].take(piece)

    def close(self, ended: bool) -> int:
        for framer in self._framers:
            # Nothing says that a reply of unknown length had more to come.
            is_over = ended or not 0 <= framer.unwanted < Body.UNTIL_CLOSE // 2
            framer.give_up()
            if is_over:
                framer.end_message()
        # They refer back to this object, which would otherwise wait for the cycle collector.
        self._framers.clear()
        unfinished = [*filter(None, [self._answered]), *(each.request for each in self._waiting)]
        for request in unfinished:
            self.rows.add(request)
        return len(unfinished)

    def on_head(self, side: int, head: bytes, is_whole: bool, start: Piece, at: int) -> int:
        if line := heads.STATUS_LINE.match(head):
            return self._on_reply(side, int(line[1]), head, start, at)
        if not (line := heads.REQUEST_LINE.match(head)):
            return Body.UNKNOWN
        headers = heads.headers_of(head)
        route = self.routes[side]
        request = Request(route, "HTTP", start.first_time, start.frame, start.identity(at))
        heads.describe(request, line, headers)
        if not (is_whole or line["simple"]):
            self.rows.problems[problems.CUT_HEADS] += 1
        replies = self._framers[1 - side]
        if replies.unwanted == UNTIL_OPENING:
            # Once the client asks again, later bytes cannot be counted to the last reply.
            replies.end_message()
            replies.give_up()
        if line["simple"] and not self._answered:
            self._answered, self._server = request, 1 - side
            replies.expect_bare_body()
            return 0
        self._waiting.append(_Waiting(request, start.seq + at, start.ack))
        if len(self._waiting) > problems.MAX_PIPELINED:
            self.rows.add(self._waiting.popleft().request)
            self.rows.problems[problems.FORGOTTEN] += 1
        return _body(headers, otherwise=0)

    def on_end(self, side: int, time: int) -> None:
        if self._answered and side == self._server:
            self._answered.end = max(time, self._answered.raw_ts)
            self.rows.add(self._answered)
            self._answered = None

    def _on_reply(self, side: int, code: int, head: bytes, start: Piece, at: int) -> int:
        if code < _OK and code != _SWITCHING_PROTOCOLS:
            return 0
        self._server = side
        request = self._answered = self._request_for(side, start.seq + at, start.ack)
        if request is None:
            self.rows.problems[problems.STRAY_REPLIES] += 1
            return 0 if code in _WITHOUT_BODY else _body(heads.headers_of(head), Body.UNKNOWN)
        request.code = code
        if code == _SWITCHING_PROTOCOLS or (request.method == "CONNECT" and code < _REDIRECTION):
            self.on_end(side, start.last_time)
            self._framers[1 - side].give_up()
            return Body.UNKNOWN
        if code in _WITHOUT_BODY or request.method == "HEAD":
            return 0
        return _body(heads.headers_of(head), Body.UNTIL_CLOSE)

    def _request_for(self, side: int, seq: int, ack: int) -> Request | None:
        """Where messages may have been missed, order alone would pair all later ones wrongly."""
        waiting = self._waiting
        if self._framers[side].skipped_blindly:
            self._framers[side].skipped_blindly = False
            # A client that asked again after receiving more had been given its answer.
            while len(waiting) > 1 and (
                distance(waiting[1].ack, waiting[0].ack) > 0 and distance(seq, waiting[1].ack) >= 0
            ):
                self.rows.add(waiting.popleft().request)
        if not waiting:
            return None
        # A server cannot answer what it has not received.
        if self._framers[1 - side].skipped_blindly and distance(ack, waiting[0].seq) <= 0:
            return None
        return waiting.popleft().request


def _body(headers: heads.Headers, otherwise: int) -> int:
    if coding := headers.get(b"transfer-encoding"):
        if coding.rstrip().endswith(b"chunked"):
            return Body.CHUNKED
    elif b"content-length" in headers:
        length = _LENGTH.match(headers[b"content-length"])
        return int(length[1]) if length else Body.UNKNOWN
    return otherwise
