# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Copy one field out of many records."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset


cdef inline void copy_field(
    const uint8_t *data, int64_t size, const int64_t *offsets, Py_ssize_t count,
    int64_t at, int64_t width, uint8_t *out,
) noexcept nogil:
    cdef Py_ssize_t row
    cdef int64_t last = size - width - at
    for row in range(count):
        if 0 <= offsets[row] <= last:
            memcpy(out + row * width, data + offsets[row] + at, width)
        else:
            memset(out + row * width, 0, width)


def gather(
    const uint8_t[::1] data, const int64_t[::1] offsets, int64_t at, int64_t width,
    uint8_t[::1] out,
):
    cdef Py_ssize_t count = offsets.shape[0], size = data.shape[0]
    if at < 0 or width < 0 or out.shape[0] != count * width:
        raise ValueError("the field does not fit the output")
    with nogil:
        # A constant width lets the compiler turn each copy into one move.
        if width == 1:
            copy_field(&data[0], size, &offsets[0], count, at, 1, &out[0])
        elif width == 2:
            copy_field(&data[0], size, &offsets[0], count, at, 2, &out[0])
        elif width == 4:
            copy_field(&data[0], size, &offsets[0], count, at, 4, &out[0])
        elif width == 8:
            copy_field(&data[0], size, &offsets[0], count, at, 8, &out[0])
        else:
            copy_field(&data[0], size, &offsets[0], count, at, width, &out[0])
