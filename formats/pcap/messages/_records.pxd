from libc.stdint cimport int64_t, uint8_t

from tracekit.formats.pcap.messages._conversation cimport Piece

cdef enum:
    LONGEST_HEADER = 16


cdef class Framing:
    cdef readonly int header_size, length_at, length_size, kind_at, uncounted
    cdef readonly bint little_endian
    cdef int64_t largest
    cdef int64_t[256] wanted

    cdef int64_t size_in(self, const uint8_t *header) noexcept


cdef class Records:
    cdef public Framing framing
    cdef public Piece start
    cdef public bint is_lost
    cdef readonly int64_t start_at, size, previous_size
    cdef object on_record, on_lost, resumes
    # The current record: where it began, its header so far, and then what is kept of it.
    cdef Piece first
    cdef int64_t first_at, known, left, missing
    cdef uint8_t[LONGEST_HEADER] header
    cdef bytes kept

    cpdef skip(self, int64_t count)
    cpdef stop(self)
    cpdef take(self, Piece piece)
    cdef bint fill(self, int64_t size, bytes data, int64_t *at) noexcept
    cdef bint read_header(self, Piece piece, bytes data, int64_t *at) except -1
