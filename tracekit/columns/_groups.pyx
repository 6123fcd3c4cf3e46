# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Hashing, numbering, sorting and searching rows by group, each in one pass."""

import numpy as np

from libc.stdint cimport int8_t, int16_t, int32_t, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

ctypedef fused integer:
    int8_t
    int16_t
    int32_t
    int64_t
    uint32_t
    uint64_t

ctypedef fused word:
    int32_t
    int64_t

cdef extern from *:
    void __builtin_prefetch(const void *address) nogil

cdef enum:
    # A large table misses the cache, so each slot is asked of memory this many rows before its turn.
    PREFETCH_ROWS = 12
    HINTS = 256

cdef uint64_t MULTIPLIER = 0x9E3779B97F4A7C15


cdef inline uint64_t scrambled(uint64_t bits) noexcept nogil:
    bits *= MULTIPLIER
    bits = (bits ^ bits >> 32) * MULTIPLIER
    return bits ^ bits >> 29


def mix(uint64_t[::1] hashes, const integer[::1] column):
    if hashes.shape[0] != column.shape[0]:
        raise ValueError("the columns differ in length")
    cdef Py_ssize_t row
    with nogil:
        for row in range(hashes.shape[0]):
            hashes[row] = scrambled(hashes[row] + MULTIPLIER + <uint64_t>column[row])


def hash_ranges(const uint8_t[::1] data, const int64_t[::1] bounds):
    result = np.empty(bounds.shape[0] - 1, np.uint64)
    cdef uint64_t[::1] hashes = result
    cdef Py_ssize_t row
    cdef int64_t at, end
    cdef uint64_t state, word
    with nogil:
        for row in range(hashes.shape[0]):
            at, end = bounds[row], bounds[row + 1]
            if not 0 <= at <= end <= data.shape[0]:
                raise ValueError("a range lies outside the data")
            state = scrambled(end - at)
            while at < end:
                if end - at >= 8:
                    memcpy(&word, &data[at], 8)
                else:
                    word = 0
                    memcpy(&word, &data[at], end - at)
                state = scrambled(state + MULTIPLIER + word)
                at += 8
            hashes[row] = state
    return result


cdef inline uint64_t slot_for(
    uint64_t key, const uint64_t *keys, const uint32_t *slots, uint64_t mask
) noexcept nogil:
    cdef uint64_t slot = scrambled(key) & mask
    while slots[slot] and keys[slots[slot] - 1] != key:
        slot = (slot + 1) & mask
    return slot


def number(const uint64_t[::1] keys):
    cdef Py_ssize_t row, count = 0, rows = keys.shape[0]
    cdef uint64_t slot, mask = (<uint64_t>2 << int(rows).bit_length()) - 1
    numbers, firsts = np.empty(rows, np.int64), np.empty(rows, np.int64)
    cdef int64_t[::1] ids = numbers, first_rows = firsts
    # Open addressing. A slot holds one more than the first row of its key, or 0 while it is free.
    cdef uint32_t[::1] slots = np.zeros(mask + 1, np.uint32)
    with nogil:
        for row in range(rows):
            if row + PREFETCH_ROWS < rows:
                __builtin_prefetch(&slots[scrambled(keys[row + PREFETCH_ROWS]) & mask])
            slot = slot_for(keys[row], &keys[0], &slots[0], mask)
            if slots[slot]:
                ids[row] = ids[slots[slot] - 1]
            else:
                slots[slot], ids[row], first_rows[count] = row + 1, count, row
                count += 1
    return numbers, firsts[:count]


def first_rows(const uint64_t[::1] keys, const uint64_t[::1] among):
    cdef Py_ssize_t row
    cdef uint64_t slot, mask = (<uint64_t>4 << max(int(among.shape[0]).bit_length(), 8)) - 1
    result = np.empty(keys.shape[0], np.int64)
    cdef int64_t[::1] found = result
    # As in `number`, but so empty that a key that is absent seldom meets another.
    cdef uint32_t[::1] slots = np.zeros(mask + 1, np.uint32)
    with nogil:
        for row in range(among.shape[0]):
            if row + PREFETCH_ROWS < among.shape[0]:
                __builtin_prefetch(&slots[scrambled(among[row + PREFETCH_ROWS]) & mask])
            slot = slot_for(among[row], &among[0], &slots[0], mask)
            slots[slot] = slots[slot] or row + 1
        for row in range(keys.shape[0]):
            if row + PREFETCH_ROWS < keys.shape[0]:
                __builtin_prefetch(&slots[scrambled(keys[row + PREFETCH_ROWS]) & mask])
            found[row] = <int64_t>slots[slot_for(keys[row], &among[0], &slots[0], mask)] - 1
    return result


def order_by(const word[::1] groups):
    sizes = np.bincount(groups)
    result = np.empty(groups.shape[0], np.int64)
    cdef int64_t[::1] order = result, free = np.cumsum(sizes) - sizes
    cdef Py_ssize_t row
    with nogil:
        for row in range(groups.shape[0]):
            order[free[groups[row]]] = row
            free[groups[row]] += 1
    return result


def running_max(const int64_t[::1] groups, const int64_t[::1] values):
    if groups.shape[0] != values.shape[0]:
        raise ValueError("the columns differ in length")
    result = np.array(values)
    cdef int64_t[::1] highest = result
    cdef Py_ssize_t row
    with nogil:
        for row in range(1, groups.shape[0]):
            if groups[row] == groups[row - 1]:
                highest[row] = max(highest[row], highest[row - 1])
    return result


cdef inline int64_t root_of(int64_t *parents, int64_t row) noexcept nogil:
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


def connect(Py_ssize_t count, const int64_t[::1] ones, const int64_t[::1] others):
    if ones.shape[0] != others.shape[0]:
        raise ValueError("the columns differ in length")
    result = np.arange(count, dtype=np.int64)
    cdef int64_t[::1] parents = result
    cdef Py_ssize_t link, row
    cdef int64_t one, other
    with nogil:
        for link in range(ones.shape[0]):
            if not (0 <= ones[link] < count and 0 <= others[link] < count):
                raise IndexError("a link names no row")
            one, other = root_of(&parents[0], ones[link]), root_of(&parents[0], others[link])
            parents[max(one, other)] = min(one, other)
        for row in range(count):
            parents[row] = parents[parents[row]]
    return result


cdef inline uint64_t slot_of(int32_t group, int64_t value, int bits) noexcept nogil:
    return ((<uint64_t>value * MULTIPLIER + <uint64_t>group) * MULTIPLIER) >> (64 - bits)


def split(int32_t[::1] groups, const word[::1] values):
    cdef Py_ssize_t row = 0, rows = values.shape[0]
    if groups.shape[0] != rows:
        raise ValueError("the columns differ in length")
    first_rows = np.empty(rows, np.int64)
    cdef int64_t[::1] firsts = first_rows
    cdef int32_t[::1] parents = np.empty(rows, np.int32)
    cdef int64_t[::1] keys = np.empty(rows, np.int64)
    cdef int64_t key
    cdef int32_t[::1] slots  # Open addressing; -1 is free. Never more than half full.
    cdef int32_t found, count = 0
    cdef int bits = 6
    cdef uint64_t slot, mask
    while row < rows:
        bits += 4
        mask = (<uint64_t>1 << bits) - 1
        slots = np.full(mask + 1, -1, np.int32)
        with nogil:
            for found in range(count):
                slot = slot_of(parents[found], keys[found], bits)
                while slots[slot] >= 0:
                    slot = (slot + 1) & mask
                slots[slot] = found
            while row < rows and <uint64_t>count <= mask >> 1:
                key = values[row]
                slot = slot_of(groups[row], key, bits)
                while True:
                    found = slots[slot]
                    if found < 0:
                        found = slots[slot] = count
                        firsts[count] = row
                        parents[count] = groups[row]
                        keys[count] = key
                        count += 1
                        break
                    if parents[found] == groups[row] and keys[found] == key:
                        break
                    slot = (slot + 1) & mask
                groups[row] = found
                row += 1
    return first_rows[:count].copy()


def renumber(int32_t[::1] keys, Py_ssize_t span):
    cdef Py_ssize_t row, count = 0
    first_rows = np.empty(min(span, keys.shape[0]), np.int64)
    cdef int64_t[::1] firsts = first_rows
    cdef int32_t[::1] numbers = np.full(span, -1, np.int32)
    with nogil:
        for row in range(keys.shape[0]):
            if not 0 <= keys[row] < span:
                raise ValueError("a key lies outside its span")
            if numbers[keys[row]] < 0:
                numbers[keys[row]], firsts[count] = count, row
                count += 1
            keys[row] = numbers[keys[row]]
    return first_rows[:count].copy()


cdef struct Entries:
    const int64_t *keys
    const int64_t *times
    Py_ssize_t count


def latest(
    const int64_t[::1] known_keys, const int64_t[::1] known_times,
    const int64_t[::1] keys, const int64_t[::1] times,
):
    if known_keys.shape[0] != known_times.shape[0] or keys.shape[0] != times.shape[0]:
        raise ValueError("keys and times differ in length")
    result = np.empty(keys.shape[0], np.int32)
    cdef int32_t[::1] found = result
    cdef Entries known = Entries(&known_keys[0], &known_times[0], known_keys.shape[0])
    cdef Py_ssize_t row, low = 0
    cdef int64_t key, time
    # `low` counts the entries up to (key, time). It is mostly what it was when the key last came.
    cdef Py_ssize_t[HINTS] hints
    memset(hints, 0, sizeof(hints))
    with nogil:
        for row in range(keys.shape[0]):
            key, time = keys[row], times[row]
            if is_place(&known, hints[key & HINTS - 1], key, time):
                low = hints[key & HINTS - 1]
            else:
                low = hints[key & HINTS - 1] = place_of(&known, low, key, time)
            found[row] = low - 1 if low > 0 and known.keys[low - 1] == key else -1
    return result


cdef inline Py_ssize_t place_of(
    const Entries *known, Py_ssize_t near, int64_t key, int64_t time
) noexcept nogil:
    """Rows in order are at or just past the place of the row before, which is `near`."""
    cdef Py_ssize_t half, low = 0, left = known.count
    for _ in range(2):
        near += near < known.count and not is_after(known, near, key, time)
    if is_place(known, near, key, time):
        return near
    # Halving takes no branch, which would be mispredicted half of the time.
    while left > 1:
        half = left >> 1
        low += half * (not is_after(known, low + half, key, time))
        left -= half
    return low + (not is_after(known, low, key, time))


cdef inline bint is_place(
    const Entries *known, Py_ssize_t low, int64_t key, int64_t time
) noexcept nogil:
    return (low == 0 or not is_after(known, low - 1, key, time)) and (
        low == known.count or is_after(known, low, key, time)
    )


cdef inline bint is_after(
    const Entries *known, Py_ssize_t entry, int64_t key, int64_t time
) noexcept nogil:
    return (known.keys[entry] > key) | (known.keys[entry] == key) & (known.times[entry] > time)
