# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Number distinct byte strings in order of first appearance."""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcmp, memcpy

cdef extern from *:
    void __builtin_prefetch(const void *address) nogil

cdef enum:
    # Keys lie scattered over a chunk, so each is asked of memory this many rows before its turn.
    PREFETCH_ROWS = 12

cdef uint64_t MULTIPLIER = 0x9E3779B97F4A7C15


cdef inline uint64_t hash_bytes(const uint8_t *key, int64_t length) noexcept nogil:
    cdef uint64_t state = length, word
    cdef int64_t at = 0
    while at + 8 <= length:
        memcpy(&word, key + at, 8)
        state = (state ^ word) * MULTIPLIER
        state ^= state >> 32
        at += 8
    word = 0
    while at < length:
        word = word << 8 | key[at]
        at += 1
    state = (state ^ word) * MULTIPLIER
    state = (state ^ state >> 32) * MULTIPLIER
    return state ^ state >> 29


# Most keys are a few bytes long, and these two then beat a call to `memcmp` or `memchr`.
cdef inline bint are_equal(const uint8_t *one, const uint8_t *other, int64_t length) noexcept nogil:
    cdef int64_t at = 0
    while at + 4 <= length and memcmp(one + at, other + at, 4) == 0:
        at += 4
    while at < length and one[at] == other[at]:
        at += 1
    return at == length


cdef inline int64_t length_until_nul(const uint8_t *key, int64_t length) noexcept nogil:
    cdef int64_t at = 0
    while at < length and key[at]:
        at += 1
    return at


@cython.final
cdef class Interner:
    cdef int32_t[::1] slots  # Open addressing; -1 is free. Never more than half full.
    cdef int64_t[::1] bounds
    cdef uint8_t[::1] stored
    cdef Py_ssize_t count

    def __init__(self):
        self.slots = np.full(64, -1, np.int32)
        self.bounds = np.zeros(33, np.int64)
        self.stored = np.empty(1024, np.uint8)

    def __len__(self):
        return self.count

    def keys(self, Py_ssize_t first=0):
        bounds = np.asarray(self.bounds)[first : self.count + 1]
        return np.asarray(self.stored)[: self.bounds[self.count]], bounds

    def intern(
        self, const uint8_t[::1] data, const int64_t[::1] starts, const int64_t[::1] lengths,
        bint until_nul=False,
    ):
        if starts.shape[0] != lengths.shape[0]:
            raise ValueError("starts and lengths differ in length")
        result = np.empty(starts.shape[0], np.int32)
        cdef int32_t[::1] ids = result
        cdef Py_ssize_t row
        cdef int64_t length, slot
        cdef const uint8_t *key
        with nogil:
            for row in range(starts.shape[0]):
                if row + PREFETCH_ROWS < starts.shape[0]:
                    __builtin_prefetch(&data[0] + starts[row + PREFETCH_ROWS])
                length = lengths[row]
                if starts[row] < 0 or length < 0 or length > data.shape[0] - starts[row]:
                    ids[row] = -1
                    continue
                key = &data[0] + starts[row]
                if until_nul:
                    length = length_until_nul(key, length)
                slot = self.find(key, length)
                if self.slots[slot] < 0:
                    if not self.has_room(length):
                        with gil:
                            self.grow(length)
                        slot = self.find(key, length)
                    self.add(slot, key, length)
                ids[row] = self.slots[slot]
        return result

    cdef inline int64_t find(self, const uint8_t *key, int64_t length) noexcept nogil:
        """Return the slot that holds the key, or the free one where it belongs."""
        cdef uint64_t mask = self.slots.shape[0] - 1
        cdef uint64_t slot = hash_bytes(key, length) & mask
        cdef int64_t start
        while self.slots[slot] >= 0:
            start = self.bounds[self.slots[slot]]
            if self.bounds[self.slots[slot] + 1] - start == length:
                if are_equal(&self.stored[0] + start, key, length):
                    break
            slot = (slot + 1) & mask
        return slot

    cdef inline bint has_room(self, int64_t length) noexcept nogil:
        return (
            self.count + 1 < self.bounds.shape[0]
            and self.bounds[self.count] + length <= self.stored.shape[0]
        )

    cdef inline void add(self, int64_t slot, const uint8_t *key, int64_t length) noexcept nogil:
        memcpy(&self.stored[0] + self.bounds[self.count], key, length)
        self.bounds[self.count + 1] = self.bounds[self.count] + length
        self.slots[slot] = self.count
        self.count += 1

    cdef grow(self, int64_t length):
        cdef int64_t start, needed = self.bounds[self.count] + length
        cdef Py_ssize_t key
        if needed > self.stored.shape[0]:
            self.stored = np.resize(self.stored, 2 * needed)
        if self.count + 1 == self.bounds.shape[0]:
            self.bounds = np.resize(self.bounds, 2 * self.count + 1)
            self.slots = np.full(4 * self.count, -1, np.int32)
            for key in range(self.count):
                start = self.bounds[key]
                self.slots[self.find(&self.stored[0] + start, self.bounds[key + 1] - start)] = key
