# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Find the mapping that holds an address."""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t


@cython.final
cdef class MappingChains:
    cdef const uint64_t[::1] first, last
    cdef const int32_t[::1] previous
    # Skew-binary jump pointers: the mappings from one down to, but not including, its `jump` all
    # lie between its `lowest` and `highest`.
    cdef int32_t[::1] jump
    cdef uint64_t[::1] lowest, highest

    def __init__(self, first, last, previous):
        if not len(first) == len(last) == len(previous):
            raise ValueError("the columns differ in length")
        if (previous >= np.arange(len(previous))).any():
            raise ValueError("a mapping must come after its predecessor")
        self.first, self.last, self.previous = first, last, previous
        self.jump, self.lowest, self.highest = previous.copy(), first.copy(), last.copy()
        cdef int64_t[::1] span = np.ones(len(first), np.int64)
        cdef Py_ssize_t row, near, far
        for row in range(span.shape[0]):
            near = self.previous[row]
            far = self.jump[near] if near >= 0 else -1
            if far >= 0 and span[near] == span[far]:
                span[row] = 2 * span[near] + 1
                self.jump[row] = self.jump[far]
                self.lowest[row] = min(self.first[row], self.lowest[near], self.lowest[far])
                self.highest[row] = max(self.last[row], self.highest[near], self.highest[far])

    def find(self, const int32_t[::1] newest, const uint64_t[::1] addresses):
        if newest.shape[0] != addresses.shape[0]:
            raise ValueError("the columns differ in length")
        result = np.empty(newest.shape[0], np.int32)
        cdef int32_t[::1] found = result
        cdef Py_ssize_t row, at
        with nogil:
            for row in range(newest.shape[0]):
                at = newest[row] if newest[row] < self.first.shape[0] else -1
                while at >= 0 and not self.first[at] <= addresses[row] <= self.last[at]:
                    if self.lowest[at] <= addresses[row] <= self.highest[at]:
                        at = self.previous[at]
                    else:
                        at = self.jump[at]
                found[row] = at
        return result
