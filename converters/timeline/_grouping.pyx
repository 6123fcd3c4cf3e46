# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Number the distinct rows of integer columns in order of first appearance."""

import numpy as np

from libc.stdint cimport INT64_MIN, int32_t, int64_t, uint8_t, uint64_t

ctypedef fused Value:
    int32_t
    int64_t

cdef uint64_t MULTIPLIER = 0x9E3779B97F4A7C15


cdef inline uint64_t slot_of(int32_t group, int64_t value, int bits) noexcept nogil:
    return ((<uint64_t>value * MULTIPLIER + <uint64_t>group) * MULTIPLIER) >> (64 - bits)


def split(int32_t[::1] groups, const Value[::1] values, const uint8_t[::1] valid=None):
    cdef Py_ssize_t row = 0, rows = values.shape[0]
    cdef bint masked = valid is not None
    if groups.shape[0] != rows or masked and valid.shape[0] != rows:
        raise ValueError("the columns differ in length")
    first_rows = np.empty(rows, np.int64)
    cdef int64_t[::1] firsts = first_rows
    cdef int32_t[::1] parents = np.empty(rows, np.int32)
    cdef int64_t[::1] keys = np.empty(rows, np.int64)
    cdef int64_t key
    cdef int32_t[::1] slots  # Open addressing; -1 is free. Never more than half full.
    cdef int32_t found, count = 0
    cdef int bits = 6
    cdef uint64_t slot, mask
    while row < rows:
        bits += 4
        mask = (<uint64_t>1 << bits) - 1
        slots = np.full(mask + 1, -1, np.int32)
        with nogil:
            for found in range(count):
                slot = slot_of(parents[found], keys[found], bits)
                while slots[slot] >= 0:
                    slot = (slot + 1) & mask
                slots[slot] = found
            while row < rows and <uint64_t>count <= mask >> 1:
                key = INT64_MIN if masked and not valid[row] else <int64_t>values[row]
                slot = slot_of(groups[row], key, bits)
                while True:
                    found = slots[slot]
                    if found < 0:
                        found = slots[slot] = count
                        firsts[count] = row
                        parents[count] = groups[row]
                        keys[count] = key
                        count += 1
                        break
                    if parents[found] == groups[row] and keys[found] == key:
                        break
                    slot = (slot + 1) & mask
                groups[row] = found
                row += 1
    return first_rows[:count].copy()
