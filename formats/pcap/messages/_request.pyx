# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""A request, which is a row of `_requests` in the making."""

import numpy as np

from libc.stdint cimport int64_t

TEXTS = (
    *("application", "name", "method", "target", "host", "status"),
    *("trace_id", "span_id", "parent_id"),
)
NUMBERS = (
    *("frame", "raw_ts", "sent_frame", "raw_sent", "reply_frame", "raw_reply", "end_frame"),
    *("_raw_end", "identity", "code", "error", "multiplexed", "expects_reply", "route"),
)


cdef class Request:
    cdef public object route, application, name, method, target, host, status, error
    cdef public object trace_id, span_id, parent_id
    cdef public int64_t identity, code
    cdef public bint multiplexed, expects_reply
    cdef readonly int64_t seq, ack, frame, raw_ts, raw_sent, reply_frame, end_frame, raw_end
    cdef int64_t sent_frame, raw_reply

    def __init__(self, route, application, name, first, int64_t at=0):
        self.route, self.application, self.name = route, application, name
        self.seq, self.ack = <int64_t>first.seq + at, first.ack
        self.identity = (self.seq & 0xFFFFFFFFLL) << 31 | self.ack & 0x7FFFFFFF
        self.sent_frame = self.frame = first.frame
        self.raw_sent = self.raw_ts = first.first_time
        self.code, self.expects_reply = -1, True

    def send(self, piece):
        cdef int64_t time = piece.last_time
        if piece.frame and time >= self.raw_sent and not (self.reply_frame or self.end_frame):
            self.sent_frame, self.raw_sent = piece.last_frame, time

    def begin_reply(self, piece):
        if not self.reply_frame:
            self.reply_frame = piece.frame
            self.raw_reply = max(<int64_t>piece.first_time, self.raw_ts)

    def end(self, piece):
        self.end_frame = piece.last_frame or self.sent_frame
        self.raw_end = max(<int64_t>piece.last_time, self.raw_ts, self.raw_reply)

    def was_received_before(self, piece):
        cdef int64_t ack = piece.ack
        return ack < 0 or 0 < (ack - self.seq) & 0xFFFFFFFFLL < 1LL << 31


def tabulate(list requests not None):
    cdef Request each
    cdef dict routes = {}
    cdef Py_ssize_t row, column
    cdef int64_t[14] values
    result = np.empty((len(NUMBERS), len(requests)), np.int64)
    cdef int64_t[:, ::1] numbers = result
    cdef list texts = [[] for _ in TEXTS]
    for row, each in enumerate(requests):
        values = [
            each.frame, each.raw_ts, each.sent_frame, each.raw_sent, each.reply_frame,
            each.raw_reply, each.end_frame, each.raw_end, each.identity, each.code,
            -1 if each.error is None else each.error is True, each.multiplexed,
            each.expects_reply, routes.setdefault(each.route, len(routes)),
        ]
        for column in range(numbers.shape[0]):
            numbers[column, row] = values[column]
        for column, text in enumerate((
            each.application, each.name, each.method, each.target, each.host, each.status,
            each.trace_id, each.span_id, each.parent_id,
        )):
            (<list>texts[column]).append(text)
    return dict(zip(NUMBERS, result)), dict(zip(TEXTS, texts)), list(routes)
