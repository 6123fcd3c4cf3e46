# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Copy fields out of many records."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

cdef enum:
    # So few records stay in the first cache while one field after another is read from them.
    BLOCK = 128
    MAX_FIELDS = 16

cdef struct Field:
    int64_t at, width
    uint8_t *out


cdef inline void copy_field(
    const uint8_t *data, int64_t size, const int64_t *offsets, Py_ssize_t first, Py_ssize_t end,
    int64_t at, int64_t width, uint8_t *out,
) noexcept nogil:
    cdef Py_ssize_t row
    cdef int64_t earliest = max(0, -at), last = size - width - at
    for row in range(first, end):
        if earliest <= offsets[row] <= last:
            memcpy(out + row * width, data + offsets[row] + at, width)
        else:
            memset(out + row * width, 0, width)


cdef void copy_block(
    const uint8_t *data, int64_t size, const int64_t *offsets, Py_ssize_t first, Py_ssize_t end,
    Field field,
) noexcept nogil:
    # A constant width lets the compiler turn each copy into one move.
    if field.width == 1:
        copy_field(data, size, offsets, first, end, field.at, 1, field.out)
    elif field.width == 2:
        copy_field(data, size, offsets, first, end, field.at, 2, field.out)
    elif field.width == 4:
        copy_field(data, size, offsets, first, end, field.at, 4, field.out)
    elif field.width == 8:
        copy_field(data, size, offsets, first, end, field.at, 8, field.out)
    else:
        copy_field(data, size, offsets, first, end, field.at, field.width, field.out)


def gather(const uint8_t[::1] data, const int64_t[::1] offsets, list wanted):
    cdef Py_ssize_t first = 0, end, index, count = len(wanted), rows = offsets.shape[0]
    cdef Field fields[MAX_FIELDS]
    cdef int64_t at, width
    cdef uint8_t[::1] out
    if count > MAX_FIELDS:
        raise ValueError("too many fields at once")
    for index, (at, width, out) in enumerate(wanted):
        if width < 0 or out.shape[0] != rows * width:
            raise ValueError("the field does not fit the output")
        fields[index] = Field(at, width, &out[0])
    with nogil:
        while first < rows:
            end = min(first + BLOCK, rows)
            for index in range(count):
                copy_block(&data[0], data.shape[0], &offsets[0], first, end, fields[index])
            first = end
