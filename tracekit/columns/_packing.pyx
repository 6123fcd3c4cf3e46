# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Frame-of-reference packing: each block of integers as a base, and the distances from it."""

import numpy as np

from libc.stdint cimport uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy

ctypedef fused word:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused small:
    uint8_t
    uint16_t
    uint32_t

cdef enum:
    BLOCK = 256
    # Each value is moved as this many bytes, of which the next value overwrites the high ones.
    MOVE = 8
    # A block starts with its width in bytes and its base.
    HEAD = 1 + MOVE


cdef inline int width_of(const word *values, Py_ssize_t count) noexcept nogil:
    """Return how many bytes hold every signed distance from the first value."""
    cdef word distance, changes = 0
    cdef Py_ssize_t row
    cdef int width = 0
    for row in range(count):
        distance = values[row] - values[0]
        # Above the highest place where neighbouring bits differ, all bits repeat the sign.
        changes |= distance ^ <word>(distance << 1)
    while width < <int>sizeof(word) and changes >> 8 * width:
        width += 1
    return width


# With the distance's type known, the compiler turns these two into vector instructions.
cdef inline void narrow(
    const word *values, Py_ssize_t count, word base, uint8_t *out, small distance
) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        distance = <small>(values[row] - base)
        memcpy(out + row * sizeof(small), &distance, sizeof(small))


cdef inline void widen(
    word *values, Py_ssize_t count, word base, const uint8_t *at, small distance
) noexcept nogil:
    cdef Py_ssize_t row
    for row in range(count):
        memcpy(&distance, at + row * sizeof(small), sizeof(small))
        values[row] = <word>(base + distance)


def pack(const word[::1] values):
    cdef Py_ssize_t block, row, count, rows = values.shape[0]
    room = np.empty(rows * sizeof(word) + (rows // BLOCK + 1) * HEAD + MOVE, np.uint8)
    cdef uint8_t[::1] packed = room
    cdef uint8_t *out = &packed[0]
    cdef const word *own
    cdef uint64_t base, distance
    cdef int width
    with nogil:
        for block in range((rows + BLOCK - 1) // BLOCK):
            own, count = &values[block * BLOCK], min(<Py_ssize_t>BLOCK, rows - block * BLOCK)
            width = width_of(own, count)
            base = own[0] - (<uint64_t>1 << 8 * width - 1 if width else 0)
            out[0] = width
            memcpy(out + 1, &base, MOVE)
            out += HEAD
            if width == 1:
                narrow(own, count, <word>base, out, <uint8_t>0)
            elif width == 2:
                narrow(own, count, <word>base, out, <uint16_t>0)
            elif width == 4:
                narrow(own, count, <word>base, out, <uint32_t>0)
            elif width:
                for row in range(count):
                    distance = own[row] - base
                    memcpy(out + row * width, &distance, MOVE)
            out += count * width
    return room[: out - &packed[0] + MOVE]


def unpack(const uint8_t[::1] packed, word[::1] values):
    cdef Py_ssize_t block, row, count, rows = values.shape[0]
    cdef const uint8_t *at = &packed[0]
    cdef const uint8_t *end = at + packed.shape[0] - MOVE
    cdef word *own
    cdef uint64_t base, distance, mask
    cdef int width
    with nogil:
        for block in range((rows + BLOCK - 1) // BLOCK):
            own, count = &values[block * BLOCK], min(<Py_ssize_t>BLOCK, rows - block * BLOCK)
            if end - at < HEAD or at[0] > MOVE or end - at < HEAD + count * at[0]:
                raise ValueError("the packed values are cut short")
            width = at[0]
            memcpy(&base, at + 1, MOVE)
            at += HEAD
            if not width:
                for row in range(count):
                    own[row] = <word>base
            elif width == 1:
                widen(own, count, <word>base, at, <uint8_t>0)
            elif width == 2:
                widen(own, count, <word>base, at, <uint16_t>0)
            elif width == 4:
                widen(own, count, <word>base, at, <uint32_t>0)
            else:
                mask = ~<uint64_t>0 >> 8 * (MOVE - width)
                for row in range(count):
                    memcpy(&distance, at + row * width, MOVE)
                    own[row] = <word>(base + (distance & mask))
            at += count * width


def fill_nulls(word[::1] values, const uint8_t[::1] valid, word null):
    cdef Py_ssize_t byte, bit
    cdef word keep
    if values.shape[0] != 8 * valid.shape[0]:
        raise ValueError("the columns differ in length")
    with nogil:
        for byte in range(valid.shape[0]):
            if valid[byte] != 0xFF:
                for bit in range(8):
                    keep = -<word>(valid[byte] >> bit & 1)
                    values[8 * byte + bit] = values[8 * byte + bit] & keep | null & ~keep
