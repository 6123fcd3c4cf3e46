# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Walk a stream of RESP, the values that Redis and its clients send."""

from libc.stdint cimport int64_t
from libc.string cimport memchr

from tracekit.formats.pcap import limits

cdef enum:
    # The start of a value that holds a command's name, CLIENT REPLY's mode or an error's code.
    HEAD_BYTES = 64
    # Redis's strings end at 512 MB by default, and its counts at 2**32.
    MOST_DIGITS = 11

# Counts add up, and must not overflow.
cdef int64_t ENDLESS = 1LL << 62


cdef class Values:
    cdef public object start
    cdef readonly int64_t start_at
    cdef readonly bytes head
    cdef object on_value, on_lost, resumes
    cdef bint has_inline, is_lost
    # The bytes of a string, and the values, that are still to come.
    cdef int64_t left, due
    # The start of a line that the last piece did not finish.
    cdef bytes line

    def __init__(self, on_value, on_lost, resumes, bint has_inline):
        self.on_value, self.on_lost, self.resumes = on_value, on_lost, resumes
        self.has_inline = has_inline
        self.skip(0)

    @property
    def unwanted(self):
        return self.left if len(self.head) >= HEAD_BYTES else 0

    def skip(self, int64_t count):
        self.start, self.head, self.line = None, b"", b""
        self.left, self.due, self.is_lost = count, 0, False

    def stop(self):
        self.skip(ENDLESS)
        self.on_value = self.on_lost = self.resumes = None

    def take(self, piece):
        cdef bytes data = piece.data
        cdef int64_t at = 0, length = piece.length
        if self.is_lost:
            if not self.resumes(piece):
                return self.on_lost(piece)
            self.skip(0)
        if 0 < len(self.head) < HEAD_BYTES:
            self.head += head_at(data, 0, length)
        while at < length:
            if not (self.left or self.due):
                self.start, self.start_at, self.due = piece, at, 1
                self.head = head_at(data, at, length)
            at = self.walk(data, at, length)
            if at < 0:
                self.is_lost = True
                return self.on_lost(piece)
            if not (self.left or self.due):
                head, self.head = self.head, b""
                self.on_value(head, piece)

    cdef int64_t walk(self, bytes data, int64_t at, int64_t length) except -2:
        """Go to the end of the value or of the piece, and return that place; or -1 if lost."""
        cdef const char *text = data
        cdef const char *found
        cdef int64_t size = len(data), end, skipped
        at, self.left = at + self.left, 0
        while self.due and at < length:
            found = <const char *>memchr(text + at, b"\n", size - at) if at < size else NULL
            if not found:
                self.line += data[at:]
                return length if size == length and len(self.line) <= limits.MAX_HEAD_BYTES else -1
            end = found - text + 1
            if self.line:
                line, self.line = self.line + data[at:end], b""
                skipped = self.read_line(line, len(line))
            else:
                skipped = self.read_line(text + at, end - at)
            if skipped < 0:
                return -1
            at = end + skipped
        self.left = max(at - length, 0)
        return min(at, length)

    cdef int64_t read_line(self, const char *line, int64_t size) noexcept:
        """Count one value. Return the bytes of it that follow the line, or -1 if it is none."""
        cdef char kind = line[0]
        cdef int64_t count = 0, index
        self.due -= 1
        if kind not in b"$!=*~>%|":
            return 0 if kind in b"+-:_#,(" or self.has_inline and not self.due else -1
        if size == 5 and line[1] == b"-" and line[2] == b"1":
            return 0
        if not 0 < size - 3 <= MOST_DIGITS or self.due > ENDLESS:
            return -1
        for index in range(1, size - 2):
            if not b"0" <= line[index] <= b"9":
                return -1
            count = 10 * count + line[index] - ord("0")
        if kind in b"$!=":
            return count + 2
        # Maps and attributes hold pairs, and attributes come before the value that was due.
        self.due += count * (2 if kind in b"%|" else 1) + (kind == b"|")
        return 0


cdef bytes head_at(bytes data, int64_t at, int64_t length):
    """Spaces stand for the bytes that were not captured."""
    cdef bytes head = data[at : at + HEAD_BYTES]
    return head if len(data) == length else head.ljust(min(length - at, HEAD_BYTES))
