"""Finding where the HTTP/1 messages of one direction begin and end, without reading bodies."""

import re
from collections.abc import Callable
from enum import IntEnum
from typing import Protocol

from tracekit.formats.pcap.requests.conversation import UNTIL_OPENING
from tracekit.formats.pcap.requests.openings import Opening
from tracekit.formats.pcap.requests.problems import MAX_HEAD_BYTES
from tracekit.formats.pcap.requests.streams import Piece

_END_OF_HEAD = re.compile(rb"\n\r?\n")
_END_OF_LINE = re.compile(rb"\n")
_LINE_BREAKS = re.compile(rb"[\r\n]*")
_MAY_BE_HEAD = re.compile(rb"[A-Z_-]{3,20}[ /]|[A-Z_-]{1,20}\Z")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*[;\r\n]")


class Body(IntEnum):
    """What follows a head, if it is not a stated number of bytes."""

    CHUNKED = -1
    # It runs until the next message begins, or the connection ends.
    UNKNOWN = -2
    UNTIL_CLOSE = 1 << 62


class Listener(Protocol):
    def on_head(self, side: int, head: bytes, is_whole: bool, start: Piece, at: int) -> int:
        """Take a head that began at byte `at` of `start`. Return its body's length or `Body`."""

    def on_end(self, side: int, time: int) -> None:
        """Take the time of the last byte of that message, or of the last that was seen."""


class Framer:
    """Where bytes that it needs are missing, it waits for a segment that begins a message."""

    def __init__(self, side: int, listener: Listener) -> None:
        self._side = side
        self._listener = listener
        self.unwanted = 0
        # Set when bytes were passed over in which whole messages may have been.
        self.skipped_blindly = False
        self._in_message = False
        # What reads on after the unwanted bytes. None if they end the message.
        self._step: Callable[[Framer, Piece, int], int] | None = Framer._head
        self._partial = bytearray()
        self._start: tuple[Piece, int] | None = None
        self._time = 0

    def take(self, piece: Piece) -> None:
        if self.unwanted == UNTIL_OPENING and piece.opens == Opening.HTTP:
            self.end_message()
        self._time = piece.last_time
        at = 0
        while at < piece.length and self.unwanted != UNTIL_OPENING:
            if self.unwanted:
                passed = min(self.unwanted, piece.length - at)
                self.unwanted -= passed
                at += passed
            elif self._step and at < len(piece.data) and len(self._partial) < MAX_HEAD_BYTES:
                at = self._step(self, piece, at)
            else:
                self.give_up()
            if not (self.unwanted or self._step):
                self.end_message()

    def end_message(self) -> None:
        """Take what has been seen of a message for all of it, and expect the next."""
        self.unwanted, self._step = 0, Framer._head
        if self._in_message:
            self._in_message = False
            self._listener.on_end(self._side, self._time)

    def expect_bare_body(self) -> None:
        """A reply of HTTP/0.9 has no head."""
        self.unwanted, self._step, self._in_message = Body.UNTIL_CLOSE, None, True

    def give_up(self) -> None:
        """Hand over any unfinished head, and wait for the next message."""
        if self._start and self._partial:
            self._in_message = True
            self._listener.on_head(self._side, bytes(self._partial), False, *self._start)
        self._partial.clear()
        self._start = None
        self.unwanted, self.skipped_blindly = UNTIL_OPENING, True

    def _head(self, piece: Piece, at: int) -> int:
        if self._start is None:
            if piece.data[at] in b"\r\n" and (breaks := _LINE_BREAKS.match(piece.data, at)):
                return breaks.end()
            self._start = piece, at
        head, at = self._read_until(_END_OF_HEAD, piece.data, at)
        if head is None:
            if not _MAY_BE_HEAD.match(self._partial):
                self.give_up()
            return at
        start, self._start, self._in_message = self._start, None, True
        body = self._listener.on_head(self._side, head, True, *start)
        if body >= 0:
            self.unwanted, self._step = body, None
        elif body == Body.CHUNKED:
            self._step = Framer._chunk_size
        else:
            self.give_up()
        return at

    def _chunk_size(self, piece: Piece, at: int) -> int:
        """The line break that ends the chunk before reads as an empty line."""
        line, at = self._read_until(_END_OF_LINE, piece.data, at)
        if line is None or line.isspace():
            return at
        if size := _CHUNK_SIZE.match(line):
            self.unwanted = int(size[1], 16)
            self._step = Framer._chunk_size if self.unwanted else Framer._trailer
        else:
            self.give_up()
        return at

    def _trailer(self, piece: Piece, at: int) -> int:
        line, at = self._read_until(_END_OF_LINE, piece.data, at)
        if line is not None and line.isspace():
            self._step = None
        return at

    def _read_until(self, end: re.Pattern[bytes], data: bytes, at: int) -> tuple[bytes | None, int]:
        """Return the bytes up to and with `end`, or None until it has come; and where to go on."""
        if not self._partial and (found := end.search(data, at)):
            return data[at : found.end()], found.end()
        before = len(self._partial)
        self._partial += data[at:]
        if not (found := end.search(self._partial, max(before - len(b"\n\r"), 0))):
            return None, len(data)
        whole = bytes(self._partial[: found.end()])
        self._partial.clear()
        return whole, at + len(whole) - before
