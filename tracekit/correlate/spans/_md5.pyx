# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""MD5 (RFC 1321) of many messages that each fit one block. hashlib would take a call for each."""

import math

import numpy as np

from libc.stdint cimport int64_t, uint8_t, uint32_t
from libc.string cimport memset

cdef enum:
    STEPS = 64, WORDS = 16, LONGEST = 55
    # Each step waits for the one before, so several messages take their steps side by side.
    LANES = 8

cdef uint32_t[4] START = [0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476]
cdef int[16] SHIFTS = [7, 12, 17, 22, 5, 9, 14, 20, 4, 11, 16, 23, 6, 10, 15, 21]
cdef uint32_t[STEPS] SINES = [int(abs(math.sin(step + 1)) * 2**32) for step in range(STEPS)]
# The word of the block that each step takes.
cdef int[STEPS] ORDER = [(s, 5 * s + 1, 3 * s + 5, 7 * s)[s // 16] % WORDS for s in range(STEPS)]


cdef inline uint32_t mixed(int turn, uint32_t b, uint32_t c, uint32_t d) noexcept nogil:
    if turn == 0:
        return b & c | ~b & d
    if turn == 1:
        return b & d | c & ~d
    return b ^ c ^ d if turn == 2 else c ^ (b | ~d)


cdef inline void digest(const uint32_t (*block)[LANES], uint32_t (*state)[LANES]) noexcept nogil:
    cdef int step, lane, shift
    cdef uint32_t a, b, c, d
    for step in range(4):
        for lane in range(LANES):
            state[step][lane] = START[step]
    for step in range(STEPS):
        shift = SHIFTS[step >> 4 << 2 | step & 3]
        for lane in range(LANES):
            a, b, c, d = state[0][lane], state[1][lane], state[2][lane], state[3][lane]
            a += mixed(step >> 4, b, c, d) + SINES[step] + block[ORDER[step]][lane]
            a = b + (a << shift | a >> 32 - shift)
            state[0][lane], state[1][lane], state[2][lane], state[3][lane] = d, a, b, c


def md5(const uint8_t[::1] data, const int64_t[::1] bounds):
    cdef Py_ssize_t turn, first, lane, at, size, rows = bounds.shape[0] - 1
    cdef uint32_t[:, ::1] digests = np.empty((rows, 4), np.uint32)
    cdef uint32_t block[WORDS][LANES]
    cdef uint32_t state[4][LANES]
    cdef int64_t start
    with nogil:
        for turn in range((rows + LANES - 1) // LANES):
            first = turn * LANES
            memset(block, 0, sizeof(block))
            for lane in range(min(<Py_ssize_t>LANES, rows - first)):
                start = bounds[first + lane]
                size = bounds[first + lane + 1] - start
                if not (0 <= size <= LONGEST and 0 <= start <= data.shape[0] - size):
                    raise ValueError("a message is too long, or lies outside the data")
                # The message, a set bit, and last its length in bits, all little-endian.
                for at in range(size):
                    block[at >> 2][lane] |= <uint32_t>data[start + at] << 8 * (at & 3)
                block[size >> 2][lane] |= <uint32_t>0x80 << 8 * (size & 3)
                block[WORDS - 2][lane] = 8 * size
            digest(block, state)
            for lane in range(min(<Py_ssize_t>LANES, rows - first)):
                for at in range(4):
                    digests[first + lane, at] = START[at] + state[at][lane]
    return digests.base.astype("<u4", copy=False).view(np.uint8)
