# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False
"""Put both directions of a TCP connection in order, and hand them to the reader of its protocol."""

from heapq import heappop, heappush

from libc.stdint cimport int32_t, int64_t, uint8_t

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import problems

cdef enum:
    # The columns of `segments`, in the order of `segments.Segment`.
    SIDE, SEQ, ACK, OPENS, IS_SYN, IS_FIN, IS_RESET, LENGTH, START, CAPTURED, TIME, FRAME, COLUMNS

cdef int64_t UNKNOWN = -1, ANY_UNTIL_OPENING = -1
UNTIL_OPENING = ANY_UNTIL_OPENING


cdef inline int32_t distance(int64_t later, int64_t earlier) noexcept:
    """Subtract sequence numbers, which wrap."""
    return <int32_t>(later - earlier)


cdef class Piece:
    cdef readonly int64_t seq, length, first_time, last_time, frame, ack, opens
    cdef readonly bytes data

    def identity(self, int64_t at=0):
        return ((self.seq + at) & 0xFFFFFFFFLL) << 31 | self.ack & 0x7FFFFFFF


cdef class Stream:
    """One direction. `due` is the next sequence number, and does not wrap."""

    cdef int64_t due, acked, time, syn, fin, held_bytes
    cdef list held

    def __cinit__(self):
        self.due = self.acked = self.syn = self.fin = UNKNOWN
        self.held = []

    cdef bint is_next(self, Piece piece):
        """Pass a piece that is due, and hold any other."""
        if self.due == UNKNOWN:
            self.due = piece.seq
        cdef int64_t ahead = distance(piece.seq, self.due)
        if not (ahead or self.held):
            self.due += piece.length
            self.time = piece.last_time
            return True
        if ahead + piece.length > 0:
            heappush(self.held, (self.due + ahead, piece.frame, piece))
            self.held_bytes += len(piece.data)
        return False

    cdef void acknowledge(self, int64_t ack) noexcept:
        if ack != UNKNOWN:
            self.acked = ack
            if self.due == UNKNOWN:
                self.due = ack

    cdef Piece release(self, bint everything):
        """Return the next held piece, one for the bytes missed before it, or None to wait."""
        cdef int64_t seq, repeated
        cdef Piece piece
        while self.held:
            seq, _, piece = self.held[0]
            if seq > self.due:
                return self.gap(seq) if everything or self.is_hopeless(seq) else None
            heappop(self.held)
            self.held_bytes -= len(piece.data)
            repeated = self.due - seq
            if repeated < piece.length:
                if repeated:
                    piece.seq, piece.length = self.due, piece.length - repeated
                    piece.data, piece.opens = piece.data[repeated:], 0
                # A piece that came early was of no use until the bytes before it came.
                self.time = piece.last_time = max(self.time, piece.last_time)
                self.due += piece.length
                return piece
        return None

    cdef bint is_hopeless(self, int64_t seq):
        """Bytes were missed, and are not just late, if the other side has acknowledged them."""
        if self.held_bytes > limits.MAX_HELD_BYTES or len(self.held) > limits.MAX_HELD_PIECES:
            return True
        return self.acked != UNKNOWN and distance(self.acked, seq) >= 0

    cdef Piece gap(self, int64_t end):
        cdef Piece piece = Piece.__new__(Piece)
        piece.seq, piece.length, piece.data, piece.ack = self.due, end - self.due, b"", UNKNOWN
        piece.first_time = piece.last_time = self.time
        self.due = end
        return piece

    cdef bint is_over(self) noexcept:
        return self.fin != UNKNOWN and (self.due == UNKNOWN or distance(self.due, self.fin) >= 0)


cdef class Connection:
    cdef readonly object conversation
    cdef object routes, rows, readers
    cdef tuple streams

    def __init__(self, routes, rows, readers):
        self.routes, self.rows, self.readers = routes, rows, readers
        self.streams = Stream(), Stream()

    def add(self, const uint8_t[::1] data, const int64_t[:, ::1] segments, bint swapped):
        cdef Py_ssize_t row = 0
        cdef int side
        cdef Stream other
        if segments.shape[1] != COLUMNS:
            raise ValueError("the segments have other columns")
        while row < segments.shape[0]:
            side = (segments[row, SIDE] != 0) ^ swapped
            if segments[row, IS_RESET]:
                self.close(True)
                row += 1
                continue
            if segments[row, IS_SYN]:
                self.begin(side, segments[row, SEQ], segments[row, ACK] != UNKNOWN)
            if self.conversation is not None:
                other = self.streams[1 - side]
                other.acknowledge(segments[row, ACK])
                self.drain(1 - side, False)
            row = self.add_piece(side, data, segments, row)
            if (<Stream>self.streams[0]).is_over() and (<Stream>self.streams[1]).is_over():
                self.close()

    cpdef close(self, bint reset=False):
        cdef int side
        for side in range(2):
            self.drain(side, True)
            reset |= (<Stream>self.streams[side]).fin != UNKNOWN
        talk, self.conversation, self.streams = self.conversation, None, (Stream(), Stream())
        return 0 if talk is None else talk.close(reset)

    cdef begin(self, int side, int64_t seq, bint is_answer):
        cdef Stream stream = self.streams[side]
        if not (is_answer or stream.syn == stream.due == seq):
            self.close(True)
            stream = self.streams[side]
        stream.syn = seq
        if stream.due == UNKNOWN:
            stream.due = seq

    cdef Py_ssize_t add_piece(
        self, int side, const uint8_t[::1] data, const int64_t[:, ::1] segments, Py_ssize_t row
    ) except -1:
        """Make a piece of a segment and of those after it that need not be seen either."""
        cdef Stream stream = self.streams[side]
        cdef Piece piece = Piece.__new__(Piece)
        cdef const int64_t *first = &segments[row, 0]
        cdef int64_t unseen = -2
        if not 0 <= first[CAPTURED] <= data.shape[0] - first[START] or first[START] < 0:
            raise ValueError("a segment lies outside the data")
        piece.seq, piece.ack, piece.opens = first[SEQ], first[ACK], first[OPENS]
        piece.length, piece.first_time, piece.frame = first[LENGTH], first[TIME], first[FRAME]
        piece.data = (<const char *>&data[0] + first[START])[: first[CAPTURED]]
        while row + 1 < segments.shape[0] and continues(piece, &segments[row, 0]):
            if unseen < ANY_UNTIL_OPENING:
                unseen = self.unseen(side, piece)
            if unseen != ANY_UNTIL_OPENING and piece.length + segments[row + 1, LENGTH] > unseen:
                break
            if unseen == ANY_UNTIL_OPENING and segments[row + 1, OPENS]:
                break
            row += 1
            piece.length += segments[row, LENGTH]
        piece.last_time = segments[row, TIME]
        if first[IS_FIN]:
            stream.fin = piece.seq + piece.length
        if piece.length and (self.conversation is not None or piece.opens or stream.syn != UNKNOWN):
            if stream.is_next(piece):
                self.deliver(side, piece)
            else:
                self.drain(side, False)
        return row + 1

    cdef int64_t unseen(self, int side, Piece piece) except -2:
        """Tell how many bytes, from the piece's first on, the reader has no use for."""
        cdef Stream stream = self.streams[side]
        cdef int64_t ahead = 0 if stream.due == UNKNOWN else distance(piece.seq, stream.due)
        cdef int64_t unwanted = ANY_UNTIL_OPENING
        if self.conversation is not None:
            unwanted = self.conversation.unwanted(side)
        if unwanted != ANY_UNTIL_OPENING:
            return max(unwanted - ahead, 0)
        # Bytes that are early may turn out to belong to a head.
        return 0 if piece.opens or ahead > 0 else ANY_UNTIL_OPENING

    cdef drain(self, int side, bint everything):
        cdef Stream stream = self.streams[side]
        while stream.held and (piece := stream.release(everything)) is not None:
            self.deliver(side, piece)

    cdef deliver(self, int side, Piece piece):
        talk = self.conversation
        reader = self.readers[piece.opens] if piece.opens else type(talk)
        # After an upgrade or a CONNECT, another protocol takes over.
        if reader is not type(talk) and (talk is None or talk.unwanted(side) == ANY_UNTIL_OPENING):
            if talk is not None:
                talk.close(True)
            talk = self.conversation = reader(self.routes, self.rows)
            (<Stream>self.streams[1 - side]).acknowledge(piece.ack)
        if talk is not None:
            if not piece.frame:
                self.rows.problems[problems.GAPS] += 1
            talk.take(side, piece)


cdef inline bint continues(Piece piece, const int64_t *last) noexcept:
    """Tell whether the segment after `last` is plain data that follows on from the piece."""
    cdef const int64_t *following = last + COLUMNS
    return (
        following[SIDE] == last[SIDE]
        and not distance(following[SEQ], piece.seq + piece.length)
        and not (last[IS_FIN] or following[IS_SYN] or following[IS_FIN] or following[IS_RESET])
    )
