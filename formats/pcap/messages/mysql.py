"""MySQL and MariaDB: a request for each query and each execution of a prepared statement."""

import re
from enum import Enum, auto
from functools import partial

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._conversation import Conversation, Piece, Request
from tracekit.formats.pcap.messages._records import PASS, Framing, Records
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

# A packet's content starts after its length and its number, which is 0 in a command.
_NUMBER, _CONTENT = 3, 4
# A packet of this size is continued in the next one.
_FULL = _CONTENT + 0xFFFFFF
_QUERY, _PREPARE, _EXECUTE, _CLOSE, _FETCH, _BULK_EXECUTE = 0x03, 0x16, 0x17, 0x19, 0x1C, 0xFA
# Change of database, refresh, kill, debug, ping, statement reset, option and connection reset.
_ANSWERED_BY_ONE_PACKET = (0x02, 0x07, 0x0C, 0x0D, 0x0E, 0x1A, 0x1B, 0x1F)
_BINLOG_DUMPS = (0x12, 0x1E)
# In MariaDB, this id stands for the statement that was prepared last.
_LAST_STATEMENT = b"\xff" * 4
_OK, _UPLOAD, _EOF, _ERROR = 0x00, 0xFB, 0xFE, 0xFF
# An old EOF packet has exactly this size. An OK packet in its place is longer.
_EOF_BYTES = _CONTENT + 5
_MORE_RESULTS, _HAS_CURSOR = 0x08, 0x40
# MariaDB reports progress as an error with this number.
_PROGRESS = 0xFFFF
_COMPRESSED, _PROTOCOL_41, _TLS = 0x20 | 1 << 26, 0x200, 0x800
# An OK packet has its status within so many bytes.
_STATUS_BYTES = 32
_framing = partial(Framing, layouts.MYSQL_PACKET, largest=_FULL, little_endian=True)
_REQUESTS = _framing(dict.fromkeys((_QUERY, _PREPARE), limits.MAX_STATEMENT_BYTES), _STATUS_BYTES)
_REPLIES = _framing({}, _STATUS_BYTES)
_ROWS = _framing(dict.fromkeys((_EOF, _ERROR), _STATUS_BYTES), PASS)
_GREETING = re.compile(rb"..\0\0\x0a\d+\.\d+\.[ -~]+\0", re.DOTALL)
# A statement's id, a cursor's flags, and a count of iterations that is always 1.
_EXECUTION = re.compile(rb"\x17....[\x00-\x0f]\x01\0\0\0", re.DOTALL)
# The sizes of the types of query attribute that do not state theirs.
_VALUE_BYTES = {1: 1, 2: 2, 3: 4, 4: 4, 5: 8, 6: 0, 8: 8, 9: 4, 13: 2}
_LONG_INTEGERS = {0xFC: 2, 0xFD: 3, 0xFE: 8}


class _Part(Enum):
    """What the server sends next."""

    RESULT = auto()
    COLUMNS = auto()
    ROWS = auto()


class MySql(Database):
    """A request fails with an ERR packet.

    A reply's end is told by its packets alone, since the capabilities that shape it may have been
    agreed before the capture.
    """

    application = "MySQL"

    def __init__(self, conversation: Conversation) -> None:
        self._requests = Records(_REQUESTS, self._on_request, self.on_lost_request, _resumes)
        self._replies = Records(_REPLIES, self._on_reply, self.on_lost_reply, never)
        super().__init__(conversation, self._requests, self._replies)
        self._statements: dict[bytes, str | None] = {}
        self._part = _Part.RESULT
        self._is_logging_in = True
        self._is_uploading = self._is_describing = False

    def resume(self) -> None:
        super().resume()
        self._expect(_Part.RESULT)
        self._is_uploading = self._is_describing = False

    def _expect(self, part: _Part) -> None:
        self._part = part
        self._replies.framing = _REPLIES if part is _Part.RESULT else _ROWS

    def _on_request(self, packet: bytes, piece: Piece) -> None:
        if self._is_uploading or self._requests.previous_size == _FULL:
            if self.waiting:
                self.waiting[-1].send(piece)
        elif packet[_NUMBER] == 0 and len(packet) > _CONTENT:
            self._on_command(packet[_CONTENT], packet, piece)
        elif self._is_logging_in and packet[_NUMBER] == 1:
            self._on_login(int.from_bytes(packet[_CONTENT : _CONTENT + 4], "little"), piece)
        self._requests.start, self._is_logging_in = None, False

    def _on_login(self, capabilities: int, piece: Piece) -> None:
        if not capabilities & _PROTOCOL_41:
            capabilities &= 0xFFFF
        if capabilities & _TLS:
            self.hand_over()
            self.conversation.successor_at = self._requests.start_at + self._requests.size
        elif capabilities & _COMPRESSED:
            self.conversation.rows.problems[problems.UNREADABLE] += 1
            self.give_up(piece)

    def _on_command(self, command: int, packet: bytes, piece: Piece) -> None:
        """The commands that are not listed have no reply, or one that nothing can overtake."""
        statement = packet[_CONTENT + 1 : _CONTENT + 5]
        if command in (_QUERY, _PREPARE):
            if len(packet) == self._requests.size:
                packet += b"\0"
            self.ask(keyword(packet, _sql_start(packet)), piece, is_reported=command == _QUERY)
            if command == _PREPARE and self.waiting:
                self._statements[_LAST_STATEMENT] = self.waiting[-1].method
        elif command in (_EXECUTE, _BULK_EXECUTE):
            self.ask(self._statements.get(statement), piece)
        elif command == _FETCH:
            self.ask("FETCH", piece)
            self._expect(_Part.ROWS)
        elif command in _ANSWERED_BY_ONE_PACKET:
            self.ask(None, piece, is_reported=False)
        elif command == _CLOSE:
            self._statements.pop(statement, None)
        elif command in _BINLOG_DUMPS:
            self.hand_over()

    def _on_reply(self, packet: bytes, piece: Piece) -> None:
        if len(packet) <= _CONTENT or self._replies.previous_size == _FULL:
            return
        kind, is_eof = packet[_CONTENT], self._replies.size == _EOF_BYTES
        if kind == _EOF and self._replies.size == _FULL:
            return
        # Its parameters and columns follow a prepared statement's OK packet.
        if self._is_describing and (packet.startswith(b"\3def", _CONTENT) or kind == _EOF):
            self._replies.start = None
            return
        # The server's call for a file is no reply yet.
        self._is_describing, self._is_uploading = False, kind == _UPLOAD and bool(self.waiting)
        request = None if self._is_uploading else self.answered(piece)
        if not request:
            self._replies.start = None
        elif kind == _ERROR:
            self._on_error(request, int.from_bytes(packet[_CONTENT + 1 :][:2], "little"), piece)
        elif not request.name:
            if request.method:
                remember(self._statements, packet[_CONTENT + 1 : _CONTENT + 5], request.method)
            self._is_describing = True
            self.finish(piece)
        elif kind in (_EOF, _OK):
            self._on_status(_status(packet, kind == _EOF and is_eof), is_eof, piece)
        else:
            self._expect(_Part.COLUMNS)

    def _on_error(self, request: Request, number: int, piece: Piece) -> None:
        if number != _PROGRESS:
            request.error, request.status = True, str(number) if number else None
            # A statement that cannot be prepared fails its caller as an execution would.
            request.name = request.name or request.method or ""
            self._expect(_Part.RESULT)
            self.finish(piece)

    def _on_status(self, status: int, is_eof: bool, piece: Piece) -> None:
        """An old EOF packet also comes between the columns and the rows."""
        if is_eof and self._part is _Part.COLUMNS and not status & _HAS_CURSOR:
            self._expect(_Part.ROWS)
            return
        self._expect(_Part.RESULT)
        if not status & _MORE_RESULTS:
            self.finish(piece)


def _integer(packet: bytes, at: int) -> tuple[int, int]:
    """Return a length-encoded integer and its end. Past the packet's end it is 0."""
    first = packet[at] if at < len(packet) else 0
    size = _LONG_INTEGERS.get(first, 0)
    return int.from_bytes(
        packet[at + 1 : at + 1 + size], "little"
    ) if size else first, at + 1 + size


def _status(packet: bytes, is_eof: bool) -> int:
    """Return the low byte of the status, which follows two counts or the warnings."""
    at = _CONTENT + 3 if is_eof else _integer(packet, _integer(packet, _CONTENT + 1)[1])[1]
    return packet[at] if at < len(packet) else 0


def _sql_start(packet: bytes) -> int:
    """Step over MySQL 8's query attributes: their count, then 1, which no SQL has second."""
    at = _CONTENT + 1
    if packet[at + 1 : at + 2] != b"\1":
        return at
    count, nulls = packet[at], int.from_bytes(packet[at + 2 :][: -(-packet[at] // 8)], "little")
    at += 2 + (count and -(-count // 8) + 1)
    kinds = []
    for _ in range(count):
        kinds.append(_integer(packet, at)[0])
        at = min(sum(_integer(packet, at + 2)), len(packet))
    for number, kind in enumerate(kinds):
        if not nulls >> number & 1:
            at = at + _VALUE_BYTES[kind] if kind in _VALUE_BYTES else sum(_integer(packet, at))
    return min(at, len(packet))


def _is_command(piece: Piece) -> bool:
    """Tell whether a segment starts with SQL or an execution, after any statement is closed."""
    for at, size, kind in _REQUESTS.headers(piece.data):
        packet = piece.data[at : at + size]
        if packet[_NUMBER] or kind != _CLOSE:
            is_text = kind in (_QUERY, _PREPARE) and is_sql(packet + b"\0", _sql_start(packet))
            return not packet[_NUMBER] and bool(is_text or _EXECUTION.match(packet, _CONTENT))
    return False


def _resumes(piece: Piece) -> bool:
    return _is_command(piece) or fills(piece, _REQUESTS)


def _may_open(starts: Starts) -> Mask:
    is_first = starts.byte_in(_CONTENT, (_QUERY, _PREPARE, _EXECUTE, _CLOSE, 0x0A))
    found: Mask = is_first & (starts.bytes[_NUMBER] == 0)
    return found


def _sender(opening: Opening) -> int | None:
    if _GREETING.match(opening.piece.data):
        return SERVER
    return CLIENT if _is_command(opening.piece) else None


PROTOCOL: Protocol = Protocol(_may_open, _sender, MySql)
