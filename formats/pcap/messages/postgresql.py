"""PostgreSQL: a request for each simple query and each execution of a prepared statement."""

import re

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._conversation import Conversation, Piece, Request
from tracekit.formats.pcap.messages._records import IGNORE, INVALID, PASS, Framing, Records
from tracekit.formats.pcap.messages.conversation import CLIENT, SERVER, Opening, Protocol
from tracekit.formats.pcap.messages.databases import (
    Database,
    fills,
    is_sql,
    keyword,
    never,
    remember,
)
from tracekit.formats.pcap.messages.segments import Starts

_STARTUP = layouts.unpacker(layouts.POSTGRESQL_STARTUP)
_VERSION, _SPECIAL = 3, 1234
_CANCEL, _ASK_TLS, _ASK_GSSAPI = 5678, 5679, 5680
# The server's own limit on a startup message.
_LONGEST_STARTUP = 10_000
_HEADER = 5
# Two names of at most 63 bytes, or an error's severity and code, fit in this.
_NAMES = 160
# The protocol allows 1 GB. Text in the place of a length would claim more than this.
_LARGEST = 1 << 28
_QUERY, _PARSE, _BIND, _EXECUTE, _SYNC, _FLUSH, _CALL = b"QPBESHF"
_READY, _ERROR, _COMPLETE, _REPLICATE = b"ZECW"
_REQUESTS = Framing(
    layouts.POSTGRESQL_MESSAGE,
    {
        **dict.fromkeys(b"QP", limits.MAX_STATEMENT_BYTES),
        **dict.fromkeys(b"BE", _NAMES),
        **dict.fromkeys(b"SHFcf", 0),
        # Describe, Close, data to copy, a password and Terminate.
        **dict.fromkeys(b"DCdpX", IGNORE),
    },
    INVALID,
    _LARGEST,
    counts_itself=True,
)
_REPLIES = Framing(
    layouts.POSTGRESQL_MESSAGE,
    {
        **dict.fromkeys(b"EC", _NAMES),
        **dict.fromkeys(b"ZIsW", 0),
        **dict.fromkeys(b"12TDHdcVn", PASS),
        # Notices, notifications and settings come unasked. The rest answer no execution.
        **dict.fromkeys(b"NASRKv3tG", IGNORE),
    },
    INVALID,
    _LARGEST,
    counts_itself=True,
)
_SQLSTATE = re.compile(rb"(?:[^\0]+\0)*?C([0-9A-Z]{5})\0")


class PostgreSql(Database):
    """A request fails with an ErrorResponse, or if an earlier error made the server skip it.

    The last request before a Sync lasts until ReadyForQuery, since that is when it is committed.
    """

    application = "PostgreSQL"

    def __init__(self, conversation: Conversation) -> None:
        self._requests = Records(_REQUESTS, self._on_request, self.on_lost_request, _resumes)
        replies = Records(_REPLIES, self._on_reply, self.on_lost_reply, never)
        super().__init__(conversation, self._requests, replies)
        self._statements: dict[bytes, str | None] = {}
        self._portals: dict[bytes, str | None] = {}
        self._is_starting = True
        # The kind of encryption that the client has asked for.
        self._asked = 0
        # The keyword of the latest Parse or Bind, the Execute that no Sync has followed yet, and
        # a Parse that the client sent alone.
        self._keyword: str | None = None
        self._executed: Request | None = None
        self._prepared: Request | None = None
        # The waiting executions that end before any ReadyForQuery.
        self._unsynced: set[Request] = set()
        self._has_failed = self._was_extended = self._sync_is_spare = False

    def take(self, side: int, piece: Piece) -> None:
        if side == SERVER and self._asked:
            self._on_encryption(piece)
            return
        if side == CLIENT and self._is_starting:
            self._on_startup(piece)
        super().take(side, piece)

    def resume(self) -> None:
        super().resume()
        self._unsynced.intersection_update(self.waiting)
        self._has_failed = False

    def on_lost_request(self, piece: Piece) -> None:
        """A statement whose Execute or Sync was cut off is taken to have had both."""
        if self._requests.start:
            self.ask(self._keyword, piece)
        elif self._executed:
            self._unsynced.discard(self._executed)
        self._executed = None
        super().on_lost_request(piece)

    def _on_startup(self, piece: Piece) -> None:
        self._is_starting = False
        if startup := _startup(piece):
            length, major, minor = startup
            if major == _VERSION:
                self.ask(None, piece, is_reported=False)
            elif minor != _CANCEL:
                self._is_starting, self._asked = True, minor
            self._requests.skip(length)

    def _on_encryption(self, piece: Piece) -> None:
        """The answer is one byte, `N` for no."""
        asked, self._asked = self._asked, 0
        if piece.data[:1] == b"N":
            return
        if asked == _ASK_TLS:
            self.hand_over()
        else:
            self.conversation.rows.problems[problems.UNREADABLE] += 1
            self.give_up(piece)

    def _on_request(self, message: bytes, piece: Piece) -> None:
        kind = message[0]
        if kind in (_PARSE, _BIND, _EXECUTE):
            self._on_extended(kind, message, piece)
        elif kind == _SYNC:
            self._on_sync(piece)
        elif kind in (_QUERY, _CALL):
            self._executed, self._was_extended = None, False
            self.ask(keyword(message, _HEADER) if kind == _QUERY else "CALL", piece)
        else:
            if kind == _FLUSH and self._keyword:
                self._prepared, self._keyword = self.begin(self._keyword, piece), None
            elif kind != _FLUSH and self.waiting:
                # The end of a COPY's data. The server ignored the Sync that came before that data.
                self.waiting[-1].send(piece)
                self._sync_is_spare = self._was_extended and not self._executed
            self._requests.start = None

    def _on_extended(self, kind: int, message: bytes, piece: Piece) -> None:
        name, _, rest = message[_HEADER:].partition(b"\0")
        self._executed = self._prepared = None
        if kind == _PARSE:
            self._keyword = keyword(rest)
            remember(self._statements, name[:_NAMES], self._keyword)
        elif kind == _BIND:
            statement, is_whole, _ = rest.partition(b"\0")
            self._keyword = self._statements.get(statement) if is_whole else None
            remember(self._portals, name, self._keyword)
        else:
            self._executed = self.ask(self._portals.get(name), piece)
            self._unsynced.add(self._executed)
            self._keyword, self._was_extended = None, True

    def _on_sync(self, piece: Piece) -> None:
        executed, self._executed = self._executed, None
        if self._sync_is_spare:
            self._requests.start, self._sync_is_spare = None, False
        elif executed in self._unsynced and executed:
            self._unsynced.remove(executed)
            executed.send(piece)
            self._requests.start = None
        else:
            self.ask(self._keyword, piece, is_reported=False)
        self._keyword = None

    def _on_reply(self, message: bytes, piece: Piece) -> None:
        kind = message[0]
        if kind == _ERROR and self._prepared and not self.waiting:
            self.waiting.append(self._prepared)
            self._unsynced.add(self._prepared)
            self._prepared = None
        request = self.answered(piece)
        if kind == _REPLICATE:
            if request:
                self.finish(piece)
            self.hand_over()
        elif kind == _READY:
            self._on_ready(request, piece)
        elif request:
            if kind == _ERROR:
                self._on_error(request, message, piece)
            elif kind == _COMPLETE and request.name and request.method is None:
                # The statement was prepared before the capture, but its tag names it.
                request.method = keyword(message, _HEADER)
                request.name = request.method or request.name
            if request in self._unsynced:
                self._unsynced.remove(request)
                self.finish(piece)

    def _on_error(self, request: Request, message: bytes, piece: Piece) -> None:
        code = _SQLSTATE.match(message, _HEADER)
        request.error, request.status = True, code[1].decode() if code else None
        # A statement that cannot be prepared fails its caller as an execution would.
        request.name = request.name or request.method or ""
        # After a fatal error, no ReadyForQuery comes.
        request.end(piece)
        self._has_failed = True

    def _on_ready(self, request: Request | None, piece: Piece) -> None:
        if not request:
            self.pass_stray_reply()
        while request:
            is_last = request not in self._unsynced
            self._unsynced.discard(request)
            request.error = self._has_failed
            self.finish(piece)
            request = None if is_last else self.answered(piece)
        self._has_failed = False


def _startup(piece: Piece) -> tuple[int, int, int] | None:
    if len(piece.data) < _STARTUP.size:
        return None
    length, major, minor = _STARTUP.unpack_from(piece.data)
    if major == _SPECIAL:
        is_startup = minor in (_CANCEL, _ASK_TLS, _ASK_GSSAPI)
    else:
        is_cut = len(piece.data) < length
        is_startup = major == _VERSION and minor < 10 and (is_cut or b"user\0" in piece.data)
    return (length, major, minor) if is_startup and piece.length == length else None


def _is_request(piece: Piece) -> bool:
    """Tell whether a segment starts with SQL, or with a Bind that leads to an Execute."""
    data = piece.data
    if len(data) <= _HEADER or data[0] not in b"QPBC" or data[1]:
        return False
    kinds = bytearray()
    for at, _, kind in _REQUESTS.headers(data):
        if kind == _QUERY:
            return is_sql(data, at + _HEADER)
        if kind == _PARSE:
            return is_sql(data, data.find(0, at + _HEADER) + 1)
        kinds.append(kind)
        if kinds.endswith((b"BE", b"BDE")):
            return True
        if kind not in b"BCD":
            break
    return False


def _resumes(piece: Piece) -> bool:
    return _is_request(piece) or fills(piece, _REQUESTS)


def _may_open(starts: Starts) -> Mask:
    is_startup = (starts.bytes[0] == 0) & starts.byte_in(4, (0, _SPECIAL >> 8))
    is_startup &= starts.byte_in(5, (_VERSION, _SPECIAL & 0xFF)) & (
        starts.length < _LONGEST_STARTUP
    )
    found: Mask = (starts.bytes[1] == 0) & (is_startup | starts.byte_in(0, b"QPBC"))
    return found


def _sender(opening: Opening) -> int | None:
    return CLIENT if _startup(opening.piece) or _is_request(opening.piece) else None


PROTOCOL: Protocol = Protocol(_may_open, _sender, PostgreSql)
