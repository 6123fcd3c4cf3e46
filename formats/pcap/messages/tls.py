"""TLS: its hellos, and turns of encrypted records in place of requests. Nothing is decrypted."""

import re
import struct
from functools import lru_cache, partial
from typing import Any

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._records import INVALID, Framing, Records
from tracekit.formats.pcap.messages._request import Request
from tracekit.formats.pcap.messages._tcp import UNTIL_OPENING, Piece
from tracekit.formats.pcap.messages.conversation import (
    CLIENT,
    SERVER,
    Conversation,
    Opening,
    Parser,
    Protocol,
)
from tracekit.formats.pcap.messages.segments import Starts
from tracekit.formats.pcap.protocols.transport import TLS_LENGTHS, TLS_TYPES

_CHANGE_CIPHER, _ALERT, _HANDSHAKE, _DATA = TLS_TYPES
_HEARTBEAT = 24
_CLIENT_HELLO, _SERVER_HELLO = b"\1", b"\2"
_SERVER_NAME, _ALPN, _SUPPORTED_VERSIONS = 0, 16, 43
_VERSIONS = {0x300: "SSL 3.0", 0x301: "1.0", 0x302: "1.1", 0x303: "1.2", 0x304: "1.3"}
_HEADER, _MESSAGE_HEADER, _BEFORE_SESSION = 5, 4, 34
_KINDS = dict.fromkeys((*TLS_TYPES, _HEARTBEAT), 0)
_RECORDS = Framing(layouts.TLS_RECORD, _KINDS, INVALID, _HEADER + TLS_LENGTHS[-1])
_HELLOS = Framing(
    layouts.TLS_RECORD, _KINDS | {_HANDSHAKE: 1 << 15}, INVALID, _HEADER + TLS_LENGTHS[-1]
)
_RECORD_START = re.compile(rb"[\x14-\x17]\x03[\x00-\x04][\x00-\x48]")
_HOST = re.compile(rb"[a-z0-9._-]{1,253}")
_PROTOCOL_ID = re.compile(rb"[!-+\--~]+")

# Sizes of records, without their header. TLS 1.3 calls them all data, and adds 17 bytes to each.
_DISGUISED_ALERT = 19
# With SHA-256 and a short tag, with SHA-256, and with SHA-384.
_FINISHED = (45, 53, 69)
# A client's Finished follows at most an EndOfEarlyData, a Certificate and its CertificateVerify.
_LONGEST_LAST_FLIGHT = 4
# From OpenSSL's tickets that only name a session, to those that hold a client's certificate.
_TICKETS = range(57, 2400)
# A record up to this size is shorter than any HTTP/1 request, and may be a farewell or a ping.
_SMALL = 56
# What encryption adds: TLS 1.2 with ChaCha20 or AES-GCM, and TLS 1.3.
_OVERHEADS = {"1.2": (16, 24), "1.3": (17,), None: (17, 24)}
# The sizes of HTTP/2's SETTINGS acknowledgement and WINDOW_UPDATE, alone and together. A server's
# PING and GOAWAY (17) count too, but a client's HEADERS can have that size.
_SETTINGS_ACK = 9
_CONTROL_FRAMES = {CLIENT: (_SETTINGS_ACK, 13, 22), SERVER: (_SETTINGS_ACK, 13, 17, 22, 30)}
_CONTROL_RECORDS = {
    version: [{a + b for a in added for b in _CONTROL_FRAMES[side]} for side in (CLIENT, SERVER)]
    for version, added in _OVERHEADS.items()
}
_HTTPS_PORT = 443


class Tls(Parser):
    """Hands each record to the handshake while that lasts, and then to the turns.

    Bytes whose record header was not captured count as a record of data, of size None.
    """

    def __init__(self, conversation: Conversation) -> None:
        super().__init__(conversation)
        self._sides = [
            Records(_HELLOS, partial(self._on_record, s), partial(self._on_lost, s), _starts_record)
            for s in (CLIENT, SERVER)
        ]
        self._handshake: _Handshake | None = None
        self._turns: _Turns | None = None

    def unwanted(self, side: int) -> int:
        records = self._sides[side]
        return UNTIL_OPENING if records.is_lost else records.unwanted

    def take(self, side: int, piece: Piece) -> None:
        if not self.conversation.is_recognised:
            self.conversation.recognise("TLS", piece)
            if _is_hello(piece):
                self._handshake = _Handshake(self.conversation, piece)
        self._sides[side].take(piece)

    def close(self, ended: bool) -> int:
        for records in self._sides:
            records.stop()
        if self._handshake:
            self._handshake.close()
        return self._turns.close() if self._turns else 0

    def _on_record(self, side: int, record: bytes, piece: Piece) -> None:
        records = self._sides[side]
        first, records.start = records.start or piece, None
        self._read(side, record, records.size - _HEADER, first, piece)

    def _on_lost(self, side: int, piece: Piece) -> None:
        if piece.frame:
            self._read(side, b"\x17", None, piece, piece)

    def _read(self, side: int, record: bytes, size: int | None, first: Piece, last: Piece) -> None:
        if (handshake := self._handshake) and handshake.take(side, record, size, first, last):
            return
        if record[0] == _DATA and size != _DISGUISED_ALERT:
            if self._turns is None:
                self._turns = _Turns(self.conversation, handshake is not None)
            self._turns.take(side, size, first, last)


class _Handshake:
    """The records from the ClientHello to the later Finished.

    That is the client's in TLS 1.3 and in a resumed session, and otherwise the server's. The span
    `TLS handshake` ends earlier, with the server's last part.
    """

    def __init__(self, conversation: Conversation, first: Piece) -> None:
        self._conversation = conversation
        conversation.raw_hello = first.first_time
        self._request = Request(conversation.routes[CLIENT], "TLS", "TLS handshake", first)
        self._request.method = "handshake"
        self._hello = b""
        self._has_hello = self._has_server_hello = False
        self._changed_cipher = self._is_full = False
        # The piece with the latest record of the later Finished's flight, and how many may follow.
        self._last: Piece | None = None
        self._records_left = _LONGEST_LAST_FLIGHT

    def take(self, side: int, record: bytes, size: int | None, first: Piece, last: Piece) -> bool:
        """Return whether the record is part of the handshake."""
        is_alert = record[0] == _ALERT or size == _DISGUISED_ALERT
        if self._last is None:
            if is_alert:
                # A warning is followed by the rest of the handshake, which clears this.
                self._request.error = True
            if side == SERVER:
                return self._from_server(record, first, last)
            return is_alert or self._from_client(record, size, last)
        # What is left of the last flight starts in the piece in which its latest record ended.
        if first is not self._last or not self._records_left:
            return False
        if self._is_full:
            self._last = last
            return size is None or record[0] != _DATA
        self._secure(last, size)
        return True

    def close(self) -> None:
        conversation, request = self._conversation, self._request
        self._read_hello()
        request.host = conversation.server_name or conversation.host
        conversation.abandon(request)
        conversation.rows.problems[problems.TIMING_ONLY] += 1

    def _from_client(self, record: bytes, size: int | None, piece: Piece) -> bool:
        kind = record[0]
        if not self._request.reply_frame:
            self._request.send(piece)
            if kind == _HANDSHAKE:
                self._add_to_hello(record, size)
        elif kind == _CHANGE_CIPHER:
            self._changed_cipher = True
        elif kind == _HANDSHAKE and _is_whole_hello(record, size):
            # The server asked for another key share, and will send its real hello next.
            self._has_server_hello = self._changed_cipher = False
        elif self._is_full:
            # With False Start, a request does not wait for the server's Finished.
            return size is None or kind != _DATA
        elif kind == _HANDSHAKE and not self._changed_cipher:
            self._is_full = True
        elif self._has_server_hello:
            self._secure(piece, size if kind == _DATA and size else _FINISHED[0])
        else:
            self._last, self._records_left = piece, 0
            return False
        return True

    def _from_server(self, record: bytes, first: Piece, last: Piece) -> bool:
        self._request.begin_reply(first)
        self._request.end(last)
        self._read_hello()
        if self._is_full and record[0] != _ALERT:
            self._secure(last, 0)
        elif not self._has_server_hello and record[0] == _HANDSHAKE:
            self._has_server_hello = True
            conversation = self._conversation
            if record[_HEADER : _HEADER + 1] == _SERVER_HELLO:
                conversation.tls_version, conversation.alpn = _chosen(_stable(record[_HEADER:]))
        return True

    def _secure(self, piece: Piece, size: int | None) -> None:
        self._last, self._request.error = piece, None
        self._conversation.raw_secured = max(piece.last_time, self._request.raw_ts)
        self._records_left = 0 if size in _FINISHED else self._records_left - 1

    def _add_to_hello(self, record: bytes, size: int | None) -> None:
        """A hello may span records. What follows a cut one would not be in its place."""
        if not self._has_hello:
            self._hello += record[_HEADER:]
            if len(record) - _HEADER != size or len(self._hello) >= limits.MAX_HEAD_BYTES:
                self._read_hello()

    def _read_hello(self) -> None:
        if not self._has_hello:
            offer = _offered(_stable(self._hello))
            self._conversation.server_name, self._conversation.alpn_offered = offer
            self._has_hello, self._hello = True, b""


class _Turns:
    """A turn is what the client sends, and what the server sends until the client sends again.

    Sizes tell the records that belong to neither: session tickets and HTTP/2's control frames.
    """

    def __init__(self, conversation: Conversation, saw_handshake: bool) -> None:
        self._conversation = conversation
        version, offered = conversation.tls_version, conversation.alpn_offered
        self._multiplexed = conversation.alpn == "h2" or (version == "1.3" and offered == "h2")
        if saw_handshake and version and version != "1.3":
            may_be_http2 = self._multiplexed
        elif offered:
            may_be_http2 = "h2" in offered.split(",")
        else:
            is_https = conversation.routes[CLIENT].dst_port == _HTTPS_PORT
            may_be_http2 = is_https and not conversation.server_name
        self._control = _CONTROL_RECORDS.get(version) if may_be_http2 else None
        self._turn: Request | None = None
        self._is_small = False
        # A TLS 1.3 server's first records may be tickets: usually two, of one size.
        self._tickets_left = 2 if saw_handshake and version in (None, "1.3") else 0
        self._ticket_size = 0
        # The first and last piece of a lone record that is a ticket only if a reply follows.
        self._doubtful: tuple[Piece, Piece] | None = None
        self._ticket_piece: Piece | None = None

    def take(self, side: int, size: int | None, first: Piece, last: Piece) -> None:
        if self._control and size in self._control[side]:
            self._multiplexed |= side == CLIENT and size == min(self._control[side])
        elif side == CLIENT:
            self._ask(size is not None and size <= _SMALL, first, last)
        elif not (self._tickets_left and self._is_ticket(size, first, last)):
            self._doubtful, turn = None, self._turn
            if turn and (turn.reply_frame or turn.was_received_before(first)):
                turn.begin_reply(first)
                turn.end(last)

    def close(self) -> int:
        """Add the current turn, unless it is small and unanswered: that need be no request."""
        turn, self._turn = self._turn, None
        if turn and self._doubtful:
            turn.begin_reply(self._doubtful[0])
            turn.end(self._doubtful[1])
        self._doubtful = None
        if not turn or (self._is_small and not turn.end_frame):
            return 0
        turn.multiplexed = self._multiplexed
        self._conversation.rows.problems[problems.TIMING_ONLY] += 1
        (self._conversation.add if turn.end_frame else self._conversation.abandon)(turn)
        return not turn.end_frame

    def _ask(self, is_small: bool, first: Piece, last: Piece) -> None:
        turn, conversation = self._turn, self._conversation
        # In HTTP/2, a small record that got no answer was no part of the next request.
        was_control = turn and self._control and self._is_small and first.frame != turn.frame
        if not turn or turn.end_frame or self._doubtful or was_control:
            self.close()
            turn = self._turn = Request(conversation.routes[CLIENT], "TLS", "TLS", first)
            turn.host, self._is_small = conversation.server_name or conversation.host, True
        self._is_small &= is_small
        turn.send(last)

    def _is_ticket(self, size: int | None, first: Piece, last: Piece) -> bool:
        if size is None and first is self._ticket_piece:
            # The snap length cut off the second record's header.
            size = first.length - self._ticket_size - 2 * _HEADER
        if size is None or size not in _TICKETS or self._ticket_size not in (0, size):
            self._tickets_left = 0
            return False
        self._tickets_left -= 1
        self._ticket_size, self._ticket_piece = size, last
        may_answer = self._turn and self._turn.was_received_before(first)
        self._doubtful = (first, last) if self._tickets_left and may_answer else None
        return True


def _starts_record(piece: Piece) -> bool:
    return bool(piece.opens and _RECORD_START.match(piece.data))


def _is_hello(piece: Piece) -> bool:
    return piece.data[:1] + piece.data[_HEADER : _HEADER + 1] == b"\x16" + _CLIENT_HELLO


def _is_whole_hello(record: bytes, size: int | None) -> bool:
    stated = int.from_bytes(record[_HEADER + 1 : _HEADER + _MESSAGE_HEADER])
    return record[_HEADER : _HEADER + 1] == _CLIENT_HELLO and stated + _MESSAGE_HEADER == size


def _stable(message: bytes) -> bytes:
    """Return a hello without its random bytes and session id, so that results can be cached.

    What was not captured becomes 0xFF, which reads as one last extension, and as no name.
    """
    length = min(int.from_bytes(message[1:_MESSAGE_HEADER]), limits.MAX_HEAD_BYTES)
    body = message[_MESSAGE_HEADER : _MESSAGE_HEADER + length].ljust(length, b"\xff")
    session = body[_BEFORE_SESSION] if length > _BEFORE_SESSION else 0
    return body[:2].ljust(_BEFORE_SESSION + 1, b"\0") + body[_BEFORE_SESSION + 1 + session :]


def _parse(name: str, body: bytes) -> tuple[Any, dict[int, bytes]]:
    import dpkt

    try:
        hello = getattr(dpkt.ssl, name)(body)
    except (dpkt.UnpackError, struct.error):
        return None, {}
    return hello, dict(getattr(hello, "extensions", ()))


@lru_cache(maxsize=256)
def _offered(body: bytes) -> tuple[str | None, str | None]:
    """Return the server's name and the protocols in a ClientHello."""
    _, extensions = _parse("TLSClientHello", body)
    # The name follows the list's length, its own type and its own length.
    name = extensions.get(_SERVER_NAME, b"")[5:].lower().rstrip(b".")
    return name.decode() if _HOST.fullmatch(name) else None, _protocols(extensions)


@lru_cache(maxsize=256)
def _chosen(body: bytes) -> tuple[str | None, str | None]:
    """Return the version and the protocol in a ServerHello."""
    hello, extensions = _parse("TLSServerHello", body)
    if hello is None:
        return None, None
    # TLS 1.3 claims to be 1.2 here. Only it has the cipher suites from 0x1301 on.
    is_newest = _SUPPORTED_VERSIONS in extensions or body[_BEFORE_SESSION + 1] == 0x13
    is_cut = body[_BEFORE_SESSION + 1 : _BEFORE_SESSION + 3] == b"\xff\xff"
    version = "1.3" if is_newest else None if is_cut else _VERSIONS.get(hello.version)
    return version, _protocols(extensions)


def _protocols(extensions: dict[int, bytes]) -> str | None:
    listed, at, names = extensions.get(_ALPN, b""), 2, []
    while at < len(listed):
        names.append(listed[at + 1 : at + 1 + listed[at]])
        at += 1 + listed[at]
    return b",".join(filter(_PROTOCOL_ID.fullmatch, names)).decode() or None


def _may_open(starts: Starts) -> Mask:
    found: Mask = starts.byte_in(0, TLS_TYPES) & (starts.bytes[1] == 3) & (starts.bytes[2] <= 4)
    return found


def _sender(opening: Opening) -> int | None:
    """Three bytes match by chance in any large download, so data must also fill its segment."""
    piece = opening.piece
    if not _RECORD_START.match(piece.data):
        return None
    if _is_hello(piece):
        return CLIENT
    for at, size, kind in _RECORDS.headers(piece.data):
        if kind != _DATA:
            break
        if at + size == piece.length:
            return CLIENT if opening.is_client else SERVER
    return None


PROTOCOL: Protocol = Protocol(_may_open, _sender, Tls, can_follow=True)
