# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Look up what held at a given time."""

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t


def latest(
    const int64_t[::1] known_keys, const int64_t[::1] known_times,
    const int64_t[::1] keys, const int64_t[::1] times,
):
    if known_keys.shape[0] != known_times.shape[0] or keys.shape[0] != times.shape[0]:
        raise ValueError("keys and times differ in length")
    result = np.empty(keys.shape[0], np.int32)
    cdef int32_t[::1] found = result
    cdef Py_ssize_t row, middle, high, low = 0, count = known_keys.shape[0]
    cdef int64_t key, time
    with nogil:
        for row in range(keys.shape[0]):
            key, time = keys[row], times[row]
            # `low` counts the entries up to (key, time). Neighbouring rows mostly share it.
            if not (
                (low == 0 or not is_after(known_keys[low - 1], known_times[low - 1], key, time))
                and (low == count or is_after(known_keys[low], known_times[low], key, time))
            ):
                low, high = 0, count
                while low < high:
                    middle = (low + high) >> 1
                    if is_after(known_keys[middle], known_times[middle], key, time):
                        high = middle
                    else:
                        low = middle + 1
            found[row] = low - 1 if low > 0 and known_keys[low - 1] == key else -1
    return result


cdef inline bint is_after(int64_t key, int64_t time, int64_t other, int64_t then) noexcept nogil:
    return key > other or (key == other and time > then)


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
