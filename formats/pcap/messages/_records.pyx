# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, nonecheck=True
"""Walk a stream of records whose headers give their lengths."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy

from tracekit.formats.pcap.messages._conversation cimport Piece

cdef enum:
    C_PASS = -1, C_IGNORE = -2, C_INVALID = -3

PASS, IGNORE, INVALID = C_PASS, C_IGNORE, C_INVALID


cdef class Framing:
    def __init__(self, layout, wanted, others, largest, counts_itself=False, little_endian=False):
        places, at = {}, 0
        for field in layout.subcons:
            places[field.name] = at, field
            at += field.sizeof()
        if at > LONGEST_HEADER:
            raise ValueError("the header is too long")
        self.length_at, length = places["length"]
        self.length_size = length.sizeof()
        self.little_endian = little_endian
        self.kind_at = places["kind"][0] if "kind" in places else 0
        # A kind that ends the layout is the first byte of a record's content, if it has any.
        self.header_size = at - (self.kind_at == at - 1)
        self.uncounted = self.length_at if counts_itself else self.header_size
        self.largest = largest
        for kind in range(256):
            self.wanted[kind] = wanted.get(kind, others)

    cdef int64_t size_in(self, const uint8_t *header) noexcept:
        cdef int64_t length = 0
        cdef int index
        for index in range(self.length_size):
            if self.little_endian:
                index = self.length_size - 1 - index
            length = length << 8 | header[self.length_at + index]
        return length + self.uncounted

    def headers(self, bytes data not None):
        cdef const uint8_t *text = data
        cdef int64_t at = 0, size
        while at + max(self.header_size, self.kind_at + 1) <= len(data):
            size = self.size_in(text + at)
            yield at, size, text[at + self.kind_at]
            at += max(size, self.header_size)


cdef class Records:
    def __init__(self, Framing framing not None, on_record, on_lost, resumes):
        self.framing = framing
        self.on_record, self.on_lost, self.resumes = on_record, on_lost, resumes

    @property
    def unwanted(self):
        return 0 if self.missing else self.left

    cpdef skip(self, int64_t count):
        self.left, self.missing, self.known = count, 0, 0
        self.kept, self.start, self.is_lost = None, None, False

    cpdef stop(self):
        self.skip(1LL << 62)
        self.on_record = self.on_lost = self.resumes = None

    cpdef take(self, Piece piece):
        cdef bytes data = piece.data
        cdef int64_t at = 0, length = piece.length, passed, wanted
        if self.is_lost:
            if not (data and self.resumes(piece)):
                return self.on_lost(piece)
            self.skip(0)
        while at < length:
            if not self.left:
                if not self.read_header(piece, data, &at):
                    if at < length or self.is_lost:
                        self.is_lost = True
                        self.on_lost(piece)
                    return
            passed = min(self.left, length - at)
            if wanted := min(self.missing, passed):
                self.kept += data[at : at + wanted]
                self.missing = self.missing - wanted if at + wanted <= len(data) else 0
            at += passed
            self.left -= passed
            if not self.left and self.kept is not None:
                record, self.kept = self.kept, None
                self.on_record(record, piece)

    cdef bint fill(self, int64_t size, bytes data, int64_t *at) noexcept:
        cdef int64_t count = min(size - self.known, len(data) - at[0])
        if count > 0:
            memcpy(self.header + self.known, <const char *>data + at[0], count)
            self.known += count
            at[0] += count
        return self.known >= size

    cdef bint read_header(self, Piece piece, bytes data, int64_t *at) except -1:
        """Return whether it is whole and sound."""
        cdef Framing framing = self.framing
        if not self.known:
            self.first, self.first_at = piece, at[0]
        if not self.fill(framing.header_size, data, at):
            return False
        cdef int64_t size = framing.size_in(self.header)
        if size > framing.kind_at and not self.fill(framing.kind_at + 1, data, at):
            return False
        cdef int64_t wanted = framing.wanted[
            self.header[framing.kind_at] if self.known > framing.kind_at else 0
        ]
        if wanted == C_INVALID or not framing.header_size <= size <= framing.largest:
            self.is_lost = True
            return False
        if wanted != C_IGNORE and self.start is None:
            self.start, self.start_at = self.first, self.first_at
        if wanted >= 0:
            self.kept = (<const char *>self.header)[: self.known]
            self.missing = max(min(wanted, size) - self.known, 0)
        self.previous_size, self.size = self.size, size
        self.left, self.known = size - self.known, 0
        return True
