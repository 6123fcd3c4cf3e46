# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Deal a chunk's rows out to their events: a counting sort."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

cdef enum:
    GROUPS = 256


def group_rows(const int32_t[::1] kinds, const uint8_t[::1] group_of_kind):
    if not group_of_kind.shape[0]:
        raise ValueError("there are no groups")
    cdef Py_ssize_t row, group, place, rows = kinds.shape[0]
    cdef size_t last = group_of_kind.shape[0] - 1
    order = np.empty(rows, np.int64)
    cdef int64_t[::1] ordered = order
    cdef Py_ssize_t[GROUPS] counts, ends
    with nogil:
        memset(counts, 0, sizeof(counts))
        for row in range(rows):
            counts[group_of_kind[min(<size_t>kinds[row], last)]] += 1
        ends[0] = 0
        for group in range(1, GROUPS):
            ends[group] = ends[group - 1] + counts[group - 1]
        for row in range(rows):
            group = group_of_kind[min(<size_t>kinds[row], last)]
            place = ends[group]
            ordered[place], ends[group] = row, place + 1
    return {
        group: order[ends[group] - counts[group] : ends[group]]
        for group in range(GROUPS)
        if counts[group]
    }
