"""What Redis, PostgreSQL and MySQL share: replies come in the order of their requests."""

import re
from collections import deque
from functools import lru_cache
from typing import Protocol, TypeVar

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import problems
from tracekit.formats.pcap.messages._conversation import Conversation, Parser, Piece, Request
from tracekit.formats.pcap.messages._records import Framing
from tracekit.formats.pcap.messages.conversation import CLIENT, SERVER

# Space, parentheses and comments, then a word that is seen to end. MySQL runs what is in `/*!`.
# PostgreSQL's comments nest, and no word inside one may pass for the keyword.
_KEYWORD = re.compile(
    rb"(?:[\s(;]++|(?:--|#)[^\n]*+\n|/\*M?!\d*+|/\*(?:[^*/]++|\*(?!/)|/(?!\*))*+\*/)*+"
    rb"([A-Za-z]{2,20})(?:[\s;(*'\"`@\0]|/\*|--)"
)
# These show that a connection older than the capture carries SQL.
_COMMON = (
    "SELECT INSERT UPDATE DELETE WITH BEGIN START COMMIT ROLLBACK SET SHOW CALL CREATE DROP ALTER "
    "REPLACE MERGE EXECUTE FETCH COPY"
)
_COMMON_KEYWORDS = frozenset(_COMMON.split())

# The least delay that a verdict acts on.
_SLOW_PREPARE_NS = 10_000_000

_Key = TypeVar("_Key")


class Messages(Protocol):
    """One direction, cut into messages. `Records` has the contract."""

    start: Piece | None
    start_at: int

    @property
    def unwanted(self) -> int: ...
    def take(self, piece: Piece) -> None: ...
    def skip(self, count: int) -> None: ...
    def stop(self) -> None: ...


class Database(Parser):
    """A queue of requests. One with no name is not reported, but its reply takes its turn.

    A reply that cannot be followed to its end, as with a short snap length, lasts until the client
    asks again. The requests behind it are given up, so that no later pairing is shifted.
    """

    application: str

    def __init__(self, conversation: Conversation, requests: Messages, replies: Messages) -> None:
        super().__init__(conversation)
        self.sides = requests, replies
        self.waiting: deque[Request] = deque()
        self._route = conversation.routes[CLIENT]
        # Some replies may be to requests that were not seen.
        self._is_unsure = not conversation.saw_start
        # The server's latest piece that could not be read, until the client asks again.
        self._unread: Piece | None = None
        self._last_side = CLIENT
        # The first frame of a turn since which no request could be read.
        self._unread_turn = 0
        # What the client had received when it last sent bytes that could not be read.
        self._lost_ack: int | None = None
        self._quickest_prepare: int | None = None

    def unwanted(self, side: int) -> int:
        return self.sides[side].unwanted

    def take(self, side: int, piece: Piece) -> None:
        if not self.conversation.is_recognised:
            self.conversation.recognise(self.application, piece)
        if self._unread_turn and side == SERVER:
            self.conversation.lost_frame = self._unread_turn
        self.sides[side].take(piece)
        self._last_side = side

    def close(self, ended: bool) -> int:
        self._settle()
        if self.waiting and (first := self.sides[SERVER].start):
            self.waiting[0].begin_reply(first)
        for messages in self.sides:
            messages.stop()
        named = [request for request in self.waiting if request.name]
        for request in named:
            self.conversation.abandon(request)
        return sum(not request.end_frame for request in named)

    def begin(self, command: str | None, piece: Piece) -> Request:
        """Make a request of the client's current message, which ends in `piece`."""
        messages = self.sides[CLIENT]
        first, name = messages.start or piece, command or self.application
        request = Request(self._route, self.application, name, first, messages.start_at)
        request.method, request.host = command, self.conversation.host
        request.send(piece)
        messages.start = None
        return request

    def ask(self, command: str | None, piece: Piece, is_reported: bool = True) -> Request:
        """Begin a request, and await its reply."""
        request = self.begin(command, piece)
        if not is_reported:
            request.name = ""
        if request.ack == self._lost_ack:
            # An unknown number of requests went just ahead of it, so no reply is surely its own.
            request.expects_reply = False
            self.report(request)
            return request
        if self._unread:
            self._settle()
            self.resume()
        elif not self.waiting:
            self.sides[SERVER].start = None
        self.conversation.lost_frame, self._unread_turn = None, 0
        self.waiting.append(request)
        if len(self.waiting) > limits.MAX_PIPELINED:
            self.conversation.rows.problems[problems.FORGOTTEN] += len(self.waiting)
            self.conversation.missed_replies = True
            self.give_up(piece)
        return request

    def answered(self, piece: Piece) -> Request | None:
        """Return the request that the server's current message answers, if it was seen."""
        if self.waiting:
            request, first = self.waiting[0], self.sides[SERVER].start or piece
            if request.reply_frame or not self._is_unsure or request.was_received_before(first):
                # What came while the request was still being sent only acknowledged a part.
                request.begin_reply(first if first.last_time >= request.raw_sent else piece)
                return request
        return None

    def finish(self, piece: Piece) -> None:
        """End the oldest request, whose reply is whole. It succeeded unless `error` says not."""
        request = self.waiting.popleft()
        request.end(piece)
        request.error = request.error is True
        if not request.name and request.method:
            self._name_if_slow(request, piece.last_time - request.raw_sent)
        self.report(request)
        self.sides[SERVER].start = None

    def _name_if_slow(self, prepare: Request, took: int) -> None:
        """Preparing is no request, unless it held its caller up, as behind a table's lock."""
        quickest = self._quickest_prepare = min(self._quickest_prepare or took, took)
        if took >= 2 * quickest + _SLOW_PREPARE_NS:
            prepare.name = prepare.method = "PREPARE"

    def report(self, request: Request) -> None:
        if request.name:
            self.conversation.add(request)
            if request.method is None:
                self.conversation.rows.problems[problems.TIMING_ONLY] += 1

    def pass_stray_reply(self) -> None:
        self.conversation.rows.problems[problems.STRAY_REPLIES] += 1
        self.sides[SERVER].start = None

    def hand_over(self) -> None:
        for messages in self.sides:
            messages.stop()
        self.conversation.hand_over()

    def give_up(self, piece: Piece) -> None:
        """Leave the rest of the connection to be paired by turns of TCP."""
        self.conversation.lost_frame = piece.last_frame
        self.hand_over()

    def resume(self) -> None:
        """Expect the server's next piece to start a reply."""
        self.sides[SERVER].skip(0)

    def on_lost_request(self, piece: Piece) -> None:
        self._is_unsure, self._lost_ack = True, piece.ack if piece.frame else None
        if self._last_side == SERVER and not self.waiting:
            self._unread_turn = self._unread_turn or piece.frame

    def on_lost_reply(self, piece: Piece) -> None:
        self._is_unsure, self._unread = True, piece
        if piece.frame:
            self.answered(piece)

    def _settle(self) -> None:
        """End the reply that could not be read, and give up the requests behind it."""
        last, self._unread = self._unread, None
        while last and self.waiting and self.waiting[0].was_received_before(last):
            request = self.waiting.popleft()
            request.expects_reply = bool(request.reply_frame)
            if request.reply_frame:
                request.end(last)
            self.conversation.rows.problems[problems.CUT_REPLIES] += bool(request.name)
            self.report(request)


def never(piece: Piece) -> bool:
    """No reply can be told by its first bytes, so only a new request resumes the replies."""
    return False


def fills(piece: Piece, framing: Framing) -> bool:
    """Tell whether a piece is just one record, which its length is unlikely to say by chance."""
    return any(at == 0 and size == piece.length for at, size, _ in framing.headers(piece.data))


def keyword(statement: bytes, start: int = 0) -> str | None:
    """Return the first word of SQL, in capitals. Nothing else of a statement is ever kept."""
    found = _KEYWORD.match(statement, start)
    return in_capitals(found[1]) if found else None


def is_sql(statement: bytes, start: int) -> bool:
    return keyword(statement, start) in _COMMON_KEYWORDS


@lru_cache(maxsize=1024)
def in_capitals(word: bytes) -> str:
    return word.decode().upper()


def remember(statements: dict[_Key, str | None], key: _Key, word: str | None) -> None:
    """Keep a prepared statement's keyword. Past the limit, the earlier ones lose their names."""
    if len(statements) >= limits.MAX_STATEMENTS:
        statements.clear()
    statements[key] = word
