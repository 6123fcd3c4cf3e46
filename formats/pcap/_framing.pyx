# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Walk the length prefixes of pcap records and pcapng blocks."""

import numpy as np

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint32_t

cdef enum:
    # What `measure` returns in place of a size.
    NOT_A_RECORD = -1
    NEEDS_MORE = 0

cdef enum:
    WORD = 4
    DAY = 86400
    RECORDS_TO_RESUME = 3

cdef enum Trust:
    IMPLAUSIBLE
    PLAUSIBLE
    TRUSTED


cdef inline int64_t word(const uint8_t *at, bint big_endian) noexcept nogil:
    if big_endian:
        return <uint32_t>at[0] << 24 | <uint32_t>at[1] << 16 | <uint32_t>at[2] << 8 | at[3]
    return <uint32_t>at[3] << 24 | <uint32_t>at[2] << 16 | <uint32_t>at[1] << 8 | at[0]


cdef class Framer:
    cdef int64_t header_size, max_size
    cdef bint big_endian, searching
    cdef int64_t position
    cdef readonly int64_t oversized_at, oversized_size

    cdef inline void note_size(self, int64_t size) noexcept nogil:
        if size > self.max_size and not self.searching and not self.oversized_size:
            self.oversized_at, self.oversized_size = self.position, size

    cdef int64_t measure(self, const uint8_t *record, int64_t room, bint final) noexcept nogil:
        """Return the record's size, from `header_size` to `room`. Its header is known to fit."""
        return NOT_A_RECORD

    def frame(self, const uint8_t[::1] data, bint final):
        cdef int64_t size, at = 0, count = 0, end = data.shape[0]
        bounds = np.empty((2, end // self.header_size), np.int64)
        cdef int64_t[:, ::1] out = bounds
        with nogil:
            while end - at >= self.header_size:
                size = self.measure(&data[at], end - at, final)
                if size == NEEDS_MORE:
                    break
                self.searching = size == NOT_A_RECORD
                if self.searching:
                    at += 1
                    self.position += 1
                    continue
                out[0, count] = at
                at += size
                self.position += size
                out[1, count] = at
                count += 1
        return bounds[0, :count].copy(), bounds[1, :count].copy(), at


@cython.final
cdef class PcapFramer(Framer):
    cdef int64_t seconds_at, ticks_at, cap_len_at, len_at, ticks_per_second, last_seconds

    def __init__(
        self, *, header_size, seconds_at, ticks_at, cap_len_at, len_at, ticks_per_second,
        big_endian, max_size,
    ):
        self.header_size, self.max_size, self.big_endian = header_size, max_size, big_endian
        self.seconds_at, self.ticks_at = seconds_at, ticks_at
        self.cap_len_at, self.len_at = cap_len_at, len_at
        self.ticks_per_second = ticks_per_second
        self.last_seconds = -1

    cdef inline int64_t size_of(self, const uint8_t *record) noexcept nogil:
        return self.header_size + word(record + self.cap_len_at, self.big_endian)

    cdef inline Trust judge(self, const uint8_t *record, int64_t last_seconds) noexcept nogil:
        cdef int64_t seconds = word(record + self.seconds_at, self.big_endian)
        cdef int64_t ticks = word(record + self.ticks_at, self.big_endian)
        cdef int64_t cap_len = word(record + self.cap_len_at, self.big_endian)
        cdef int64_t length = word(record + self.len_at, self.big_endian)
        # A crash can leave a run of zeros, which would read as endless empty packets.
        if cap_len > self.max_size or seconds | cap_len | length == 0:
            return IMPLAUSIBLE
        cdef bint near = last_seconds < 0 or -DAY <= seconds - last_seconds <= DAY
        cdef bint consistent = (
            ticks < self.ticks_per_second and 0 < cap_len <= length <= self.max_size
        )
        return <Trust>(near + consistent)

    cdef int64_t measure(self, const uint8_t *record, int64_t room, bint final) noexcept nogil:
        cdef Trust trust = self.judge(record, self.last_seconds)
        cdef Trust needed = TRUSTED if self.searching else PLAUSIBLE
        if trust < needed:
            self.note_size(word(record + self.cap_len_at, self.big_endian))
            return NOT_A_RECORD
        cdef int64_t seconds = word(record + self.seconds_at, self.big_endian)
        cdef int64_t size = self.size_of(record), following = size
        if size > room:
            # A trusted record that the file's end cuts off is not searched for more.
            return NOT_A_RECORD if final and (self.searching or trust < TRUSTED) else NEEDS_MORE
        cdef int witnesses = RECORDS_TO_RESUME - 1 if self.searching else trust < TRUSTED
        for _ in range(witnesses):
            if following + self.header_size > room:
                if not final:
                    return NEEDS_MORE
                break
            if self.judge(record + following, seconds) < needed:
                return NOT_A_RECORD
            following += self.size_of(record + following)
        self.last_seconds = seconds
        return size


@cython.final
cdef class BlockFramer(Framer):
    cdef int64_t type_at, size_at, trailer_size, alignment, last_common_type
    cdef int64_t section_type, byte_order_at, byte_order_magic

    def __init__(
        self, *, header_size, type_at, size_at, trailer_size, alignment, section_type,
        byte_order_at, byte_order_magic, last_common_type, max_size,
    ):
        self.header_size = max(header_size + trailer_size, byte_order_at + WORD)
        self.type_at, self.size_at, self.trailer_size = type_at, size_at, trailer_size
        self.alignment, self.max_size = alignment, max_size
        self.section_type, self.last_common_type = section_type, last_common_type
        self.byte_order_at, self.byte_order_magic = byte_order_at, byte_order_magic

    cdef int64_t measure(self, const uint8_t *block, int64_t room, bint final) noexcept nogil:
        cdef bint big_endian = self.big_endian
        cdef int64_t kind = word(block + self.type_at, big_endian)
        if kind == self.section_type:
            big_endian = word(block + self.byte_order_at, True) == self.byte_order_magic
            if word(block + self.byte_order_at, big_endian) != self.byte_order_magic:
                return NOT_A_RECORD
        elif self.searching and not 0 < kind <= self.last_common_type:
            return NOT_A_RECORD
        cdef int64_t size = word(block + self.size_at, big_endian)
        if not self.header_size <= size <= self.max_size or size & (self.alignment - 1):
            self.note_size(size)
            return NOT_A_RECORD
        if size > room:
            return NOT_A_RECORD if final else NEEDS_MORE
        if word(block + size - self.trailer_size, big_endian) != size:
            return NOT_A_RECORD
        self.big_endian = big_endian
        return size
