# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, nonecheck=True
"""What the parsers of all protocols share: pieces of streams, requests and conversations."""

import numpy as np

cimport cython
from cpython.list cimport PyList_GET_ITEM
from cpython.tuple cimport PyTuple_GetItem
from libc.stdint cimport int32_t, int64_t, uint8_t

cdef extern from *:
    void __builtin_prefetch(const void *address) nogil

cdef enum:
    PREFETCH_ROWS = 8

TEXTS = (
    *("application", "name", "method", "target", "host", "status"),
    *("trace_id", "span_id", "parent_id"),
)
NUMBERS = (
    *("frame", "raw_ts", "sent_frame", "raw_sent", "reply_frame", "raw_reply", "end_frame"),
    *("_raw_end", "identity", "code", "error", "multiplexed", "expects_reply", "route"),
)
CONVERSATION_FIELDS = (
    *("raw_ts", "frame", "application", "server_name", "alpn", "alpn_offered", "tls_version"),
    *("raw_hello", "raw_secured", "lost_frame"),
)


@cython.freelist(16)
cdef class Piece:
    def __init__(self, bytes data, int64_t time, int64_t frame):
        self.data, self.length, self.ack = data, len(data), -1
        self.first_time = self.last_time = time
        self.frame = self.last_frame = frame

    cdef advance(self, int64_t count):
        self.seq += count
        self.length -= count
        self.data = self.data[count:]


@cython.no_gc
cdef class Request:
    def __cinit__(self, route, application, name, Piece first, int64_t at=0):
        self.route, self.application, self.name = route, application, name
        self.seq, self.ack = first.seq + at, first.ack
        self.identity = (self.seq & 0xFFFFFFFFLL) << 31 | self.ack & 0x7FFFFFFF
        self.sent_frame = self.frame = first.frame
        self.raw_sent = self.raw_ts = first.first_time
        self.code, self.expects_reply = -1, True

    cpdef send(self, Piece piece):
        cdef int64_t time = piece.last_time
        if piece.frame and time >= self.raw_sent and not (self.reply_frame or self.end_frame):
            self.sent_frame, self.raw_sent = piece.last_frame, time

    cpdef begin_reply(self, Piece piece):
        if not self.reply_frame:
            self.reply_frame = piece.frame
            self.raw_reply = max(piece.first_time, self.raw_ts)

    cpdef end(self, Piece piece):
        self.end_frame = piece.last_frame or self.sent_frame
        self.raw_end = max(piece.last_time, self.raw_ts, self.raw_reply)

    cpdef bint was_received_before(self, Piece piece) except -1:
        return piece.ack < 0 or 0 < (piece.ack - self.seq) & 0xFFFFFFFFLL < 1LL << 31


cdef class Conversation:
    def __cinit__(self, tuple routes, rows):
        self.routes, self.rows, self.finished = routes, rows, rows.requests

    cpdef recognise(self, application, Piece piece):
        if self.application is None:
            self.raw_ts, self.frame = piece.first_time, piece.frame
            self.host = name_of(self.rows.names, self.routes[0], self.raw_ts)
        if self.application in (None, "HTTP/1", "HTTP/2"):
            self.application = application
        self.is_recognised = True

    cpdef hand_over(self):
        self.is_recognised, self.is_handed_over = False, True

    cpdef add(self, Request request):
        self.finished.append(request)

    cpdef abandon(self, Request request):
        request.expects_reply &= not self.missed_replies
        self.add(request)

    cdef close(self):
        if self.application:
            self.rows.conversations.append(self.routes[0] + (
                self.raw_ts, self.frame, self.application, self.server_name, self.alpn,
                self.alpn_offered, self.tls_version, self.raw_hello, self.raw_secured,
                self.lost_frame,
            ))


cdef name_of(dict names, route, int64_t time):
    """Return the name for which the client had last been given the server's address."""
    src, dst, _, _, segment = route
    for since, name in reversed(<list>names.get((segment, src, dst)) or ()):
        if since <= time:
            return name
    return None


cdef class Parser:
    def __init__(self, Conversation conversation not None):
        self.conversation = conversation

    cpdef int64_t unwanted(self, bint side) except -2:
        raise NotImplementedError

    cpdef take(self, bint side, Piece piece):
        raise NotImplementedError

    cpdef int64_t close(self, bint ended) except -1:
        raise NotImplementedError


@cython.final
cdef class Coder:
    """Numbers distinct values from 0, and None as -1. Neighbours are often the same object."""

    cdef dict codes
    cdef object latest
    cdef int32_t latest_code

    def __cinit__(self):
        self.codes, self.latest_code = {}, -1

    cdef int32_t code(self, value) except -2:
        if value is None:
            return -1
        if value is not self.latest:
            self.latest, self.latest_code = value, self.codes.setdefault(value, len(self.codes))
        return self.latest_code


def tabulate(list requests not None):
    cdef Request each
    cdef Coder routes = Coder(), coder
    cdef Py_ssize_t row, column
    cdef int64_t[14] values
    cdef list coders = [Coder() for _ in TEXTS]
    all_numbers = np.empty((len(NUMBERS), len(requests)), np.int64)
    all_codes = np.empty((len(TEXTS), len(requests)), np.int32)
    cdef int64_t[:, ::1] numbers = all_numbers
    cdef int32_t[:, ::1] codes = all_codes
    for row, each in enumerate(requests):
        prefetch(requests, row)
        values = [
            each.frame, each.raw_ts, each.sent_frame, each.raw_sent, each.reply_frame,
            each.raw_reply, each.end_frame, each.raw_end, each.identity, each.code,
            -1 if each.error is None else each.error is True, each.multiplexed,
            each.expects_reply, routes.code(each.route),
        ]
        for column in range(numbers.shape[0]):
            numbers[column, row] = values[column]
        for column, text in enumerate((
            each.application, each.name, each.method, each.target, each.host, each.status,
            each.trace_id, each.span_id, each.parent_id,
        )):
            codes[column, row] = (<Coder>coders[column]).code(text)
    texts = zip(all_codes, [list(coder.codes) for coder in coders])
    return dict(zip(NUMBERS, all_numbers)), dict(zip(TEXTS, texts)), list(routes.codes)


def coded(list rows not None, Py_ssize_t place):
    cdef Coder coder = Coder()
    cdef Py_ssize_t row
    result = np.empty(len(rows), np.int32)
    cdef int32_t[::1] codes = result
    for row in range(codes.shape[0]):
        prefetch(rows, row)
        codes[row] = coder.code(item(rows[row], place))
    return result, list(coder.codes)


def integers(list rows not None, Py_ssize_t place):
    cdef Py_ssize_t row
    cdef int64_t[::1] values = np.empty(len(rows), np.int64)
    cdef uint8_t[::1] known = np.empty(len(rows), np.uint8)
    for row in range(values.shape[0]):
        prefetch(rows, row)
        value = item(rows[row], place)
        values[row], known[row] = 0 if value is None else value, value is not None
    return values.base, known.base.view(np.bool_)


cdef inline void prefetch(list objects, Py_ssize_t row) noexcept:
    """Ask memory for the object of a later row, since they lie scattered."""
    cdef int line
    if row + PREFETCH_ROWS < len(objects):
        for line in range(4):
            __builtin_prefetch(<char *>PyList_GET_ITEM(objects, row + PREFETCH_ROWS) + 64 * line)


cdef inline item(row, Py_ssize_t place):
    """Index a tuple, named or not, and check the bounds."""
    return <object>PyTuple_GetItem(row, place)
