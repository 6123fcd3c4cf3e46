# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Hashing, numbering and sorting rows by group, each in one pass."""

import numpy as np

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint32_t, uint64_t

ctypedef fused integer:
    int8_t
    int16_t
    int32_t
    int64_t
    uint32_t
    uint64_t

cdef uint64_t MULTIPLIER = 0x9E3779B97F4A7C15


cdef inline uint64_t scrambled(uint64_t word) noexcept nogil:
    word *= MULTIPLIER
    word = (word ^ word >> 32) * MULTIPLIER
    return word ^ word >> 29


def mix(uint64_t[::1] hashes, const integer[::1] column):
    if hashes.shape[0] != column.shape[0]:
        raise ValueError("the columns differ in length")
    cdef Py_ssize_t row
    with nogil:
        for row in range(hashes.shape[0]):
            hashes[row] = scrambled(hashes[row] + MULTIPLIER + <uint64_t>column[row])


def number(const uint64_t[::1] keys):
    cdef Py_ssize_t row, count = 0, rows = keys.shape[0]
    cdef uint64_t slot, mask = (<uint64_t>2 << int(rows).bit_length()) - 1
    numbers, firsts = np.empty(rows, np.int64), np.empty(rows, np.int64)
    cdef int64_t[::1] ids = numbers, first_rows = firsts
    # Open addressing. A slot holds one more than the first row of its key, or 0 while it is free.
    cdef uint32_t[::1] slots = np.zeros(mask + 1, np.uint32)
    with nogil:
        for row in range(rows):
            slot = scrambled(keys[row]) & mask
            while slots[slot] and keys[slots[slot] - 1] != keys[row]:
                slot = (slot + 1) & mask
            if slots[slot]:
                ids[row] = ids[slots[slot] - 1]
            else:
                slots[slot], ids[row], first_rows[count] = row + 1, count, row
                count += 1
    return numbers, firsts[:count]


def order_by(const int64_t[::1] groups):
    sizes = np.bincount(groups)
    result = np.empty(groups.shape[0], np.int64)
    cdef int64_t[::1] order = result, free = np.cumsum(sizes) - sizes
    cdef Py_ssize_t row
    with nogil:
        for row in range(groups.shape[0]):
            order[free[groups[row]]] = row
            free[groups[row]] += 1
    return result


def running_max(const int64_t[::1] groups, const int64_t[::1] values):
    if groups.shape[0] != values.shape[0]:
        raise ValueError("the columns differ in length")
    result = np.array(values)
    cdef int64_t[::1] highest = result
    cdef Py_ssize_t row
    with nogil:
        for row in range(1, groups.shape[0]):
            if groups[row] == groups[row - 1]:
                highest[row] = max(highest[row], highest[row - 1])
    return result


cdef inline int64_t root_of(int64_t *parents, int64_t row) noexcept nogil:
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


def connect(Py_ssize_t count, const int64_t[::1] ones, const int64_t[::1] others):
    if ones.shape[0] != others.shape[0]:
        raise ValueError("the columns differ in length")
    result = np.arange(count, dtype=np.int64)
    cdef int64_t[::1] parents = result
    cdef Py_ssize_t link, row
    cdef int64_t one, other
    with nogil:
        for link in range(ones.shape[0]):
            if not (0 <= ones[link] < count and 0 <= others[link] < count):
                raise IndexError("a link names no row")
            one, other = root_of(&parents[0], ones[link]), root_of(&parents[0], others[link])
            parents[max(one, other)] = min(one, other)
        for row in range(count):
            parents[row] = parents[parents[row]]
    return result
