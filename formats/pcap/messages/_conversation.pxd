# The other kernels reach these fields and methods without Python. The stub describes them.

from libc.stdint cimport int64_t


cdef class Piece:
    cdef readonly int64_t seq, length, first_time, last_time, frame, last_frame, ack, opens
    cdef readonly bytes data

    cdef advance(self, int64_t count)


cdef class Request:
    cdef public object route, application, name, method, target, host, status, error
    cdef public object trace_id, span_id, parent_id
    cdef public int64_t identity, code
    cdef public bint multiplexed, expects_reply
    cdef readonly int64_t seq, ack, frame, raw_ts, raw_sent, reply_frame, end_frame, raw_end
    cdef int64_t sent_frame, raw_reply

    cpdef send(self, Piece piece)
    cpdef begin_reply(self, Piece piece)
    cpdef end(self, Piece piece)
    cpdef bint was_received_before(self, Piece piece) except -1


cdef class Conversation:
    cdef readonly tuple routes
    cdef readonly object rows, host
    cdef public object application, server_name, alpn, alpn_offered, tls_version
    cdef public object raw_hello, raw_secured, lost_frame
    cdef public bint is_recognised, is_handed_over, saw_start, missed_replies
    cdef public int64_t successor_at
    cdef int64_t raw_ts, frame
    cdef list finished

    cpdef recognise(self, application, Piece piece)
    cpdef hand_over(self)
    cpdef add(self, Request request)
    cpdef abandon(self, Request request)
    cdef close(self)


cdef class Parser:
    cdef readonly Conversation conversation

    cpdef int64_t unwanted(self, bint side) except -2
    cpdef take(self, bint side, Piece piece)
    cpdef int64_t close(self, bint ended) except -1
