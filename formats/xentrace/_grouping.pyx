# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Deal a chunk's rows out to their events: a counting sort."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

cdef enum:
    GROUPS = 256
    # Neighbours mostly share a counter and would wait for it, so several stretches go side by side.
    STRETCHES = 4


def group_rows(const int32_t[::1] kinds, const uint8_t[::1] group_of_kind):
    if not group_of_kind.shape[0]:
        raise ValueError("there are no groups")
    cdef Py_ssize_t step, stretch, row, group, place = 0, rows = kinds.shape[0]
    cdef Py_ssize_t length = (rows + STRETCHES - 1) // STRETCHES
    cdef size_t last = group_of_kind.shape[0] - 1
    order = np.empty(rows, np.int64)
    cdef int64_t[::1] ordered = order
    # First how many rows each stretch has of each group, and then where its next one goes.
    cdef Py_ssize_t places[GROUPS][STRETCHES]
    cdef Py_ssize_t starts[GROUPS + 1]
    with nogil:
        memset(places, 0, sizeof(places))
        for step in range(length):
            for stretch in range(STRETCHES):
                row = stretch * length + step
                if row < rows:
                    places[group_of_kind[min(<size_t>kinds[row], last)]][stretch] += 1
        for group in range(GROUPS):
            starts[group] = place
            for stretch in range(STRETCHES):
                places[group][stretch], place = place, place + places[group][stretch]
        starts[GROUPS] = rows
        for step in range(length):
            for stretch in range(STRETCHES):
                row = stretch * length + step
                if row < rows:
                    group = group_of_kind[min(<size_t>kinds[row], last)]
                    place = places[group][stretch]
                    ordered[place], places[group][stretch] = row, place + 1
    return {
        group: order[starts[group] : starts[group + 1]]
        for group in range(GROUPS)
        if starts[group] < starts[group + 1]
    }
