# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""HPACK, for a reader that may have missed the start of a connection or of any block.

hpack's own decoder refuses both, and decodes cookies and credentials too. This one uses its
tables, and decodes only the values that are wanted.
"""

from collections import deque

from hpack import huffman_table
from hpack.table import HeaderTable

from libc.stdint cimport int64_t, uint8_t

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages.http1 import OTHER_ID_HEADERS

cdef enum:
    # A field's first byte tells its form, and leaves the rest of its bits for a number.
    INDEXED = 0x80, ADDED = 0x40, RESIZED = 0x20, IS_HUFFMAN = 0x80
    # RFC 7541's default table holds 4,096 bytes, and an entry counts as at least 32.
    DEFAULT_ENTRIES = 128, ENTRY_BYTES = 32
    # nginx's limit on a request line. A longer value is not read, which also bounds a table.
    LONGEST_VALUE = 8192
    # No wanted name is longer.
    LONGEST_NAME = 32

cdef set WANTED = {
    *(b":method", b":scheme", b":path", b":authority", b":status", b"host", b"content-type"),
    *(b"grpc-status", b"traceparent", *OTHER_ID_HEADERS),
}
# A field that is not wanted, or was sent before the capture.
cdef tuple OTHER = (b"", b"")
cdef list STATIC = [OTHER, *(f if f[0] in WANTED else OTHER for f in HeaderTable.STATIC_TABLE)]

# For each state and the next four bits: the next state, its flags, and any byte to emit.
cdef uint8_t[4096][3] STEPS = huffman_table.HUFFMAN_TABLE
cdef int FAILS = huffman_table.HUFFMAN_FAIL, EMITS = huffman_table.HUFFMAN_EMIT_SYMBOL

cdef struct Cursor:
    const uint8_t *at
    const uint8_t *end


cdef class HeaderBlocks:
    cdef object table

    def __init__(self):
        self.table = deque(maxlen=DEFAULT_ENTRIES)

    def forget(self):
        self.table.clear()

    def decode(self, bytes block not None):
        cdef dict fields = {}
        cdef Cursor rest = Cursor(block, <const uint8_t *>block + len(block))
        try:
            while rest.at < rest.end:
                self.read_field(&rest, fields)
        except ValueError:
            self.forget()
        return fields

    cdef read_field(self, Cursor *rest, dict fields):
        cdef tuple field
        cdef uint8_t first = rest.at[0]
        if first & INDEXED:
            field = self.entry(read_integer(rest, 7))
        elif first & ADDED:
            field = self.read_literal(rest, read_integer(rest, 6))
            self.table.appendleft(field)
        elif first & RESIZED:
            entries = min(read_integer(rest, 5) // ENTRY_BYTES, limits.MAX_HEADER_TABLE_ENTRIES)
            if entries > self.table.maxlen:
                self.table = deque(self.table, entries)
            return
        else:
            field = self.read_literal(rest, read_integer(rest, 4))
        fields[field[0]] = field[1]

    cdef tuple entry(self, int64_t index):
        if index < len(STATIC):
            return STATIC[index]
        index -= len(STATIC)
        return self.table[index] if index < len(self.table) else OTHER

    cdef tuple read_literal(self, Cursor *rest, int64_t index):
        name = self.entry(index)[0] if index else read_string(rest, LONGEST_NAME)
        value = read_string(rest, LONGEST_VALUE if name in WANTED else 0)
        return (name, value) if name in WANTED else OTHER


cdef int64_t read_integer(Cursor *rest, int bits) except -1:
    cdef int64_t value = rest.at[0] & (1 << bits) - 1
    cdef bint has_more = value == (1 << bits) - 1
    cdef int shift = 0
    rest.at += 1
    while has_more:
        if rest.at == rest.end or shift > 28:
            raise ValueError("an integer is cut off or too long")
        value += <int64_t>(rest.at[0] & 0x7F) << shift
        has_more, shift = rest.at[0] & 0x80, shift + 7
        rest.at += 1
    return value


cdef bytes read_string(Cursor *rest, int64_t longest):
    """Return a string, or nothing if it is longer than wanted."""
    if rest.at == rest.end:
        raise ValueError("a string is missing")
    cdef bint is_huffman = rest.at[0] & IS_HUFFMAN
    cdef int64_t length = read_integer(rest, 7)
    cdef const uint8_t *start = rest.at
    if length > rest.end - start:
        raise ValueError("a string is cut off")
    rest.at += length
    if length > longest:
        return b""
    return unhuffed(start, length) if is_huffman else (<const char *>start)[:length]


cdef bytes unhuffed(const uint8_t *codes, int64_t length):
    cdef char[2 * LONGEST_VALUE] text
    cdef int64_t nibble, size = 0
    cdef int state = 0
    cdef uint8_t *step
    for nibble in range(2 * length):
        step = STEPS[16 * state + (codes[nibble >> 1] >> (0 if nibble & 1 else 4) & 15)]
        if step[1] & FAILS:
            raise ValueError("a string is not Huffman code")
        if step[1] & EMITS:
            text[size] = step[2]
            size += 1
        state = step[0]
    return text[:size]
