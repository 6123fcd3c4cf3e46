# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""List the fields of many protobuf messages."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t, uint64_t

cdef enum:
    VARINT = 0
    EIGHT_BYTES = 1
    DELIMITED = 2
    FOUR_BYTES = 5
    # The rows of the result.
    OWNER = 0
    TAG = 1
    VALUE = 2
    END = 3


cdef inline bint varint(const uint8_t *data, int64_t *at, int64_t end, uint64_t *value) noexcept nogil:
    cdef int shift = 0
    value[0] = 0
    while at[0] < end and shift < 64:
        value[0] |= <uint64_t>(data[at[0]] & 127) << shift
        at[0] += 1
        if data[at[0] - 1] < 128:
            return True
        shift += 7
    return False


cdef inline bint field(
    const uint8_t *data, int64_t *at, int64_t end, uint64_t *tag, uint64_t *value
) noexcept nogil:
    cdef uint64_t size, place
    if not varint(data, at, end, tag) or not 8 <= tag[0] < <uint64_t>1 << 32:
        return False
    if tag[0] & 7 == VARINT:
        return varint(data, at, end, value)
    size = 8 if tag[0] & 7 == EIGHT_BYTES else 4
    if tag[0] & 7 == DELIMITED:
        if not varint(data, at, end, &size):
            return False
    elif tag[0] & 7 != EIGHT_BYTES and tag[0] & 7 != FOUR_BYTES:
        return False
    if size > <uint64_t>(end - at[0]):
        return False
    value[0] = at[0] if tag[0] & 7 == DELIMITED else 0
    if tag[0] & 7 != DELIMITED:
        for place in range(size):
            value[0] |= <uint64_t>data[at[0] + place] << 8 * place
    at[0] += size
    return True


cdef Py_ssize_t walk(
    const uint8_t[::1] data, const int64_t[::1] starts, const int64_t[::1] ends,
    int64_t[::1] stops, int64_t[:, ::1] found,
) noexcept nogil:
    """Count the fields, and list as many as `found` has room for."""
    cdef Py_ssize_t row, count = 0
    cdef int64_t at
    cdef uint64_t tag = 0, value = 0
    for row in range(starts.shape[0]):
        at = stops[row] = starts[row]
        if 0 <= at < ends[row] <= data.shape[0]:
            while field(&data[0], &at, ends[row], &tag, &value):
                if count < found.shape[1]:
                    found[OWNER, count], found[TAG, count] = row, tag
                    found[VALUE, count], found[END, count] = <int64_t>value, at
                count += 1
                stops[row] = at
    return count


def list_fields(const uint8_t[::1] data, const int64_t[::1] starts, const int64_t[::1] ends):
    if starts.shape[0] != ends.shape[0]:
        raise ValueError("the columns differ in length")
    stopped = np.empty(starts.shape[0], np.int64)
    cdef int64_t[::1] stops = stopped
    cdef int64_t[:, ::1] found = np.empty((4, 0), np.int64)
    cdef Py_ssize_t count
    with nogil:
        count = walk(data, starts, ends, stops, found)
    found = fields = np.empty((4, count), np.int64)
    with nogil:
        walk(data, starts, ends, stops, found)
    return fields, stopped
