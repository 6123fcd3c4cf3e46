# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Walk the events in pages of the kernel's ring buffer."""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

cdef enum:
    WORD = 4
    # An event's header and its common fields.
    SHORTEST_EVENT = 12
    # Kinds of event. One from 1 to 28 is data of that many words.
    SIZED_DATA = 0
    PADDING = 29
    TIME_EXTEND = 30
    TIME_STAMP = 31
    DELTA_BITS = 27
    # A time stamp lacks a time's five highest bits.
    STAMP_BITS = 59


@cython.final
cdef class Walker:
    cdef int64_t header_size, kind_shift, delta_shift
    cdef bint swapped

    def __init__(self, header_size, kind_shift, delta_shift, swapped):
        self.header_size, self.swapped = header_size, swapped
        self.kind_shift, self.delta_shift = kind_shift, delta_shift

    cdef inline uint32_t word(self, const uint8_t *at) noexcept nogil:
        cdef uint32_t value
        memcpy(&value, at, WORD)
        if self.swapped:
            return value << 24 | (value & 0xFF00) << 8 | (value >> 8) & 0xFF00 | value >> 24
        return value

    def walk(
        self, const uint8_t[::1] data, const int64_t[::1] starts, const int64_t[::1] used,
        const uint64_t[::1] page_times,
    ):
        cdef Py_ssize_t page, pages = starts.shape[0], count = 0
        if used.shape[0] != pages or page_times.shape[0] != pages:
            raise ValueError("the columns differ in length")
        firsts, sizes = np.add(starts, self.header_size), np.asarray(used)
        if ((firsts < 0) | (sizes < 0) | (sizes > data.shape[0] - firsts)).any():
            raise ValueError("a page lies outside the data")
        room = int(sizes.sum()) // SHORTEST_EVENT
        events = np.empty(room, np.int64), np.empty(room, np.int64), np.empty(room, np.int64)
        by_page = np.zeros(pages, np.int64), np.zeros(pages, np.uint8)
        cdef int64_t[::1] offsets = events[0], lengths = events[1], times = events[2]
        cdef int64_t[::1] counts = by_page[0]
        cdef uint8_t[::1] broken = by_page[1]
        cdef int64_t at, end, length
        cdef uint64_t time, delta
        cdef uint32_t header, kind
        with nogil:
            for page in range(pages):
                at = starts[page] + self.header_size
                end, time = at + used[page], page_times[page]
                while at + WORD <= end:
                    header = self.word(&data[at])
                    kind = header >> self.kind_shift & 31
                    delta = header >> self.delta_shift & (1 << DELTA_BITS) - 1
                    if kind == PADDING and delta == 0:
                        at = end
                        break
                    if at + 2 * WORD > end:
                        break
                    if kind >= TIME_EXTEND:
                        delta += <uint64_t>self.word(&data[at + WORD]) << DELTA_BITS
                        if kind == TIME_STAMP:
                            time = time >> STAMP_BITS << STAMP_BITS
                        time += delta
                        at += 2 * WORD
                        continue
                    time += delta
                    at += WORD
                    length = kind * WORD
                    if kind == SIZED_DATA or kind == PADDING:
                        # The stated length counts its own word.
                        length = (<int64_t>self.word(&data[at]) - 1) & -WORD
                        at += WORD
                    if length < (0 if kind == PADDING else SHORTEST_EVENT - WORD):
                        at = -1
                        break
                    if length > end - at or time >> 62:
                        at = -1
                        break
                    if kind != PADDING:
                        offsets[count], lengths[count], times[count] = at, length, time
                        count += 1
                        counts[page] += 1
                    at += length
                broken[page] = at != end
        return *(column[:count] for column in events), by_page[0], by_page[1].view(np.bool_)
