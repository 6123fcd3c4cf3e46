# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Check JSON objects, and cut them into the text of their members."""

import numpy as np

from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcmp, memcpy, strchr, strlen

cdef enum:
    DEEPEST = 200
    # The largest int64 is a little above ten times this.
    TENTH_OF_LARGEST = 900_000_000_000_000_000


cdef struct Scan:
    const uint8_t *at
    const uint8_t *end
    uint8_t *out
    uint8_t *first_out
    # Where each key and each value of an outermost object ends in the output.
    int32_t *bounds
    Py_ssize_t pieces


cdef inline int peek(Scan *s) noexcept nogil:
    """Skip white space, and return the next byte, or -1 at the end."""
    while s.at < s.end and s.at[0] <= 32 and s.at[0] in b" \n\r\t":
        s.at += 1
    return s.at[0] if s.at < s.end else -1


cdef inline void put(Scan *s, uint8_t byte) noexcept nogil:
    s.out[0] = byte
    s.out += 1


cdef inline bint copy_if(Scan *s, const char *choices) noexcept nogil:
    if s.at == s.end or not s.at[0] or not strchr(choices, s.at[0]):
        return False
    put(s, s.at[0])
    s.at += 1
    return True


cdef inline bint digits(Scan *s) noexcept nogil:
    cdef const uint8_t *first = s.at
    while s.at < s.end and 48 <= s.at[0] <= 57:
        put(s, s.at[0])
        s.at += 1
    return s.at > first


cdef int code_unit(const uint8_t *at, const uint8_t *end) noexcept nogil:
    """Return the value of an escape such as `\\u00e9`, or -1."""
    cdef int place, unit = 0
    if end - at < 6 or at[0] != b"\\" or at[1] != b"u":
        return -1
    for place in range(2, 6):
        if at[place] not in b"0123456789abcdefABCDEF":
            return -1
        unit = unit << 4 | (at[place] & 15) + 9 * (at[place] >> 6)
    return unit


cdef void escape(Scan *s) noexcept nogil:
    """Copy an escape. One beyond ASCII becomes UTF-8, as Perfetto would show it spelt out."""
    cdef int low, tail, point = code_unit(s.at, s.end)
    if point < 0x80:
        put(s, b"\\")
        # Tracers that print their own JSON leave the backslashes of Windows paths bare.
        s.at += point >= 0 or s.end - s.at > 1 and s.at[1] in b'"\\/bfnrt'
        put(s, s.at[0])
        s.at += 1
        return
    s.at += 6
    if 0xD800 <= point < 0xE000:
        low = code_unit(s.at, s.end)
        if point < 0xDC00 <= low < 0xE000:
            point, s.at = 0x10000 + (point - 0xD800 << 10) + low - 0xDC00, s.at + 6
        else:
            point = 0xFFFD
    tail = 1 + (point >= 0x800) + (point >= 0x10000)
    put(s, 0xFF80 >> tail | point >> 6 * tail)
    while tail:
        tail -= 1
        put(s, 0x80 | point >> 6 * tail & 0x3F)


cdef bint string(Scan *s) noexcept nogil:
    cdef uint8_t byte
    if not copy_if(s, '"'):
        return False
    while s.at < s.end:
        byte = s.at[0]
        if byte == b"\\":
            escape(s)
            continue
        put(s, byte if byte >= 32 else 32)
        s.at += 1
        if byte == b'"':
            return True
    return False


cdef bint word(Scan *s, const char *spelling, bint quoted) noexcept nogil:
    cdef Py_ssize_t length = strlen(spelling)
    if s.end - s.at < length or memcmp(s.at, spelling, length):
        return False
    s.out[0] = s.out[length + 1] = b'"'
    memcpy(s.out + quoted, spelling, length)
    s.at += length
    s.out += length + 2 * quoted
    return True


cdef bint number(Scan *s) noexcept nogil:
    copy_if(s, "-")
    if not (copy_if(s, "0") or digits(s)) or copy_if(s, ".") and not digits(s):
        return False
    if not copy_if(s, "eE"):
        return True
    copy_if(s, "+-")
    return digits(s)


cdef inline bint separator(Scan *s, uint8_t byte, int depth) noexcept nogil:
    """Pass `byte`. In an outermost object, it ends a piece and is not copied."""
    if peek(s) != byte:
        return False
    s.at += 1
    if depth:
        put(s, byte)
    elif s.out - s.first_out > s.bounds[s.pieces]:
        s.pieces += 1
        s.bounds[s.pieces] = s.out - s.first_out
    return True


cdef bint value(Scan *s, int depth) noexcept nogil:
    cdef int first = peek(s)
    cdef uint8_t closing = first + 2
    if first == b'"':
        return string(s)
    if 48 <= first <= 57:
        return number(s)
    if first != b"{" and first != b"[":
        return (
            word(s, "null", False) or word(s, "true", False) or word(s, "false", False)
            or word(s, "NaN", True) or word(s, "Infinity", True) or word(s, "-Infinity", True)
            or number(s)
        )
    if depth > DEEPEST:
        return False
    separator(s, first, depth)
    if separator(s, closing, depth):
        return True
    while True:
        if first == b"{" and not (peek(s) == b'"' and string(s) and separator(s, b":", depth)):
            return False
        if not value(s, depth + 1):
            return False
        if not separator(s, b",", depth):
            return separator(s, closing, depth)


def cut_objects(const uint8_t[::1] data):
    cdef Py_ssize_t size = data.shape[0], count = 0, taken = 0
    if size >= 1 << 29:
        raise ValueError("the text is too long")
    # At worst the text doubles, a piece takes two bytes of it, and so does an object.
    text, bounds = np.empty(2 * size + 16, np.uint8), np.zeros(size // 2 + 2, np.int32)
    ends = np.zeros(size // 2 + 2, np.int32)
    cdef uint8_t[::1] out = text
    cdef int32_t[::1] piece_bounds = bounds, object_ends = ends
    cdef const uint8_t *start = &data[0] if size else NULL
    cdef Scan s = Scan(start, start + size, &out[0], &out[0], &piece_bounds[0], 0)
    with nogil:
        while True:
            while peek(&s) == b",":
                s.at += 1
            taken = s.at - start
            if peek(&s) != b"{" or not value(&s, 0):
                break
            count += 1
            object_ends[count] = s.pieces
    pieces = ends[count]
    return text[: bounds[pieces]], bounds[: pieces + 1], ends[: count + 1] // 2, taken, s.at - start


cdef bint read_thousandths(const uint8_t *at, const uint8_t *end, int64_t *result) noexcept nogil:
    cdef int64_t whole = 0, shift = 3, exponent = 0, sign = 1
    cdef bint after_point = False, has_digits = False, exponent_is_negative
    if end - at > 2 and at[0] == b'"':
        at, end = at + 1, end - 1
    if at < end and at[0] == b"-":
        at, sign = at + 1, -1
    while at < end and (48 <= at[0] <= 57 or at[0] == b"." and not after_point):
        if at[0] == b".":
            after_point = True
        elif whole < TENTH_OF_LARGEST:
            whole, shift, has_digits = 10 * whole + at[0] - 48, shift - after_point, True
        else:
            shift += not after_point
        at += 1
    if end - at > 1 and at[0] in b"eE":
        exponent_is_negative = at[1] == b"-"
        at += 2 if at[1] in b"+-" else 1
        while at < end and 48 <= at[0] <= 57 and exponent < 1000:
            exponent, at = 10 * exponent + at[0] - 48, at + 1
        shift += -exponent if exponent_is_negative else exponent
    while shift and whole:
        if shift > 0 and whole >= TENTH_OF_LARGEST:
            return False
        whole = whole * 10 if shift > 0 else (whole + 5 * (shift == -1)) // 10
        shift += -1 if shift > 0 else 1
    result[0] = sign * whole
    return has_digits and at == end


def thousandths(const uint8_t[::1] data, const int64_t[::1] bounds):
    cdef Py_ssize_t row, rows = bounds.shape[0] - 1
    values, valid = np.zeros(rows, np.int64), np.zeros(rows, np.uint8)
    cdef int64_t[::1] numbers = values
    cdef uint8_t[::1] is_number = valid
    with nogil:
        for row in range(rows):
            if 0 <= bounds[row] < bounds[row + 1] <= data.shape[0]:
                is_number[row] = read_thousandths(
                    &data[0] + bounds[row], &data[0] + bounds[row + 1], &numbers[row]
                )
    return values, valid.view(np.bool_)
