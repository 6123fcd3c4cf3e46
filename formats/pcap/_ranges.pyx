# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Turn ranges of packet bytes into hashes and address text."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, strlen

cdef extern from "<arpa/inet.h>" nogil:
    enum: AF_INET6, INET6_ADDRSTRLEN
    struct in_addr:
        pass
    struct in6_addr:
        pass
    const char *inet_ntop(int family, const void *address, char *text, unsigned size)

cdef extern from *:
    const uint64_t MULTIPLIER "0x9E3779B97F4A7C15ULL"
    const bint PY_BIG_ENDIAN
    uint64_t __builtin_bswap64(uint64_t word) nogil


cdef inline uint64_t whole_word(const uint8_t *at) noexcept nogil:
    cdef uint64_t word
    memcpy(&word, at, 8)
    return __builtin_bswap64(word) if PY_BIG_ENDIAN else word


cdef inline uint64_t short_word(const uint8_t *at, int64_t count) noexcept nogil:
    cdef uint64_t word = 0
    while count:
        count -= 1
        word = word << 8 | at[count]
    return word


cdef inline uint64_t mix(uint64_t state, uint64_t word) noexcept nogil:
    state = (state ^ word) * MULTIPLIER
    return state ^ state >> 32


def hash_ranges(const uint8_t[::1] data, const int64_t[::1] starts, const int64_t[::1] lengths):
    if starts.shape[0] != lengths.shape[0]:
        raise ValueError("starts and lengths differ in length")
    result = np.zeros(starts.shape[0], np.uint64)
    cdef uint64_t[::1] hashes = result
    cdef uint64_t state
    cdef int64_t row, at, left
    with nogil:
        for row in range(starts.shape[0]):
            at, left = starts[row], lengths[row]
            if at < 0 or left < 0 or left > data.shape[0] - at:
                continue
            state = (left + 1) * MULTIPLIER
            while left >= 8:
                state = mix(state, whole_word(&data[0] + at))
                at += 8
                left -= 8
            hashes[row] = mix(state, short_word(&data[0] + at, left)) if left else state
    return result


cdef inline int32_t write_ipv4(const uint8_t *address, uint8_t *text) noexcept nogil:
    """`inet_ntop` would do, but it goes through the slow `sprintf`."""
    cdef int32_t length = 0
    cdef uint8_t octet
    cdef size_t index
    for index in range(sizeof(in_addr)):
        octet = address[index]
        if octet >= 100:
            text[length] = ord("0") + octet // 100
            length += 1
        if octet >= 10:
            text[length] = ord("0") + octet // 10 % 10
            length += 1
        text[length] = ord("0") + octet % 10
        text[length + 1] = ord(".")
        length += 2
    return length - 1


def address_text(const uint8_t[::1] data, const int64_t[::1] bounds):
    cdef int64_t row, size, count = bounds.shape[0] - 1
    offsets = np.zeros(count + 1, np.int32)
    letters = np.empty(count * INET6_ADDRSTRLEN, np.uint8)
    cdef int32_t[::1] ends = offsets
    cdef uint8_t[::1] text = letters
    cdef int32_t at = 0
    with nogil:
        for row in range(count):
            if 0 <= bounds[row] <= bounds[row + 1] <= data.shape[0]:
                size = bounds[row + 1] - bounds[row]
                if size == sizeof(in_addr):
                    at += write_ipv4(&data[bounds[row]], &text[at])
                elif size == sizeof(in6_addr):
                    inet_ntop(AF_INET6, &data[bounds[row]], <char *>&text[at], INET6_ADDRSTRLEN)
                    at += strlen(<char *>&text[at])
            ends[row + 1] = at
    return offsets, letters[:at].copy()
