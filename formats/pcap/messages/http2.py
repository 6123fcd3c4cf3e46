"""Cleartext HTTP/2, timed by the headers of its frames. What the frames hold is never read."""

from functools import partial

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._tcp import Piece
from tracekit.formats.pcap.messages.conversation import Conversation, HeadedRecords, Opening
from tracekit.formats.pcap.messages.layouts import unpacker
from tracekit.formats.pcap.messages.rows import Request, RequestRows, Route
from tracekit.formats.pcap.messages.segments import Starts

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_FRAME = unpacker(layouts.HTTP2_FRAME)
_DATA, _HEADERS, _RESET, _LAST_TYPE = 0, 1, 3, 0x10
_END_STREAM = 0x01
# Clients number their streams in steps of two, so a far larger number is no frame's.
_LARGEST_STEP = 1 << 16


class Http2(Conversation):
    def __init__(self, routes: tuple[Route, Route], rows: RequestRows) -> None:
        super().__init__(routes, rows)
        self._frames = [
            HeadedRecords(_header_size, partial(self._on_frame, side), partial(self._on_end, side))
            for side in (0, 1)
        ]
        self._client: int | None = None
        self._open: dict[int, Request] = {}
        self._last_stream = 0
        # The request that each side's current frame ends.
        self._ending: dict[int, Request] = {}

    def unwanted(self, side: int) -> int:
        return self._frames[side].unwanted

    def take(self, side: int, piece: Piece) -> None:
        self._frames[side].take(piece)

    def close(self, ended: bool) -> int:
        unfinished = [*self._ending.values(), *self._open.values()]
        for request in unfinished:
            self.rows.add(request)
        return len(unfinished)

    def _on_frame(self, side: int, header: bytes, start: Piece, at: int) -> int:
        if len(header) < _FRAME.size:
            return 0
        if _PREFACE.startswith(header):
            self._client = side
            return len(_PREFACE)
        high, low, kind, flags, stream = _FRAME.unpack(header)
        if kind > _LAST_TYPE or stream > self._last_stream + _LARGEST_STEP:
            return 0
        if side == self._client and kind == _HEADERS and stream > self._last_stream:
            self._begin(stream, side, start, at)
        ends = side != self._client and kind in (_DATA, _HEADERS) and flags & _END_STREAM
        if (ends or kind == _RESET) and stream in self._open:
            self._ending[side] = self._open.pop(stream)
        return _FRAME.size + int(high << 16 | low)

    def _begin(self, stream: int, side: int, start: Piece, at: int) -> None:
        self._last_stream = stream
        route, identity = self.routes[side], start.identity(at)
        self._open[stream] = Request(route, "HTTP/2", start.first_time, start.frame, identity)
        self.rows.problems[problems.TIMING_ONLY] += 1
        if len(self._open) > limits.MAX_PIPELINED:
            self.rows.add(self._open.pop(next(iter(self._open))))
            self.rows.problems[problems.FORGOTTEN] += 1

    def _on_end(self, side: int, time: int) -> None:
        if request := self._ending.pop(side, None):
            request.end = max(time, request.raw_ts)
            self.rows.add(request)


def _header_size(known: bytes) -> int:
    return _FRAME.size


def detect(starts: Starts) -> Array:
    return np.where(starts.letters == int.from_bytes(_PREFACE[:4], "little"), Opening.HTTP2, 0)
