# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Follow the slices that are open on each stack."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t

cdef enum:
    # An end looks this far down for its name, so that stray ends cost no quadratic time.
    DEEPEST_SEARCH = 256


def pair(
    const int64_t[::1] order, const int64_t[::1] stacks, const uint8_t[::1] is_end,
    const int32_t[::1] names,
):
    cdef Py_ssize_t place, depth, rows = stacks.shape[0]
    cdef int32_t row, top = -1, above, found
    if not rows == order.shape[0] == is_end.shape[0] == names.shape[0] or rows >= 1 << 31:
        raise ValueError("the columns differ in length")
    partners = np.full(rows, -1, np.int32)
    cdef int32_t[::1] partner = partners, below = np.empty(rows, np.int32)
    with nogil:
        for place in range(rows):
            row = order[place]
            if top >= 0 and stacks[top] != stacks[row]:
                top = -1
            if not is_end[row]:
                below[row], top = top, row
                continue
            above, found = -1, top
            for depth in range(DEEPEST_SEARCH):
                if found < 0:
                    break
                if names[row] < 0 or names[found] < 0 or names[found] == names[row]:
                    partner[row], partner[found] = found, row
                    if above < 0:
                        top = below[found]
                    else:
                        below[above] = below[found]
                    break
                above, found = found, below[found]
    return partners


def enclosing(
    const int64_t[::1] stacks, const int64_t[::1] starts, const int64_t[::1] ends,
    const uint8_t[::1] is_slice,
):
    cdef Py_ssize_t row, top = -1, rows = stacks.shape[0]
    if not rows == starts.shape[0] == ends.shape[0] == is_slice.shape[0]:
        raise ValueError("the columns differ in length")
    parents = np.empty(rows, np.int64)
    cdef int64_t[::1] parent = parents
    with nogil:
        for row in range(rows):
            while top >= 0 and (stacks[top] != stacks[row] or ends[top] < starts[row]):
                top = parent[top]
            parent[row] = top
            if is_slice[row]:
                top = row
    return parents
