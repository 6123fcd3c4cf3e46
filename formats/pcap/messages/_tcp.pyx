# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, nonecheck=True
"""Put both directions of a TCP connection in order, and hand them to the parser of its protocol."""

import re
from heapq import heappop, heappush
from itertools import islice

import numpy as np

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t

from tracekit.formats.pcap.messages._conversation cimport Conversation, Parser, Piece

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import problems
from tracekit.formats.pcap.messages.conversation import Opening
from tracekit.formats.pcap.messages.rows import Route

cdef packed struct Segment:
    # As `segments.SEGMENT` describes it.
    int64_t time, frame, start, seq, ack
    int32_t length, captured
    uint16_t opens
    uint8_t side, flags

cdef extern from *:
    void __builtin_prefetch(const void *address) nogil

cdef enum:
    FIN = 1, SYN = 2, RST = 4
    CACHE_LINE = 64

# Linux, Windows and macOS all choose a client's port from here up.
cdef int64_t FIRST_EPHEMERAL_PORT = 32768, PORTS = 1 << 16, EVERY_PROTOCOL = -1
cdef int64_t UNKNOWN = -1, ANY_UNTIL_OPENING = -1
UNTIL_OPENING = ANY_UNTIL_OPENING

# HAProxy's PROXY protocol: a line of text in version 1, a signature and a length in version 2.
cdef object PROXY = re.compile(
    rb"PROXY (?:TCP[46]|UNKNOWN)[ -~]{0,96}\r\n|\r\n\r\n\0\r\nQUIT\n[\x20\x21].(..)", re.DOTALL
)


cdef inline int32_t distance(int64_t later, int64_t earlier) noexcept:
    """Subtract sequence numbers, which wrap."""
    return <int32_t>(later - earlier)


@cython.final
@cython.no_gc
cdef class Stream:
    """One direction. `due` is the next sequence number, and does not wrap."""

    cdef int64_t due, acked, time, frame, syn, fin, held_bytes
    # A heap, once any piece has come early.
    cdef list held

    def __cinit__(self):
        self.clear()

    cdef void clear(self) noexcept:
        self.due = self.acked = self.syn = self.fin = UNKNOWN
        self.time = self.frame = self.held_bytes = 0
        self.held = None

    cdef bint is_next(self, Piece piece):
        """Pass a piece that is due, and hold any other."""
        if self.due == UNKNOWN:
            self.due = piece.seq
        cdef int64_t ahead = distance(piece.seq, self.due)
        if not (ahead or self.held):
            self.due += piece.length
            self.time, self.frame = piece.last_time, piece.last_frame
            return True
        if ahead + piece.length > 0:
            self.held = self.held or []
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
                    piece.advance(repeated)
                    piece.opens = 0
                # A piece that came early was of no use until the bytes before it came.
                if self.time > piece.last_time:
                    piece.last_time, piece.last_frame = self.time, self.frame
                self.time, self.frame = piece.last_time, piece.last_frame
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
        piece.last_frame = self.frame
        self.due = end
        return piece

    cdef bint is_over(self) noexcept:
        return self.fin != UNKNOWN and (self.due == UNKNOWN or distance(self.due, self.fin) >= 0)

    cdef bint was_missed(self) noexcept:
        """Tell whether the other side acknowledged more than was seen. A FIN counts as one."""
        return self.acked != UNKNOWN and distance(self.acked, self.due) > 1


@cython.final
cdef class Connection:
    """What passes between two ports. Side 0 sends along `route`."""

    cdef tuple route
    cdef object rebuilder, protocol
    cdef Conversation conversation
    cdef Parser parser
    cdef tuple streams
    # The client's side, once there is a conversation; and the side that sent the first SYN.
    cdef int client, opener
    cdef bint was_closed

    def __cinit__(self, tuple route, rebuilder):
        self.route, self.rebuilder, self.opener = route, rebuilder, UNKNOWN
        self.streams = Stream(), Stream()

    cdef add(self, const char *data, const Segment *segment, const Segment *stop, bint swapped):
        cdef int side
        while segment < stop:
            side = (segment.side != 0) ^ swapped
            if segment.flags & RST:
                self.close(True)
                segment += 1
                continue
            if segment.flags & SYN:
                self.begin(side, segment.seq, segment.ack != UNKNOWN)
            if self.parser is not None:
                (<Stream>self.streams[1 - side]).acknowledge(segment.ack)
                self.drain(1 - side, False)
            segment = self.add_piece(side, data, segment, stop)
            if (<Stream>self.streams[0]).is_over() and (<Stream>self.streams[1]).is_over():
                self.close()

    cdef int64_t close(self, bint reset=False) except -1:
        """Get ready for the ports' next connection. Return how many requests have no end."""
        cdef int64_t unfinished = 0
        cdef int side
        for side in range(2):
            self.drain(side, True)
            reset |= (<Stream>self.streams[side]).fin != UNKNOWN
        if self.conversation is not None:
            if self.parser is not None:
                self.conversation.missed_replies = (
                    <Stream>self.streams[1 - self.client]
                ).was_missed()
                unfinished = self.parser.close(reset)
            self.conversation.close()
            self.was_closed = True
        self.conversation = self.parser = self.protocol = None
        self.opener = UNKNOWN
        for side in range(2):
            (<Stream>self.streams[side]).clear()
        return unfinished

    cdef begin(self, int side, int64_t seq, bint is_answer):
        cdef Stream stream = <Stream>self.streams[side]
        if not (is_answer or stream.syn == stream.due == seq):
            self.close(True)
        stream.syn, self.opener, self.was_closed = seq, side ^ is_answer, False
        if stream.due == UNKNOWN:
            stream.due = seq

    cdef const Segment *add_piece(
        self, int side, const char *data, const Segment *first, const Segment *stop
    ) except NULL:
        """Make a piece of a segment and of those after it that need not be seen either."""
        cdef Stream stream = <Stream>self.streams[side]
        cdef Piece piece = Piece.__new__(Piece)
        cdef const Segment *last = first
        cdef int64_t unseen = -2
        piece.seq, piece.ack, piece.opens = first.seq, first.ack, first.opens
        piece.length, piece.first_time, piece.frame = first.length, first.time, first.frame
        piece.data = (data + first.start)[: first.captured]
        while last + 1 < stop and continues(piece, last):
            if unseen < ANY_UNTIL_OPENING:
                unseen = self.unseen(side, piece)
            if unseen != ANY_UNTIL_OPENING and piece.length + last[1].length > unseen:
                break
            if unseen == ANY_UNTIL_OPENING and last[1].opens:
                break
            last += 1
            piece.length += last.length
        piece.last_time, piece.last_frame = last.time, last.frame
        if first.flags & FIN:
            stream.fin = piece.seq + piece.length
        if piece.length and (self.conversation is not None or piece.opens or stream.syn != UNKNOWN):
            if stream.is_next(piece):
                self.deliver(side, piece)
            else:
                self.drain(side, False)
        return last + 1

    cdef int64_t unseen(self, int side, Piece piece) except -2:
        """Tell how many bytes, from the piece's first on, the parser has no use for."""
        cdef Stream stream = <Stream>self.streams[side]
        cdef int64_t ahead = 0 if stream.due == UNKNOWN else distance(piece.seq, stream.due)
        cdef int64_t unwanted = ANY_UNTIL_OPENING
        if self.parser is not None:
            unwanted = self.parser.unwanted(side ^ self.client)
        if unwanted != ANY_UNTIL_OPENING:
            return max(unwanted - ahead, 0)
        # Bytes that are early may turn out to belong to a head.
        return 0 if piece.opens or ahead > 0 else ANY_UNTIL_OPENING

    cdef drain(self, int side, bint everything):
        cdef Stream stream = <Stream>self.streams[side]
        while stream.held and (piece := stream.release(everything)) is not None:
            self.deliver(side, piece)

    cdef deliver(self, int side, Piece piece):
        if piece.opens and (
            self.parser is None
            or not self.conversation.is_recognised
            and self.parser.unwanted(side ^ self.client) == ANY_UNTIL_OPENING
        ):
            self.detect(side, piece)
        if self.parser is None or not piece.length:
            return
        if not piece.frame:
            self.rebuilder.rows.problems[problems.GAPS] += 1
        self.parser.take(side ^ self.client, piece)
        if self.conversation.is_handed_over:
            self.parser.close(True)
            self.parser = self.protocol = None
            if 0 < (at := self.conversation.successor_at) < len(piece.data):
                self.conversation.successor_at = 0
                piece.advance(at)
                piece.opens = EVERY_PROTOCOL
                self.deliver(side, piece)

    cdef detect(self, int side, Piece piece):
        """Start the parser of the protocol that opens with this piece, if there is one."""
        cdef int64_t size, own_port = self.route[2 + side], other_port = self.route[3 - side]
        cdef bint is_known = self.conversation is not None and self.conversation.application
        cdef bint is_client = own_port > other_port or own_port >= FIRST_EPHEMERAL_PORT
        if is_known or self.opener != UNKNOWN:
            is_client = side == (self.client if is_known else self.opener)
        if self.parser is None and (size := proxy_header_size(piece)):
            piece.advance(min(size, piece.length))
            piece.opens = EVERY_PROTOCOL
        opening = tuple.__new__(Opening, (piece, is_client, (own_port, other_port)))
        protocol, sender = opened(self.rebuilder.protocols, opening, piece.opens, is_known)
        # What a server sends after a reset still belongs to the connection that was reset.
        if protocol is None or protocol is self.protocol or (sender and self.was_closed):
            return
        if is_known and side ^ <int>sender != self.client:
            return
        if self.parser is not None:
            self.parser.close(True)
        if not is_known:
            self.client = side ^ <int>sender
            src, dst, src_port, dst_port, network = self.route
            there = tuple.__new__(Route, self.route)
            back = tuple.__new__(Route, (dst, src, dst_port, src_port, network))
            routes = (back, there) if self.client else (there, back)
            self.conversation = Conversation(routes, self.rebuilder.rows)
            self.conversation.saw_start = self.opener != UNKNOWN
        self.conversation.is_handed_over = False
        self.protocol, self.parser = protocol, protocol.parser(self.conversation)
        (<Stream>self.streams[1 - side]).acknowledge(piece.ack)


cdef int64_t proxy_header_size(Piece piece) except -1:
    if not piece.data.startswith((b"PR", b"\r")) or not (header := PROXY.match(piece.data)):
        return 0
    return header.end() + int.from_bytes(header[1] or b"")


cdef tuple opened(tuple protocols, opening, int64_t possible, bint follows):
    """Return the protocol that a piece opens and the side that sent it.

    `follows` tells that another protocol has handed the connection over.
    """
    for protocol in protocols:
        if possible & 1 and (not follows or protocol.can_follow):
            if (sender := protocol.sender(opening)) is not None:
                return protocol, sender
        possible >>= 1
    return None, None


@cython.final
cdef class Connections:
    cdef object rebuilder
    # By the route from its lower port. The one that has been idle longest comes first.
    cdef dict open
    cdef readonly object busy_ports
    cdef int32_t[::1] counts

    def __init__(self, rebuilder):
        self.rebuilder, self.open = rebuilder, {}
        self.counts = self.busy_ports = np.zeros(PORTS, np.int32)

    def add(self, const uint8_t[::1] data, const Segment[::1] segments, groups):
        cdef Connection connection
        cdef Py_ssize_t row = 0, stop
        cdef bint swapped
        cdef const Segment *each
        for stop in range(segments.shape[0]):
            each = &segments[stop]
            if not 0 <= each.captured <= data.shape[0] - each.start or each.start < 0:
                raise ValueError("a segment lies outside the data")
        for (src, dst, src_port, dst_port, network), stop, opens in groups:
            if not row <= stop <= segments.shape[0]:
                raise ValueError("a group lies outside the segments")
            prefetch(&data[0], &segments[row], &segments[stop])
            if swapped := src_port > dst_port or (src_port == dst_port and src > dst):
                src, dst, src_port, dst_port = dst, src, dst_port, src_port
            route = src, dst, src_port, dst_port, network
            if (connection := self.remove(route)) is None and opens:
                connection = Connection(route, self.rebuilder)
            if connection is not None:
                connection.add(<const char *>&data[0], &segments[row], &segments[stop], swapped)
                if connection.conversation is not None:
                    self.open[route] = connection
                    self.count(route, 1)
            row = stop
        for route in list(islice(self.open, max(len(self.open) - limits.MAX_CONNECTIONS, 0))):
            self.rebuilder.rows.problems[problems.FORGOTTEN] += self.remove(route).close()

    def finish(self):
        for route in list(self.open):
            self.remove(route).close()

    cdef Connection remove(self, tuple route):
        cdef Connection connection = self.open.pop(route, None)
        if connection is not None:
            self.count(route, -1)
        return connection

    cdef count(self, tuple route, int change):
        self.counts[<uint16_t>route[2]] += change
        self.counts[<uint16_t>route[3]] += change


cdef void prefetch(const uint8_t *data, const Segment *segment, const Segment *stop) noexcept:
    """A connection's payloads lie scattered over the chunk. Ask memory for their starts at once."""
    cdef int line
    while segment < stop:
        for line in range(min(segment.captured // CACHE_LINE + 1, 3)):
            __builtin_prefetch(data + segment.start + line * CACHE_LINE)
        segment += 1


cdef inline bint continues(Piece piece, const Segment *last) noexcept:
    """Tell whether the segment after `last` is plain data that follows on from the piece."""
    cdef const Segment *following = last + 1
    return (
        following.side == last.side
        and not distance(following.seq, piece.seq + piece.length)
        and not (last.flags & FIN or following.flags & (SYN | FIN | RST))
    )
