# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Deal a chunk's rows out to their events: a counting sort."""

import numpy as np

from libc.stdint cimport int16_t, int32_t, int64_t, uint8_t

cdef enum:
    GROUPS = 256

cdef struct Group:
    Py_ssize_t count
    int64_t *rows
    int64_t *times
    int16_t *cpus
    int64_t *starts


cdef tuple allocate(Group *group):
    """Give a group room for the rows counted so far, and start its count again."""
    columns = [np.empty(group.count, kind) for kind in (np.int64, np.int64, np.int16, np.int64)]
    cdef int64_t[::1] rows = columns[0], times = columns[1], starts = columns[3]
    cdef int16_t[::1] cpus = columns[2]
    group[0] = Group(0, &rows[0], &times[0], &cpus[0], &starts[0])
    return tuple(columns)


def group_rows(
    const int32_t[::1] kinds, const uint8_t[::1] group_of_kind, const int64_t[::1] times,
    const int16_t[::1] cpus, const int32_t[::1] starts,
):
    cdef Py_ssize_t row, rows = kinds.shape[0], index
    if not group_of_kind.shape[0] or min(times.shape[0], cpus.shape[0], starts.shape[0]) < rows:
        raise ValueError("a column is too short")
    cdef size_t last = group_of_kind.shape[0] - 1
    cdef Group groups[GROUPS]
    cdef Group *group
    for index in range(GROUPS):
        groups[index].count = 0
    with nogil:
        for row in range(rows):
            groups[group_of_kind[min(<size_t>kinds[row], last)]].count += 1
    result = {}
    for index in range(GROUPS):
        if groups[index].count:
            result[index] = allocate(&groups[index])
    with nogil:
        for row in range(rows):
            group = &groups[group_of_kind[min(<size_t>kinds[row], last)]]
            index = group.count
            group.rows[index], group.times[index] = row, times[row]
            group.cpus[index], group.starts[index] = cpus[row], starts[row]
            group.count = index + 1
    return result
