# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Concatenate columns of text, row by row."""

import numpy as np

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

cdef struct Part:
    const uint8_t *data
    const int64_t *bounds
    # NULL if every row has the first text.
    const int32_t *codes


cdef Part checked(
    const uint8_t[::1] data, const int64_t[::1] bounds, const int32_t[::1] codes, Py_ssize_t rows
) except *:
    cdef Py_ssize_t row, texts = bounds.shape[0] - 1
    cdef int32_t code
    if texts < (codes is None) or codes is not None and codes.shape[0] != rows:
        raise ValueError("the parts differ in length")
    with nogil:
        for row in range(1 if codes is None else rows):
            code = 0 if codes is None else codes[row]
            if code >= texts or (
                code >= 0 and not 0 <= bounds[code] <= bounds[code + 1] <= data.shape[0]
            ):
                raise ValueError("a text lies outside the data")
    if codes is None:
        return Part(&data[0], &bounds[0], NULL)
    return Part(&data[0], &bounds[0], &codes[0])


cdef inline int64_t row_size(
    const Part *parts, Py_ssize_t count, Py_ssize_t row, bint needs_all
) noexcept nogil:
    """Return -1 for a row that lacks a part that it needs."""
    cdef int64_t size = 0
    cdef int32_t code
    cdef Py_ssize_t index
    for index in range(count):
        code = parts[index].codes[row] if parts[index].codes else 0
        if code >= 0:
            size += parts[index].bounds[code + 1] - parts[index].bounds[code]
        elif needs_all:
            return -1
    return size


cdef inline void write_row(
    const Part *parts, Py_ssize_t count, Py_ssize_t row, uint8_t *out
) noexcept nogil:
    cdef int64_t size
    cdef int32_t code
    cdef Py_ssize_t index
    for index in range(count):
        code = parts[index].codes[row] if parts[index].codes else 0
        if code >= 0:
            size = parts[index].bounds[code + 1] - parts[index].bounds[code]
            memcpy(out, parts[index].data + parts[index].bounds[code], size)
            out += size


def concatenate(list given, Py_ssize_t rows, bint needs_all):
    cdef Py_ssize_t row, count = len(given)
    cdef int64_t size
    cdef int64_t[::1] ends = np.zeros(rows + 1, np.int64)
    cdef uint8_t[::1] data, valid = np.empty(rows, np.uint8)
    cdef Part *parts = <Part *>PyMem_Malloc(count * sizeof(Part))
    if parts == NULL:
        raise MemoryError
    try:
        for row, (letters, bounds, codes) in enumerate(given):
            parts[row] = checked(letters, bounds, codes, rows)
        with nogil:
            for row in range(rows):
                size = row_size(parts, count, row, needs_all)
                valid[row], ends[row + 1] = size >= 0, ends[row] + max(size, 0)
        data = np.empty(ends[rows], np.uint8)
        with nogil:
            for row in range(rows):
                if valid[row]:
                    write_row(parts, count, row, &data[0] + ends[row])
        return data.base, ends.base, valid.base.view(np.bool_)
    finally:
        PyMem_Free(parts)
