# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, nonecheck=True
"""TLS records: where the handshake ends, and the turns that stand in for requests."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint8_t

from tracekit.formats.pcap.messages._conversation cimport Conversation, Parser, Piece, Request
from tracekit.formats.pcap.messages._records cimport Records

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import problems, tls
from tracekit.formats.pcap.messages._tcp import UNTIL_OPENING

cdef enum:
    CLIENT = 0, SERVER = 1
    CHANGE_CIPHER = 20, ALERT, HANDSHAKE, DATA
    CLIENT_HELLO = 1, SERVER_HELLO
    HEADER = 5, MESSAGE_HEADER = 4, BEFORE_SESSION = 34
    # The size of a record whose header was not captured.
    UNREAD = -1

# Sizes of records, without their header. TLS 1.3 calls them all data, and adds 17 bytes to each.
cdef int DISGUISED_ALERT = 19
# With SHA-256 and a short tag, with SHA-256, and with SHA-384.
FINISHED = (45, 53, 69)
# A client's Finished follows at most an EndOfEarlyData, a Certificate and its CertificateVerify.
cdef int LONGEST_LAST_FLIGHT = 4
# From OpenSSL's tickets that only name a session, to those that hold a client's certificate.
cdef int SHORTEST_TICKET = 57, LONGEST_TICKET = 2400
# A record up to this size is shorter than any HTTP/1 request, and may be a farewell or a ping.
cdef int SMALL = 56
# An alert with its header, and a FIN.
cdef int LONGEST_FAREWELL = 32
# What encryption adds: TLS 1.2 with ChaCha20 or AES-GCM, and TLS 1.3.
OVERHEADS = {"1.2": (16, 24), "1.3": (17,), None: (17, 24)}
# The sizes of HTTP/2's SETTINGS acknowledgement and WINDOW_UPDATE, alone and together. A server's
# PING and GOAWAY (17) count too, but a client's HEADERS can have that size.
SETTINGS_ACK, RESET_STREAM = 9, 13
CONTROL_FRAMES = {CLIENT: (SETTINGS_ACK, 13, 22), SERVER: (SETTINGS_ACK, 13, 17, 22, 30)}
CONTROL_RECORDS = {
    version: [{a + b for a in added for b in CONTROL_FRAMES[side]} for side in (CLIENT, SERVER)]
    for version, added in OVERHEADS.items()
}
# A server opens with SETTINGS, of six bytes each, and may add those frames.
PREFACES = {9 + 6 * count + more for count in range(8) for more in (0, *CONTROL_FRAMES[CLIENT])}
# A client that sends a control frame after so long a silence is giving up on a request.
cdef int64_t PATIENCE = 1_000_000_000
cdef int HTTPS_PORT = 443


@cython.final
cdef class Handshake:
    """The records from the ClientHello to the later Finished.

    That is the client's in TLS 1.3 and in a resumed session, and otherwise the server's. The span
    `TLS handshake` ends earlier, with the server's last part.
    """

    cdef Conversation conversation
    cdef Request request
    cdef Piece last
    cdef bytes hello
    cdef bint has_hello, has_server_hello, changed_cipher, is_full
    cdef int records_left

    def __init__(self, Conversation conversation, Piece first):
        self.conversation = conversation
        conversation.raw_hello = first.first_time
        self.request = Request(conversation.routes[CLIENT], "TLS", "TLS handshake", first)
        self.request.method = "handshake"
        self.hello = b""
        # The piece with the latest record of the later Finished's flight, and how many may follow.
        self.last = None
        self.records_left = LONGEST_LAST_FLIGHT

    cdef bint take(self, int side, bytes record, int size, Piece first, Piece last) except -1:
        """Return whether the record is part of the handshake."""
        cdef bint is_alert = record[0] == ALERT or size == DISGUISED_ALERT
        if self.last is None:
            if is_alert:
                # A warning is followed by the rest of the handshake, which clears this.
                self.request.error = True
            if side == SERVER:
                return self.from_server(record, first, last)
            return is_alert or self.from_client(record, size, last)
        # What is left of the last flight starts in the piece in which its latest record ended.
        if first is not self.last or not self.records_left:
            return False
        if self.is_full:
            self.last = last
            return size == UNREAD or record[0] != DATA
        self.secure(last, size)
        return True

    cdef close(self):
        conversation, request = self.conversation, self.request
        self.read_hello()
        request.host = conversation.server_name or conversation.host
        conversation.abandon(request)

    cdef bint from_client(self, bytes record, int size, Piece piece) except -1:
        cdef int kind = record[0]
        if not self.request.reply_frame:
            self.request.send(piece)
            if kind == HANDSHAKE:
                self.add_to_hello(record, size)
        elif kind == CHANGE_CIPHER:
            self.changed_cipher = True
        elif kind == HANDSHAKE and is_whole_hello(record, size):
            # The server asked for another key share, and will send its real hello next.
            self.has_server_hello = self.changed_cipher = False
        elif self.is_full:
            # With False Start, a request does not wait for the server's Finished.
            return size == UNREAD or kind != DATA
        elif kind == HANDSHAKE and not self.changed_cipher:
            self.is_full = True
        elif self.has_server_hello:
            self.secure(piece, size if kind == DATA and size > 0 else FINISHED[0])
        else:
            self.last, self.records_left = piece, 0
            return False
        return True

    cdef bint from_server(self, bytes record, Piece first, Piece last) except -1:
        self.request.begin_reply(first)
        self.request.end(last)
        self.read_hello()
        if self.is_full and record[0] != ALERT:
            self.secure(last, 0)
        elif not self.has_server_hello and record[0] == HANDSHAKE:
            self.has_server_hello = True
            if len(record) > HEADER and record[HEADER] == SERVER_HELLO:
                choice = tls.chosen(stable(record[HEADER:]))
                self.conversation.tls_version, self.conversation.alpn = choice
        return True

    cdef secure(self, Piece piece, int size):
        self.last, self.request.error = piece, None
        self.conversation.raw_secured = max(piece.last_time, self.request.raw_ts)
        self.records_left = 0 if size in FINISHED else self.records_left - 1

    cdef add_to_hello(self, bytes record, int size):
        """A hello may span records. What follows a cut one would not be in its place."""
        if not self.has_hello:
            self.hello += record[HEADER:]
            if len(record) - HEADER != size or len(self.hello) >= limits.MAX_HEAD_BYTES:
                self.read_hello()

    cdef read_hello(self):
        if not self.has_hello:
            offer = tls.offered(stable(self.hello))
            self.conversation.server_name, self.conversation.alpn_offered = offer
            self.has_hello, self.hello = True, b""


@cython.final
cdef class Turns:
    """A turn is what the client sends, and what the server sends until the client sends again.

    Sizes tell the records that belong to neither: session tickets and HTTP/2's control frames.
    """

    cdef Conversation conversation
    cdef Request turn
    cdef Piece ticket_piece
    cdef object control, doubtful
    cdef bint multiplexed, is_small, awaits_preface, is_unstated
    cdef int tickets_left, ticket_size, count
    # The sequence number after the client's latest record.
    cdef int64_t heard

    def __init__(self, Conversation conversation, bint saw_handshake):
        self.conversation = conversation
        version, offered = conversation.tls_version, conversation.alpn_offered
        self.multiplexed = conversation.alpn == "h2" or (version == "1.3" and offered == "h2")
        if conversation.alpn:
            may_be_http2 = self.multiplexed
        elif offered:
            may_be_http2 = "h2" in offered.split(",")
        else:
            is_https = conversation.routes[CLIENT].dst_port == HTTPS_PORT
            may_be_http2 = is_https and not conversation.server_name
        self.control = CONTROL_RECORDS.get(version) if may_be_http2 else None
        # If the snap length cut the hello, HTTP/2 shows only by its first records.
        self.is_unstated = saw_handshake and not (conversation.alpn or offered or may_be_http2)
        self.awaits_preface = may_be_http2 and saw_handshake
        # A TLS 1.3 server's first records may be tickets: usually two, of one size.
        self.tickets_left = 2 if saw_handshake and version in (None, "1.3") else 0
        # The first and last piece of a lone record that is a ticket only if a reply follows.
        self.doubtful = None

    cdef take(self, int side, int size, Piece first, Piece last):
        if side == CLIENT:
            self.heard = last.seq + last.length
        elif self.turn and self.turn.end_frame and first.ack >= 0:
            # This answers a request that the capture missed.
            if <int32_t>(first.ack - self.heard) > LONGEST_FAREWELL:
                self.close()
        if self.is_unstated and side == CLIENT:
            if self.holds(size, (SETTINGS_ACK,)):
                self.control = CONTROL_RECORDS[self.conversation.tls_version]
            self.is_unstated = not (self.control or self.count)
        if self.control and size in self.control[side]:
            self.multiplexed |= side == CLIENT and size == min(self.control[side])
            self.awaits_preface &= side == CLIENT
            if side == CLIENT and self.is_given_up(size, first):
                self.turn.end(last)
                self.is_small = False
                self.close()
        elif side == CLIENT:
            self.ask(size != UNREAD and size <= SMALL, first, last)
        elif not (self.tickets_left and self.is_ticket(size, first, last) or self.is_preface(size)):
            self.doubtful, turn = None, self.turn
            if turn and (turn.reply_frame or turn.was_received_before(first)):
                turn.begin_reply(first)
                turn.end(last)

    cdef close(self):
        """Add the current turn, unless it is small and unanswered: that need be no request."""
        turn, self.turn = self.turn, None
        if turn and self.doubtful:
            turn.begin_reply(self.doubtful[0])
            turn.end(self.doubtful[1])
        self.doubtful = None
        if not turn or (self.is_small and not turn.end_frame):
            return 0
        turn.multiplexed = self.multiplexed
        self.count += 1
        if turn.end_frame:
            self.conversation.add(turn)
        else:
            self.conversation.abandon(turn)
        return not turn.end_frame

    cdef ask(self, bint is_small, Piece first, Piece last):
        turn, conversation = self.turn, self.conversation
        # In HTTP/2, a small record that got no answer was no part of the next request.
        was_control = turn and self.control and self.is_small and first.frame != turn.frame
        if not turn or turn.end_frame or self.doubtful or was_control:
            self.close()
            turn = self.turn = Request(conversation.routes[CLIENT], "TLS", "TLS", first)
            turn.host, self.is_small = conversation.server_name or conversation.host, True
        self.is_small &= is_small
        turn.send(last)

    cdef bint is_preface(self, int size) except -1:
        if not self.awaits_preface:
            return False
        self.awaits_preface = False
        return self.holds(size, PREFACES)

    cdef bint is_given_up(self, int size, Piece piece) except -1:
        if not self.turn or self.turn.reply_frame or self.doubtful:
            return False
        return piece.first_time - self.turn.raw_sent > PATIENCE and self.holds(size, (RESET_STREAM,))

    cdef bint holds(self, int size, contents) except -1:
        """Tell whether a record of this size can hold one of these numbers of bytes."""
        overheads = OVERHEADS.get(self.conversation.tls_version, ())
        return any([size - added in contents for added in overheads])

    cdef bint is_ticket(self, int size, Piece first, Piece last) except -1:
        if size == UNREAD and first is self.ticket_piece:
            # The snap length cut off the second record's header.
            size = first.length - self.ticket_size - 2 * HEADER
        if not SHORTEST_TICKET <= size <= LONGEST_TICKET or self.ticket_size not in (0, size):
            self.tickets_left = 0
            return False
        self.tickets_left -= 1
        self.ticket_size, self.ticket_piece = size, last
        may_answer = self.turn and self.turn.was_received_before(first)
        self.doubtful = (first, last) if self.tickets_left and may_answer else None
        return True


@cython.final
cdef class Tls(Parser):
    cdef tuple sides
    cdef bint has_begun
    cdef Handshake handshake
    cdef Turns turns

    def __init__(self, Conversation conversation):
        self.conversation = conversation
        self.sides = (
            Records(tls.RECORDS, self.on_client_record, self.on_client_lost, starts_record),
            Records(tls.RECORDS, self.on_server_record, self.on_server_lost, starts_record),
        )

    cpdef int64_t unwanted(self, bint side) except -2:
        cdef Records records = self.sides[side]
        return UNTIL_OPENING if records.is_lost else records.unwanted

    cpdef take(self, bint side, Piece piece):
        if not self.has_begun:
            self.has_begun = True
            self.conversation.recognise("TLS", piece)
            if tls.is_hello(piece):
                self.handshake = Handshake(self.conversation, piece)
        (<Records>self.sides[side]).take(piece)

    cpdef int64_t close(self, bint ended) except -1:
        cdef Records records
        cdef int unfinished = 0, count = self.handshake is not None
        for records in self.sides:
            records.stop()
        if self.handshake is not None:
            self.handshake.close()
        if self.turns is not None:
            unfinished = self.turns.close()
            count += self.turns.count
        self.conversation.rows.problems[problems.TIMING_ONLY] += count
        return unfinished

    def on_client_record(self, bytes record, Piece piece):
        self.on_record(CLIENT, record, piece)

    def on_server_record(self, bytes record, Piece piece):
        self.on_record(SERVER, record, piece)

    def on_client_lost(self, Piece piece):
        self.on_lost(CLIENT, piece)

    def on_server_lost(self, Piece piece):
        self.on_lost(SERVER, piece)

    cdef on_record(self, int side, bytes record, Piece piece):
        cdef Records records = self.sides[side]
        first, records.start = records.start, None
        self.read(side, record, <int>records.size - HEADER, first, piece)

    cdef on_lost(self, int side, Piece piece):
        """Bytes whose record header was not captured count as data."""
        if piece.frame:
            self.read(side, b"\x17", UNREAD, piece, piece)

    cdef read(self, int side, bytes record, int size, Piece first, Piece last):
        if self.handshake is not None and self.handshake.take(side, record, size, first, last):
            return
        if record[0] == DATA and size != DISGUISED_ALERT:
            if self.turns is None:
                self.turns = Turns(self.conversation, self.handshake is not None)
            self.turns.take(side, size, first, last)


def starts_record(Piece piece):
    """Tell whether the type, the version and the length's high byte are all possible."""
    cdef const uint8_t *at = piece.data
    return piece.opens != 0 and len(piece.data) >= HEADER - 1 and (
        CHANGE_CIPHER <= at[0] <= DATA and at[1] == 3 and at[2] <= 4 and at[3] <= 0x48
    )


cdef bint is_whole_hello(bytes record, int size) except -1:
    if len(record) < HEADER + MESSAGE_HEADER or record[HEADER] != CLIENT_HELLO:
        return False
    return int.from_bytes(record[HEADER + 1 : HEADER + MESSAGE_HEADER]) + MESSAGE_HEADER == size


cdef bytes stable(bytes message):
    """Return a hello without its random bytes and session id, so that results can be cached.

    What was not captured becomes 0xFF, which reads as one last extension, and as no name.
    """
    cdef int at, length = 0
    for at in range(1, min(len(message), MESSAGE_HEADER)):
        length = length << 8 | message[at]
    length = min(length, <int>limits.MAX_HEAD_BYTES)
    cdef bytes body = message[MESSAGE_HEADER : MESSAGE_HEADER + length]
    body += b"\xff" * (length - len(body))
    cdef int session = body[BEFORE_SESSION] if length > BEFORE_SESSION else 0
    zeros = b"\0" * (BEFORE_SESSION + 1 - min(length, 2))
    return body[:2] + zeros + body[BEFORE_SESSION + 1 + session :]
