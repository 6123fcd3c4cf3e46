# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Spread the intervals of each track over lanes, in which they never partly overlap."""

import numpy as np

from libc.stdint cimport int32_t, int64_t

cdef enum:
    # The columns of a lane: the time that it spans, the next lane of its track or 0, and the
    # innermost of its nested slices or -1.
    FIRST, LAST, NEXT, INNERMOST

cdef enum:
    # The rows of nested slices.
    LANE, START, END, STACK


def assign(
    int64_t[:, ::1] lanes, const int32_t[::1] tracks, const int64_t[::1] ts,
    const int64_t[::1] dur, const int64_t[::1] parents, int32_t[::1] chosen,
    int64_t[::1] child_ends, Py_ssize_t row,
):
    cdef Py_ssize_t rows = tracks.shape[0]
    cdef bint nested = parents is not None
    cdef int64_t lane, parent, start, end
    if not rows == ts.shape[0] == dur.shape[0] == chosen.shape[0] or row < 0:
        raise ValueError("the columns differ in length")
    if nested and not rows == parents.shape[0] == child_ends.shape[0]:
        raise ValueError("the columns differ in length")
    with nogil:
        while row < rows:
            lane, start, end = tracks[row], ts[row], ts[row] + dur[row]
            parent = parents[row] if nested else -1
            if not 0 <= lane < lanes.shape[0]:
                with gil:
                    raise ValueError("no such track")
            if (
                0 <= parent < row and tracks[parent] == lane
                and child_ends[parent] <= start and max(start, end) <= ts[parent] + dur[parent]
            ):
                lane = chosen[parent]
                child_ends[parent] = max(start, end)
            elif dur[row] >= 0:
                # Equal times keep the order of the file, so only a later row may touch.
                while start < lanes[lane, LAST] and end >= lanes[lane, FIRST]:
                    if not lanes[lane, NEXT]:
                        with gil:
                            return row, lane
                    lane = lanes[lane, NEXT]
                lanes[lane, FIRST] = min(lanes[lane, FIRST], start)
                lanes[lane, LAST] = max(lanes[lane, LAST], end)
            chosen[row] = lane
            row += 1
    return None


def nest(int64_t[:, ::1] lanes, int64_t[:, ::1] slices, int64_t[::1] below, Py_ssize_t row):
    cdef int64_t lane, top
    if slices.shape[0] != 4 or slices.shape[1] != below.shape[0] or row < 0:
        raise ValueError("the columns differ in length")
    for row in range(row, below.shape[0]):
        lane, below[row] = slices[LANE, row], -1
        if not 0 <= lane < lanes.shape[0]:
            raise ValueError("no such track")
        while slices[END, row] > slices[START, row]:
            top = lanes[lane, INNERMOST]
            while top >= 0 and slices[END, top] <= slices[START, row]:
                top = lanes[lane, INNERMOST] = below[top]
            if top < 0 or (
                slices[STACK, top] == slices[STACK, row] and slices[END, row] <= slices[END, top]
            ):
                slices[LANE, row], below[row], lanes[lane, INNERMOST] = lane, top, row
                break
            if not lanes[lane, NEXT]:
                return row, lane
            lane = lanes[lane, NEXT]
    return None


def empty_stacks(int64_t[:, ::1] lanes):
    lanes[:, <int>INNERMOST] = -1


def still_open(const int64_t[:, ::1] lanes, const int64_t[::1] below):
    cdef Py_ssize_t lane, row
    is_open = np.zeros(below.shape[0], np.uint8)
    cdef unsigned char[::1] marks = is_open
    for lane in range(lanes.shape[0]):
        row = lanes[lane, INNERMOST]
        while 0 <= row < below.shape[0]:
            marks[row], row = True, below[row]
    return is_open.view(np.bool_)


def unused(Py_ssize_t count):
    limits = np.iinfo(np.int64)
    return np.tile(np.array([limits.max, limits.min, 0, -1]), (count, 1))


def link(int64_t[:, ::1] lanes, Py_ssize_t last, Py_ssize_t added):
    if not 0 <= last < added < lanes.shape[0]:
        raise ValueError("no such lane")
    lanes[last, NEXT] = added
