# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, nonecheck=True
"""HTTP/1: where each message begins and ends, and which reply answers which request."""

import re

cimport cython
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memchr

from tracekit.formats.pcap.messages._conversation cimport Conversation, Parser, Piece, Request

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import _tcp, http1, problems
from tracekit.formats.pcap.messages._heads import CHUNKED, UNKNOWN_LENGTH, UNSTATED
from tracekit.formats.pcap.messages._heads import read_reply, read_request

cdef enum Part:
    # What comes after the unwanted bytes.
    HEAD, CHUNK_SIZE, TRAILER, END

cdef enum:
    NO_CODE = -1
    SWITCHING_PROTOCOLS = 101, OK = 200, NO_CONTENT = 204, REDIRECTION = 300, NOT_MODIFIED = 304

cdef int64_t UNTIL_OPENING = _tcp.UNTIL_OPENING, UNTIL_CLOSE = 1LL << 62
cdef int FIRST_SERVER_ERROR = http1.FIRST_SERVER_ERROR
cdef object MAY_BE_HEAD = re.compile(rb"[A-Z_-]{3,20}[ /]|[A-Z_-]{1,20}\Z")
# A snap length of 96 leaves this much of a reply over IPv6. After a 1, the real reply is to come.
cdef object CUT_STATUS = re.compile(rb"HTTP/1\.[01](?: (?:[2-5]\d?)?)?\Z")
cdef object SIZE_LINE = re.compile(rb"([0-9A-Fa-f]{1,15})[ \t]*[;\r\n]")


@cython.final
@cython.no_gc
cdef class Framer:
    """One direction. Where bytes that it needs are missing, it waits for an opening."""

    cdef int64_t unwanted, start_at
    cdef Part part
    # Set when bytes were passed over in which whole messages may have been.
    cdef bint skipped_blindly
    # The piece in which the current head began, and the unfinished head or line.
    cdef Piece start
    cdef bytearray partial
    # The latest piece, and the request that is being sent.
    cdef Piece last
    cdef Request request

    def __cinit__(self):
        self.partial = bytearray()

    cdef bytes read_lines(self, bytes data, int64_t *at, bint until_empty):
        """Return one line, or all up to an empty one; or None until they have come."""
        cdef int64_t before = len(self.partial), end
        cdef const char *text = data
        if not before and (end := find_end(text + at[0], len(data) - at[0], 0, until_empty)):
            at[0] += end
            return data[at[0] - end : at[0]]
        self.partial += data[at[0] :]
        if not (end := find_end(self.partial, len(self.partial), before, until_empty)):
            at[0] = len(data)
            return None
        whole = bytes(self.partial[:end])
        self.partial.clear()
        at[0] += end - before
        return whole


cdef int64_t find_end(const char *text, int64_t size, int64_t at, bint until_empty) noexcept:
    cdef const char *found
    cdef int64_t line_end
    while found := <const char *>memchr(text + at, b"\n", size - at):
        at = found - text + 1
        line_end = at - 1 - (at > 1 and text[at - 2] == b"\r")
        if not until_empty or (line_end and text[line_end - 1] == b"\n"):
            return at
    return 0


@cython.final
cdef class Http1(Parser):
    cdef object problems
    cdef Request answered
    cdef tuple framers
    cdef list waiting
    cdef int server
    cdef bint has_request

    def __init__(self, Conversation conversation):
        self.conversation, self.problems = conversation, conversation.rows.problems
        self.framers, self.waiting = (Framer(), Framer()), []

    cpdef int64_t unwanted(self, bint side) except -2:
        return self.framer(side).unwanted

    cpdef take(self, bint side, Piece piece):
        cdef Framer framer = self.framer(side)
        cdef bytes data = piece.data
        cdef int64_t at = 0, length = piece.length, passed
        if framer.unwanted == UNTIL_OPENING and piece.opens and http1.begins_message(piece):
            self.end_message(side)
        framer.last = piece
        if framer.request is not None:
            framer.request.send(piece)
        elif framer.unwanted == UNTIL_CLOSE and self.answered is not None:
            self.answered.begin_reply(piece)
        while at < length and framer.unwanted != UNTIL_OPENING:
            if framer.unwanted:
                passed = min(framer.unwanted, length - at)
                framer.unwanted -= passed
                at += passed
            elif at >= len(data) or (
                framer.partial and len(framer.partial) >= limits.MAX_HEAD_BYTES
            ):
                self.give_up(side)
            elif framer.part == HEAD:
                self.read_head(side, piece, data, &at)
            else:
                self.read_between_chunks(side, data, &at)
            if framer.part == END and not framer.unwanted:
                self.end_message(side)
        # These bytes could not be read, and may have been the reply.
        if framer.unwanted == UNTIL_OPENING and self.waiting and self.answered is None:
            for request in self.waiting[0], self.waiting[len(self.waiting) - 1]:
                request.expects_reply &= request.route is self.conversation.routes[side]

    cpdef int64_t close(self, bint ended) except -1:
        cdef int side
        for side in range(2):
            # Nothing says that a reply of unknown length had more to come.
            unwanted = self.framer(side).unwanted
            is_over = not 0 <= unwanted < UNTIL_CLOSE // 2
            # One that ends short of its stated length broke off, unless the capture missed the rest.
            is_over |= ended and (not unwanted or self.conversation.missed_replies)
            self.give_up(side)
            if is_over:
                self.end_message(side)
        if self.conversation.is_recognised and not self.has_request:
            # Only the replies look like HTTP, so turns must tell the requests.
            self.conversation.lost_frame = 0
        unfinished = self.waiting if self.answered is None else [self.answered, *self.waiting]
        for request in unfinished:
            self.conversation.abandon(request)
        return len(unfinished)

    cdef inline Framer framer(self, int side):
        return <Framer>self.framers[side]

    cdef read_head(self, int side, Piece piece, bytes data, int64_t *at):
        cdef Framer framer = self.framer(side)
        if framer.start is None:
            if (<const char *>data)[at[0]] in b"\r\n":
                at[0] += 1
                return
            framer.start, framer.start_at = piece, at[0]
        if (head := framer.read_lines(data, at, True)) is None:
            if not MAY_BE_HEAD.match(framer.partial):
                self.give_up(side)
            return
        body = self.on_head(side, head, True)
        if body >= 0:
            framer.unwanted, framer.part = body, END
        elif body == CHUNKED:
            framer.part = CHUNK_SIZE
        else:
            self.give_up(side)

    cdef read_between_chunks(self, int side, bytes data, int64_t *at):
        """The line break that ends a chunk reads as an empty line before the next one's size."""
        cdef Framer framer = self.framer(side)
        if (line := framer.read_lines(data, at, False)) is None:
            return
        if framer.part == TRAILER:
            framer.part = END if line.isspace() else TRAILER
        elif size := SIZE_LINE.match(line):
            framer.unwanted = int(size[1], 16)
            framer.part = CHUNK_SIZE if framer.unwanted else TRAILER
        elif not line.isspace():
            self.give_up(side)

    cdef give_up(self, int side):
        """Read what there is of an unfinished head, and wait for the next message."""
        cdef Framer framer = self.framer(side)
        if framer.start is not None and framer.partial:
            self.on_head(side, bytes(framer.partial), False)
        framer.partial.clear()
        framer.start, framer.unwanted, framer.skipped_blindly = None, UNTIL_OPENING, True

    cdef end_message(self, int side):
        """Take what has been seen of a message for all of it, and expect the next."""
        cdef Framer framer = self.framer(side)
        if self.answered is not None and side == self.server:
            if framer.last is not None:
                self.answered.end(framer.last)
            self.conversation.add(self.answered)
            self.answered = None
        framer.unwanted, framer.part, framer.request = 0, HEAD, None

    cdef on_head(self, int side, bytes head, bint is_whole):
        """Return the length of the body, `CHUNKED` or `UNKNOWN_LENGTH`."""
        cdef Framer framer = self.framer(side)
        cdef Piece start = framer.start
        cdef Request request
        framer.start = None
        if (reply := read_reply(head)) is not None:
            return self.on_reply(side, reply[0], reply[1], start, framer.start_at)
        if not is_whole and CUT_STATUS.match(head):
            return self.on_reply(side, NO_CODE, UNKNOWN_LENGTH, start, framer.start_at)
        if (read := read_request(head)) is None:
            return UNKNOWN_LENGTH
        (method, target, host, trace_id, span_id, parent_id), body, is_simple = read
        if not (is_whole or is_simple):
            self.problems[problems.CUT_HEADS] += 1
        if not self.conversation.is_recognised:
            self.conversation.recognise("HTTP/1", start)
        name = f"{method} {target}" if target else method
        request = Request(self.conversation.routes[side], "HTTP/1", name, start, framer.start_at)
        request.method, request.target, request.host = method, target, host
        if trace_id is not None:
            request.trace_id, request.span_id, request.parent_id = trace_id, span_id, parent_id
        request.send(framer.last)
        framer.request, self.has_request = request, True
        self.on_request(side, request, is_simple)
        return 0 if body == UNSTATED else body

    cdef on_request(self, int side, Request request, bint is_simple):
        cdef Framer replies = self.framer(1 - side)
        if replies.unwanted == UNTIL_OPENING:
            # Once the client asks again, later bytes cannot be counted to the last reply.
            self.end_message(1 - side)
            self.give_up(1 - side)
        if is_simple and self.answered is None:
            # A reply of HTTP/0.9 has no head.
            self.answered, self.server = request, 1 - side
            replies.unwanted, replies.part = UNTIL_CLOSE, END
            return
        self.waiting.append(request)
        if len(self.waiting) > 1 and len(self.waiting) > limits.MAX_PIPELINED:
            self.write_off()
            self.problems[problems.FORGOTTEN] += 1

    cdef on_reply(self, int side, int code, body, Piece start, int64_t at):
        cdef Request request
        if NO_CODE < code < OK and code != SWITCHING_PROTOCOLS:
            return 0
        if not self.conversation.is_recognised:
            self.conversation.recognise("HTTP/1", start)
        request = self.request_for(side, start, at)
        self.answered, self.server = request, side
        if request is None:
            self.problems[problems.STRAY_REPLIES] += 1
            self.framer(side).skipped_blindly = True
        else:
            if code != NO_CODE:
                request.code, request.error = code, code >= FIRST_SERVER_ERROR
            request.expects_reply = True
            request.begin_reply(start)
            if self.framer(1 - side).request is request:
                self.framer(1 - side).request = None
        method = None if request is None else request.method
        if code == SWITCHING_PROTOCOLS or (code < REDIRECTION and method == "CONNECT"):
            self.end_message(side)
            self.conversation.hand_over()
            return UNKNOWN_LENGTH
        if code in (NO_CONTENT, NOT_MODIFIED) or method == "HEAD":
            return 0
        return UNTIL_CLOSE if body == UNSTATED and request is not None else body

    cdef Request request_for(self, int side, Piece start, int64_t at):
        """Where messages may have been missed, order alone would pair all later ones wrongly."""
        cdef int64_t first_ack, second_ack
        while self.framer(side).skipped_blindly and len(self.waiting) > 1:
            first_ack, second_ack = self.waiting[0].ack, self.waiting[1].ack
            # A client that asked again after receiving more had been given its answer.
            if <int32_t>(second_ack - first_ack) <= 0:
                break
            if <int32_t>(start.seq + at - second_ack) < 0:
                break
            self.write_off()
        self.framer(side).skipped_blindly = False
        if not self.waiting:
            return None
        if self.framer(1 - side).skipped_blindly and not self.waiting[0].was_received_before(start):
            return None
        return self.waiting.pop(0)

    cdef write_off(self):
        """Give up the oldest request, whose reply we cannot expect to see."""
        request = self.waiting.pop(0)
        request.expects_reply = False
        self.conversation.add(request)
