# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, cdivision=True
"""Run a list of steps once for each row, writing protobuf's wire format."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, int64_t, uint8_t, uint64_t
from libc.string cimport memcpy, memmove

import numpy as np

cdef extern from *:
    const bint PY_BIG_ENDIAN
    int __builtin_clzll(unsigned long long value) nogil

cpdef enum Action:
    NOTHING, VARINT32, VARINT64, FIXED32, FIXED64, SIZED, VERBATIM, OPEN, CLOSE

cdef enum:
    PREFIX_BYTES = 16
    VARINT_BYTES = 10
    MAX_DEPTH = 32
    # Room for the worst case is several times too much, so it is made for this many rows at a time.
    BLOCK_ROWS = 2048

MAX_PREFIX = PREFIX_BYTES


cdef struct Step:
    uint8_t prefix[PREFIX_BYTES]
    Action action
    int prefix_size
    int length_at
    int skip
    const uint8_t *present
    const uint8_t *values
    const int64_t *bounds


cdef inline uint8_t *put_varint(uint8_t *out, uint64_t value) noexcept nogil:
    """Write seven bits to a byte, with the top bit set in all but the last. It may touch eight."""
    cdef int size
    if 0x7F < value < <uint64_t>1 << 56 and not PY_BIG_ENDIAN:
        # A loop would mispredict its end. Part the halves, then their halves, and theirs.
        size = <unsigned>(70 - __builtin_clzll(value)) // 7
        value = value & 0xFFFFFFFULL | (value & 0xFFFFFFF0000000ULL) << 4
        value = value & 0x3FFF00003FFFULL | (value & 0xFFFC0000FFFC000ULL) << 2
        value = value & 0x7F007F007F007FULL | (value & 0x3F803F803F803F80ULL) << 1
        value |= 0x80808080808080ULL >> 8 * (8 - size)
        memcpy(out, &value, 8)
        return out + size
    while value > 0x7F:
        out[0] = <uint8_t>value | 0x80
        out += 1
        value >>= 7
    out[0] = <uint8_t>value
    return out + 1


cdef inline uint8_t *close_message(uint8_t *body, uint8_t *out) noexcept nogil:
    """Fill in the one byte kept for the length, and make room if it needs more."""
    cdef uint8_t length[VARINT_BYTES]
    cdef int64_t size = out - body, extra
    if size <= 0x7F:
        (body - 1)[0] = <uint8_t>size
        return out
    extra = put_varint(length, size) - length - 1
    memmove(body + extra, body, size)
    memcpy(body - 1, length, extra + 1)
    return out + extra


cdef inline uint8_t *put_row(
    const Step *step, const Step *end, Py_ssize_t row, uint8_t *out, uint8_t **bodies
) noexcept nogil:
    cdef uint8_t *start
    cdef int64_t size
    while step < end:
        if step.present != NULL and not step.present[row]:
            step += 1 + step.skip
            continue
        start = out
        memcpy(out, step.prefix, PREFIX_BYTES)
        out += step.prefix_size
        if step.action == VARINT32:
            out = put_varint(out, <int64_t>(<const int32_t *>step.values)[row])
        elif step.action == VARINT64:
            out = put_varint(out, (<const uint64_t *>step.values)[row])
        elif step.action == OPEN:
            out += 1
            bodies[0] = out
            bodies += 1
        elif step.action == CLOSE:
            bodies -= 1
            out = close_message(bodies[0], out)
        elif step.action == FIXED64:
            memcpy(out, step.values + 8 * row, 8)
            out += 8
        elif step.action == FIXED32:
            memcpy(out, step.values + 4 * row, 4)
            out += 4
        elif step.action != NOTHING:
            size = step.bounds[row + 1] - step.bounds[row]
            if step.action == SIZED:
                out = put_varint(out, size)
            memcpy(out, step.values + step.bounds[row], size)
            out += size
        if step.length_at:
            start[step.length_at] = <uint8_t>(out - start - step.length_at - 1)
        step += 1
    return out


cdef const uint8_t *address(array, Py_ssize_t least_bytes) except? NULL:
    cdef const uint8_t[::1] view = array.view(np.uint8)
    if view.shape[0] < least_bytes:
        raise ValueError("a column is shorter than the others")
    return &view[0]


cdef prepare(Step *step, source, Py_ssize_t rows):
    cdef bytes prefix = source.prefix
    cdef Py_ssize_t row
    if len(prefix) > PREFIX_BYTES or not 0 <= source.length_at < max(len(prefix), 1):
        raise ValueError("a step's prefix is malformed")
    memcpy(step.prefix, <const char *>prefix, len(prefix))
    step.prefix_size = len(prefix)
    step.action = source.action
    step.length_at = source.length_at
    step.skip = 0
    step.present = NULL
    step.bounds = NULL
    if source.present is not None:
        step.present = address(source.present, rows)
    if step.action in (VARINT32, FIXED32):
        step.values = address(source.values, 4 * rows)
    elif step.action in (VARINT64, FIXED64):
        step.values = address(source.values, 8 * rows)
    elif step.action in (SIZED, VERBATIM):
        step.bounds = <const int64_t *>address(source.bounds, 8 * (rows + 1))
        for row in range(rows):
            if not 0 <= step.bounds[row] <= step.bounds[row + 1]:
                raise ValueError("bounds must ascend")
        step.values = address(source.values, step.bounds[rows])


cdef int64_t most_bytes(
    const Step *steps, Py_ssize_t count, Py_ssize_t first, Py_ssize_t end
) noexcept nogil:
    cdef int64_t most = PREFIX_BYTES
    cdef Py_ssize_t index
    for index in range(count):
        most += (end - first) * (steps[index].prefix_size + VARINT_BYTES)
        if steps[index].bounds != NULL:
            most += steps[index].bounds[end] - steps[index].bounds[first]
    return most


cdef pair_up(Step *steps, Py_ssize_t count):
    """Let an absent message skip to its end."""
    opened = []
    for index in range(count):
        if steps[index].action == OPEN:
            opened.append(index)
            if len(opened) > MAX_DEPTH:
                raise ValueError("messages nest too deeply")
        elif steps[index].action == CLOSE:
            if not opened or steps[index].present != NULL:
                raise ValueError("a message is closed wrongly")
            first = opened.pop()
            steps[<Py_ssize_t>first].skip = index - first


def run(list program, Py_ssize_t rows, int64_t[::1] bounds=None):
    if rows < 0 or bounds is not None and bounds.shape[0] != rows + 1:
        raise ValueError("bounds need one more entry than there are rows")
    cdef Py_ssize_t row, first = 0, end, count = len(program)
    cdef int64_t used = 0, needed, size
    cdef int64_t *starts = NULL if bounds is None else &bounds[0]
    cdef uint8_t[::1] output = np.empty(0, np.uint8)
    cdef uint8_t *bodies[MAX_DEPTH]
    cdef uint8_t *out
    cdef Step *steps = <Step *>PyMem_Malloc(count * sizeof(Step))
    if steps == NULL:
        raise MemoryError
    try:
        for row in range(count):
            prepare(steps + row, program[row], rows)
        pair_up(steps, count)
        with nogil:
            while first < rows:
                end = min(first + BLOCK_ROWS, rows)
                needed = most_bytes(steps, count, first, end)
                if used + needed > output.shape[0]:
                    # A little more than the rows so far foretell, but never past the worst case.
                    size = <int64_t>(1.125 * used * rows / max(first, 1)) + needed
                    size = min(size, used + most_bytes(steps, count, first, rows))
                    with gil:
                        larger = np.empty(size, np.uint8)
                        larger[:used] = output[:used]
                        output = larger
                out = &output[used]
                for row in range(first, end):
                    if starts != NULL:
                        starts[row] = out - &output[0]
                    out = put_row(steps, steps + count, row, out, bodies)
                first, used = end, out - &output[0]
            if starts != NULL:
                starts[rows] = used
        return output.base[:used]
    finally:
        PyMem_Free(steps)
