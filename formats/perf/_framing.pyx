# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Find where records start."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t
from libc.string cimport memcpy

cpdef enum Role:
    IMPOSSIBLE
    UNKNOWN
    ORDINARY
    HAS_PAYLOAD


@cython.final
cdef class Framer:
    cdef const uint8_t[::1] roles
    cdef int64_t header_size, type_at, size_at
    cdef bint swapped

    def __init__(self, roles, header_size, type_at, size_at, swapped):
        if not (0 <= type_at <= header_size - 4 and 0 <= size_at <= header_size - 2):
            raise ValueError("the fields lie outside the header")
        self.roles, self.swapped = roles, swapped
        self.header_size, self.type_at, self.size_at = header_size, type_at, size_at

    cdef inline uint8_t look(self, const uint8_t *header, int64_t *size) noexcept nogil:
        """Return a record's role, and store its size."""
        cdef uint32_t kind
        cdef uint16_t length
        memcpy(&kind, header + self.type_at, 4)
        memcpy(&length, header + self.size_at, 2)
        if self.swapped:
            kind = kind << 24 | (kind & 0xFF00) << 8 | (kind >> 8) & 0xFF00 | kind >> 24
            length = <uint16_t>(length << 8 | length >> 8)
        size[0] = length
        if kind >= self.roles.shape[0] or length < self.header_size:
            return IMPOSSIBLE
        return self.roles[kind]

    def frame(self, const uint8_t[::1] data, int64_t at):
        if at < 0:
            raise ValueError("the start lies outside the data")
        result = np.empty(max(0, data.shape[0] - at) // self.header_size, np.int64)
        cdef int64_t[::1] offsets = result
        cdef int64_t count = 0, size
        cdef uint8_t role = ORDINARY
        with nogil:
            while role != HAS_PAYLOAD and at <= data.shape[0] - self.header_size:
                role = self.look(&data[at], &size)
                if role == IMPOSSIBLE:
                    break
                if size > data.shape[0] - at:
                    role = ORDINARY
                    break
                offsets[count] = at
                count += 1
                at += size
        return result[:count], at, role

    def resynchronise(self, const uint8_t[::1] data, int64_t limit, int run, bint ends_file):
        cdef int64_t start, at, size, found = -1
        cdef int seen
        with nogil:
            for start in range(min(limit, data.shape[0])):
                at, seen = start, 0
                while seen < run and at <= data.shape[0] - self.header_size:
                    if self.look(&data[at], &size) != ORDINARY:
                        break
                    at += size
                    seen += 1
                if seen == run or (ends_file and at == data.shape[0]):
                    found = start
                    break
        return found
