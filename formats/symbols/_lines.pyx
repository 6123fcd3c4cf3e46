# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Cut the lines of a symbol listing into their fields."""

import numpy as np

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memchr

cdef int[256] DIGITS = [
    int(chr(byte), 16) if chr(byte) in "0123456789abcdefABCDEF" else -1 for byte in range(256)
]


cdef inline bint is_blank(uint8_t byte) noexcept nogil:
    return byte == c' ' or byte == c'\t' or byte == c'\r'


cdef inline uint8_t *skip_blanks(uint8_t *at) noexcept nogil:
    while is_blank(at[0]):
        at += 1
    return at


cdef inline uint8_t *read_hex(uint8_t *at, uint64_t *out) noexcept nogil:
    """Return where the next field starts, or NULL unless this one is a 64-bit number."""
    cdef uint64_t value = 0
    if at[0] == c'0' and at[1] == c'x':
        at += 2
    cdef uint8_t *first = at
    while DIGITS[at[0]] >= 0:
        value = value << 4 | DIGITS[at[0]]
        at += 1
    out[0] = value
    return skip_blanks(at) if 0 < at - first <= 16 and is_blank(at[0]) else NULL


cdef inline uint8_t *read_letter(uint8_t *at, uint64_t *out) noexcept nogil:
    out[0] = at[0]
    return skip_blanks(at + 1) if at[0] and is_blank(at[1]) else NULL


cdef inline uint8_t *cut_owner(uint8_t *name, uint8_t *end) noexcept nogil:
    """End a name that has ` [owner]` after it. Return the owner, or `end` if there is none."""
    if (end - 1)[0] != c']':
        return end
    while name < end and not is_blank(name[0]):
        name += 1
    if name == end:
        return end
    name[0] = 0
    return skip_blanks(name + 1)


def split_lines(uint8_t[::1] text, bint sized):
    cdef Py_ssize_t size = text.shape[0], count = 0
    if size == 0 or text[size - 1] != c'\n':
        raise ValueError("the text does not end with a newline")
    # The shortest line is `0 T a` and its newline. Pages that are never written cost nothing.
    numbers_array = np.empty((2, size // 6 + 1), np.uint64)
    places_array = np.empty((3, size // 6 + 1), np.int64)
    cdef uint64_t[:, ::1] numbers = numbers_array
    cdef int64_t[:, ::1] places = places_array
    cdef uint8_t *base = &text[0]
    cdef uint8_t *following = base
    cdef uint8_t *at
    cdef uint8_t *end
    cdef uint8_t *owner
    with nogil:
        while following < base + size:
            at = following
            end = <uint8_t *>memchr(at, c'\n', base + size - at)
            following = end + 1
            while end > at and is_blank((end - 1)[0]):
                end -= 1
            # This zero stops every scan of the line.
            end[0] = 0
            at = read_hex(skip_blanks(at), &numbers[0, count])
            if at and sized:
                at = read_hex(at, &numbers[1, count])
            elif at:
                at = read_letter(at, &numbers[1, count])
            if at:
                owner = end if sized else cut_owner(at, end)
                places[0, count] = at - base
                places[1, count] = owner - base
                places[2, count] = end - owner
                count += 1
    return (*numbers_array[:, :count], *places_array[:, :count])
