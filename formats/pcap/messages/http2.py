"""HTTP/2 and gRPC in clear text: a request for each stream that the client opens."""

import re
from functools import lru_cache, partial
from itertools import takewhile
from typing import TYPE_CHECKING

from tracekit.columns.arrow import Mask
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import http1, layouts, problems
from tracekit.formats.pcap.messages._conversation import Conversation, Parser, Piece, Request
from tracekit.formats.pcap.messages._heads import read_ids
from tracekit.formats.pcap.messages._records import IGNORE, Framing, Records
from tracekit.formats.pcap.messages.conversation import CLIENT, SERVER, Opening, Protocol
from tracekit.formats.pcap.messages.segments import Starts

if TYPE_CHECKING:
    from tracekit.formats.pcap.messages._hpack import HeaderBlocks

Fields = dict[bytes, bytes]

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = layouts.unpacker(layouts.HTTP2_FRAME_FIELDS)
_MESSAGE = layouts.unpacker(layouts.GRPC_MESSAGE)
_DATA, _HEADERS, _PRIORITY, _RESET, _SETTINGS, _PROMISE, _PING, _GOAWAY, _WINDOW, _MORE = range(10)
_END_STREAM, _END_HEADERS, _PADDED, _HAS_PRIORITY = 0x01, 0x04, 0x08, 0x20
_STREAM_BITS, _PRIORITY_BYTES, _ID_BYTES = (1 << 31) - 1, 5, 4
_FRAMING = Framing(
    layouts.HTTP2_FRAME,
    {
        **dict.fromkeys((_HEADERS, _PROMISE, _MORE), limits.MAX_HEAD_BYTES),
        **dict.fromkeys((_DATA, _RESET, _GOAWAY), _FRAME.size + 2 * _ID_BYTES),
    },
    IGNORE,
    largest=_FRAME.size + (1 << 24),
)
# To find frames in mid-stream. For each kind: its possible flags, whether it is on a stream, and
# its sizes. Frames above the default 16 KiB are legal, but too easily imitated by other bytes.
_ANY_SIZE = range((1 << 14) + 1)
_FORMS = {
    _DATA: (0x09, (True,), _ANY_SIZE),
    _HEADERS: (0x2D, (True,), _ANY_SIZE[1:]),
    _PRIORITY: (0, (True,), (_PRIORITY_BYTES,)),
    _RESET: (0, (True,), (4,)),
    _SETTINGS: (0x01, (False,), range(0, 97, 6)),
    _PROMISE: (0x0C, (True,), _ANY_SIZE[4:]),
    _PING: (0x01, (False,), (8,)),
    _GOAWAY: (0, (False,), _ANY_SIZE[8:]),
    _WINDOW: (0, (False, True), (4,)),
}
# Clients number their streams in steps of two, so a far larger number is no frame's.
_LARGEST_STEP = 1 << 16
_METHOD = re.compile(rb"[A-Z_-]{3,20}")
_PATH = re.compile(rb"/[^?#;]*|\*\Z")
_NUMBER = re.compile(rb"\d{1,3}")
_FIRST_FINAL, _FIRST_REDIRECTION = 200, 300


class Http2(Parser):
    """A stream fails with a 5xx status, a reset, or a `grpc-status` other than 0."""

    def __init__(self, conversation: Conversation) -> None:
        super().__init__(conversation)
        self._sides = [
            Records(_FRAMING, partial(self._on_frame, s), partial(self._on_lost, s), self._resumes)
            for s in (CLIENT, SERVER)
        ]
        for records in self._sides:
            records.is_lost = True
        self._decoders = _decoder(), _decoder()
        # Each side's header block that awaits a CONTINUATION: its first frame, and its bytes.
        self._blocks: dict[int, tuple[bytes, bytes]] = {}
        self._open: dict[int, Request] = {}
        self._last_stream = 0
        # The latest request's content type is not known.
        self._lacks_type = False
        # The stream of the server's latest frame, and the last packet that could not be read.
        self._replying = self._unread_frame = 0
        # The last unreadable piece after a stream's latest frame, where it probably ended.
        self._probable_ends: dict[int, Piece] = {}

    def unwanted(self, side: int) -> int:
        return self._sides[side].unwanted

    def take(self, side: int, piece: Piece) -> None:
        if not self.conversation.is_recognised:
            if piece.data.startswith(_PREFACE[:4]):
                self._sides[CLIENT].skip(len(_PREFACE))
                # After an upgrade, the server may be in the middle of a frame already.
                self._sides[SERVER].is_lost = self.conversation.application is not None
            self.conversation.recognise("HTTP/2", piece)
        self._sides[side].take(piece)

    def close(self, ended: bool) -> int:
        for records in self._sides:
            records.stop()
        return sum(map(self._abandon, list(self._open)))

    def _resumes(self, piece: Piece) -> bool:
        return _starts_with_frames(piece, self._last_stream)

    def _on_lost(self, side: int, piece: Piece) -> None:
        self._decoders[side].forget()
        self._blocks.pop(side, None)
        if side == SERVER:
            self._unread_frame = piece.last_frame + (not piece.frame)
            if self._replying in self._open and piece.frame:
                self._probable_ends[self._replying] = piece

    def _on_frame(self, side: int, frame: bytes, piece: Piece) -> None:
        kind, flags, stream = _FRAME.unpack_from(frame)
        stream &= _STREAM_BITS
        if kind == _DATA:
            if request := self._open.get(stream):
                self._on_data(side, request, frame, flags)
                self._on_part(side, stream, flags, piece)
        elif kind in (_RESET, _GOAWAY):
            self._on_failure(side, kind, stream, frame[_FRAME.size :], piece)
        elif not self._on_fragment(side, kind, flags, frame, piece):
            return
        self._sides[side].start = None

    def _on_data(self, side: int, request: Request, frame: bytes, flags: int) -> None:
        """If the content type was not seen, a message that fills its frame shows gRPC."""
        is_possible = self._lacks_type and request.application != "gRPC"
        if is_possible and len(frame) >= _FRAME.size + _MESSAGE.size:
            compressed, length = _MESSAGE.unpack_from(frame, _FRAME.size)
            if compressed <= 1 and length == self._sides[side].size - _FRAME.size - _MESSAGE.size:
                self._make_grpc(request)

    def _on_fragment(self, side: int, kind: int, flags: int, frame: bytes, piece: Piece) -> bool:
        """Take a part of a header block. Return whether the block has ended."""
        is_cut = len(frame) < self._sides[side].size
        earlier = self._blocks.pop(side, None)
        if kind != _MORE:
            head, block = frame, _fragment(kind, flags, frame, self._sides[side].size)
        elif earlier:
            head, block = earlier[0], earlier[1] + frame[_FRAME.size :]
        else:
            self._decoders[side].forget()
            return True
        is_cut |= len(block) > limits.MAX_HEAD_BYTES
        if not (flags & _END_HEADERS or is_cut):
            self._blocks[side] = head[: _FRAME.size], block
            return False
        fields = self._decoders[side].decode(block)
        if is_cut:
            self._decoders[side].forget()
        kind, flags, stream = _FRAME.unpack_from(head)
        if kind == _HEADERS:
            stream &= _STREAM_BITS
            if side == CLIENT and stream > self._last_stream and stream % 2:
                self._begin(stream, fields, piece)
                self.conversation.rows.problems[problems.CUT_HEADS] += is_cut
            if stream in self._open:
                self._on_headers(side, stream, flags, fields, piece)
        return True

    def _begin(self, stream: int, fields: Fields, piece: Piece) -> None:
        conversation, records = self.conversation, self._sides[CLIENT]
        method, path, name = _names(fields.get(b":method", b""), fields.get(b":path", b""))
        route, first = conversation.routes[CLIENT], records.start or piece
        request = Request(route, "HTTP/2", name, first, records.start_at)
        request.method, request.target, request.multiplexed = method, path, True
        authority = fields.get(b":authority") or fields.get(b"host", b"")
        request.host = http1.host_name(authority) or conversation.host
        request.trace_id, request.span_id, request.parent_id = read_ids(fields)
        content = fields.get(b"content-type")
        self._lacks_type = not content
        if _is_grpc(content) if content else conversation.application == "gRPC" and method != "GET":
            self._make_grpc(request)
        if path is None:
            conversation.rows.problems[problems.TIMING_ONLY] += 1
        self._open[stream], self._last_stream = request, stream
        if len(self._open) > limits.MAX_PIPELINED:
            # Streams are opened in order, and finding a dict's first key can take long.
            for oldest in list(self._open)[: len(self._open) // 2]:
                self._open[oldest].expects_reply = False
                conversation.rows.problems[problems.FORGOTTEN] += self._abandon(oldest)

    def _make_grpc(self, request: Request) -> None:
        request.application = self.conversation.application = "gRPC"
        request.name = (request.target or "").removeprefix("/") or "gRPC"

    def _on_headers(self, side: int, stream: int, flags: int, fields: Fields, piece: Piece) -> None:
        request = self._open[stream]
        if side == SERVER:
            if _NUMBER.fullmatch(code := fields.get(b":status", b"")):
                if int(code) < _FIRST_FINAL:
                    return
                request.code = int(code)
                if request.application != "gRPC":
                    request.error = http1.is_error(request.code)
                elif request.code != _FIRST_FINAL:
                    request.error = True
                if request.method == "CONNECT" and request.code < _FIRST_REDIRECTION:
                    flags |= _END_STREAM
            if _NUMBER.fullmatch(status := fields.get(b"grpc-status", b"")):
                request.status, request.error = status.decode(), int(status) != 0
                if request.application != "gRPC":
                    self._make_grpc(request)
        self._on_part(side, stream, flags, piece)

    def _on_part(self, side: int, stream: int, flags: int, piece: Piece) -> None:
        request = self._open[stream]
        if side == CLIENT:
            request.send(piece)
            return
        request.begin_reply(self._sides[SERVER].start or piece)
        self._replying = stream
        if self._probable_ends:
            self._probable_ends.pop(stream, None)
        if flags & _END_STREAM:
            request.end(piece)
            self.conversation.add(self._open.pop(stream))

    def _on_failure(self, side: int, kind: int, stream: int, body: bytes, piece: Piece) -> None:
        """A reset ends its stream. A server's GOAWAY refuses all after the one that it names."""
        from dpkt.http2 import error_code_str

        number, is_whole = int.from_bytes(body[:_ID_BYTES]), len(body) >= _ID_BYTES
        failed = [stream] if kind == _RESET and stream in self._open else []
        status = error_code_str.get(number) if is_whole else None
        if kind == _GOAWAY and side == SERVER and is_whole:
            failed = list(takewhile((number & _STREAM_BITS).__lt__, reversed(self._open)))
            status = "REFUSED_STREAM"
        for each in failed:
            self._probable_ends.pop(each, None)
            request = self._open.pop(each)
            request.error, request.status = True, status
            if side == SERVER:
                request.begin_reply(piece)
            request.end(piece)
            self.conversation.add(request)

    def _abandon(self, stream: int) -> bool:
        """Add a stream whose end was not seen. Return whether it has none."""
        request = self._open.pop(stream)
        if request.frame < self._unread_frame:
            request.expects_reply = False
            self.conversation.rows.problems[problems.CUT_REPLIES] += 1
        if last := self._probable_ends.pop(stream, None):
            request.expects_reply = True
            request.end(last)
        (self.conversation.add if last else self.conversation.abandon)(request)
        return not last


def _decoder() -> "HeaderBlocks":
    from tracekit.formats.pcap.messages._hpack import HeaderBlocks

    return HeaderBlocks()


def _fragment(kind: int, flags: int, frame: bytes, size: int) -> bytes:
    """Return what there is of the header block in a HEADERS or PUSH_PROMISE frame."""
    start = _FRAME.size
    if flags & _PADDED and len(frame) > start:
        start, size = start + 1, max(size - frame[start], 0)
    if kind == _PROMISE:
        start += _ID_BYTES
    elif flags & _HAS_PRIORITY:
        start += _PRIORITY_BYTES
    return frame[start:size]


@lru_cache(maxsize=1024)
def _names(method: bytes, path: bytes) -> tuple[str | None, str | None, str]:
    verb = method.decode() if _METHOD.fullmatch(method) else None
    target = decode_name(found[0]) if (found := _PATH.match(path)) else None
    is_named = verb and (target or verb == "CONNECT")
    return verb, target, http1.request_name(verb if verb and is_named else "HTTP/2", target)


def _is_grpc(content_type: bytes) -> bool:
    """gRPC-Web has its status in the body, so it counts as plain HTTP."""
    return content_type.startswith(b"application/grpc") and b"-web" not in content_type


def _starts_with_frames(piece: Piece, last_stream: int) -> bool:
    """Tell whether there is a frame header, and every one that was captured is well formed."""
    is_found = False
    for at, size, kind in _FRAMING.headers(piece.data):
        _, flags, stream = _FRAME.unpack_from(piece.data, at)
        allowed, on_stream, sizes = _FORMS.get(kind, (0, (), ()))
        newest = last_stream + _LARGEST_STEP if last_stream else _STREAM_BITS
        is_found = not flags & ~allowed and stream <= newest and (stream > 0) in on_stream
        # Zeros before a small number would pass for an empty DATA frame.
        if not (is_found and size - _FRAME.size in sizes and (size > _FRAME.size or kind or flags)):
            return False
    return is_found


def _may_open(starts: Starts) -> Mask:
    is_frame = (starts.bytes[0] == 0) & (starts.length > _FRAME.size)
    is_frame &= starts.byte_in(3, (_HEADERS, _RESET, _SETTINGS, _PING, _WINDOW))
    is_preface = (starts.bytes[0] == _PREFACE[0]) & (starts.bytes[4] == _PREFACE[4])
    found: Mask = is_frame & (starts.bytes[4] < 0x2E) | is_preface
    return found


def _sender(opening: Opening) -> int | None:
    """Without the preface, go by a header block with the scheme, which only a request has."""
    piece = opening.piece
    if len(piece.data) >= _FRAME.size and _PREFACE.startswith(piece.data[: len(_PREFACE)]):
        return CLIENT
    if not _starts_with_frames(piece, 0):
        return None
    for at, size, kind in _FRAMING.headers(piece.data):
        _, flags, stream = _FRAME.unpack_from(piece.data, at)
        if kind == _HEADERS and flags & _END_HEADERS and stream % 2:
            fields = _decoder().decode(_fragment(kind, flags, piece.data[at : at + size], size))
            if fields.get(b":scheme") in (b"http", b"https") and b":status" not in fields:
                return CLIENT
    return None


PROTOCOL: Protocol = Protocol(_may_open, _sender, Http2, can_follow=True)
