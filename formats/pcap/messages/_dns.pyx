# cython: language_level=3, boundscheck=False, wraparound=False, initializedcheck=False, nonecheck=True
"""Pair DNS queries with their replies, and read the addresses in those."""

cimport cython
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memchr

from tracekit.formats.pcap.messages._conversation cimport Piece, Request

from tracekit.formats.binary.layout import offset_of, size_of
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._conversation import CONVERSATION_FIELDS
from tracekit.formats.pcap.messages.rows import make_room
from tracekit.formats.pcap.protocols.transport import DNS_PORT

cdef enum:
    IS_REPLY = 0x8000, RESPONSE_CODE = 0x000F, POINTER = 0xC0, TYPE_A = 1, TYPE_AAAA = 28
    # Questions that share an id and a port. A resolver asks for A, AAAA and HTTPS at most.
    MOST_WITH_ONE_ID = 8
    # An address's earlier names matter only to the connections in the chunk that renamed it.
    NAMES_KEPT = 8

# Of a flow of datagrams, only the first packet's time and frame and the application are known.
cdef tuple UNKNOWN_OF_FLOW = (None,) * (len(CONVERSATION_FIELDS) - 3)

# The same query again within this time is a copy of the packet. No resolver retries so soon.
cdef int64_t SAME_PACKET_NS = 10_000_000
# After this time it is no retry either: resolv.conf's `timeout` is at most 30 s.
cdef int64_t LONGEST_RETRY_NS = 31_000_000_000

cdef int HEADER = size_of(layouts.DNS_HEADER), QUESTION = size_of(layouts.DNS_QUESTION)
cdef int RECORD = size_of(layouts.DNS_RECORD), LENGTH = offset_of(layouts.DNS_RECORD, "length")
cdef int FLAGS = offset_of(layouts.DNS_HEADER, "flags")
cdef int QUESTIONS = offset_of(layouts.DNS_HEADER, "questions")
cdef int ANSWERS = offset_of(layouts.DNS_HEADER, "answers")


cdef inline int word(const uint8_t *at) noexcept:
    return at[0] << 8 | at[1]


cdef class Question:
    cdef readonly int64_t checksum
    cdef readonly object title, kind, name, folded
    cdef readonly bint is_internet

    def __init__(self, checksum, kind=None, name=None, is_internet=False):
        self.checksum, self.kind, self.name, self.is_internet = checksum, kind, name, is_internet
        self.title = f"DNS {kind} {name}" if name else "DNS"
        self.folded = name and name.lower()


@cython.no_gc
cdef class Query:
    cdef Request request
    cdef Question question
    cdef int64_t last_try


cdef class Queries:
    cdef object rows, read_question, is_unicast, address_text
    # By route and id, the newest first.
    cdef dict open
    # When a client first and last asked what nobody has answered, on any port and resolver.
    cdef dict asking
    # The routes of datagrams that have a row in `_conversations`.
    cdef dict flows
    # These are those of `rows`.
    cdef list requests, conversations, answers
    cdef dict names

    def __init__(self, rows, read_question, is_unicast, address_text):
        self.rows, self.open, self.asking, self.flows = rows, {}, {}, {}
        self.read_question, self.is_unicast = read_question, is_unicast
        self.address_text, self.requests, self.names = address_text, rows.requests, rows.names
        self.conversations, self.answers = rows.conversations, rows.answers

    def read_datagrams(self, const uint8_t[::1] data, routes, const int64_t[:, ::1] columns):
        cdef Py_ssize_t row
        cdef int64_t start, end
        cdef bytes message
        for row, route in zip(range(columns.shape[1]), routes):
            start, end = columns[0, row], columns[1, row]
            if not 0 <= start < end <= data.shape[0]:
                raise ValueError("a datagram lies outside the data")
            message = (<const char *>&data[0])[start:end]
            piece = Piece(message, columns[2, row], columns[3, row])
            if self.read(route, message, piece, piece) and route not in self.flows:
                self.flows[route] = None
                first = columns[2, row], columns[3, row], "DNS"
                self.conversations.append(route + first + UNKNOWN_OF_FLOW)
        make_room(self.flows)

    cpdef bint read(self, route, bytes message, Piece first, Piece last) except -1:
        cdef const uint8_t *text = message
        cdef int64_t size = len(message), end = 0
        if size < HEADER:
            return False
        cdef const uint8_t *name_end = <const uint8_t *>memchr(text + HEADER, 0, size - HEADER)
        if name_end:
            end = name_end - text + 1 + QUESTION
        cdef Question question = self.read_question(message[HEADER:end])
        cdef int number = word(text), flags = word(text + FLAGS)
        src, dst, src_port, dst_port, segment = route
        cdef bint is_sure = dst_port == DNS_PORT or src_port == DNS_PORT
        if not flags & IS_REPLY:
            if word(text + QUESTIONS) != 1:
                return False
            if not (is_sure or question.is_internet and self.is_unicast(dst)):
                return False
            self.ask(route, number, question, first, last)
            return True
        back = dst, src, dst_port, src_port, segment
        cdef Query query = self.answered((back, number), question)
        if query is None:
            if is_sure:
                self.rows.problems[problems.STRAY_REPLIES] += 1
            return False
        request = query.request
        request.code, request.error = flags & RESPONSE_CODE, flags & RESPONSE_CODE != 0
        request.begin_reply(first)
        request.end(last)
        self.requests.append(request)
        asking = self.asking.pop((segment, dst, query.question.title), None)
        if question.name and query.question.name:
            since = min(asking[0], request.raw_ts) if asking else request.raw_ts
            self.add_addresses(query, since, message, end)
        return False

    def finish(self):
        return self.add_unanswered(list(self.open.values()))

    cdef add_unanswered(self, list groups):
        cdef Query query
        for queries in groups:
            for query in queries:
                self.requests.append(query.request)
        return sum(map(len, groups))

    cdef ask(self, route, int64_t number, Question question, Piece first, Piece last):
        cdef int64_t time = first.first_time
        cdef Query query
        key = route[4], route[0], question.title
        earlier = self.asking.get(key)
        is_retry = earlier is not None and time - <int64_t>earlier[1] < LONGEST_RETRY_NS
        self.asking[key] = earlier[0] if is_retry else time, time
        cdef list others = self.open.setdefault((route, number), [])
        for query in others:
            if query.question.checksum == question.checksum:
                if time - query.last_try < SAME_PACKET_NS:
                    return
                if time - query.last_try < LONGEST_RETRY_NS:
                    query.request.send(last)
                    query.last_try = time
                    return
        query = Query.__new__(Query)
        query.request = request = Request(route, "DNS", question.title, first)
        query.question, query.last_try = question, time
        request.identity, request.multiplexed = number << 32 | question.checksum, True
        request.method, request.target = question.kind, question.name
        if last is not first:
            request.send(last)
        others.insert(0, query)
        if len(others) > MOST_WITH_ONE_ID:
            self.add_unanswered([[others.pop()]])
        if max(len(self.open), len(self.asking)) > <int64_t>limits.MAX_OPEN_QUERIES:
            make_room(self.asking)
            self.rows.problems[problems.FORGOTTEN] += self.add_unanswered(make_room(self.open))

    cdef Query answered(self, tuple key, Question question):
        """A reply need not repeat the question, nor keep the case of its letters."""
        cdef list queries = self.open.get(key)
        cdef Query query
        for query in queries or ():
            if (
                question.name is None
                or query.question.name is None
                or question.folded == query.question.folded and question.kind == query.question.kind
            ):
                queries.remove(query)
                if not queries:
                    del self.open[key]
                return query
        return None

    cdef add_addresses(self, Query query, since, bytes message, int64_t at):
        cdef const uint8_t *text = message
        cdef int64_t size = len(message), length
        cdef int kind
        for _ in range(word(text + ANSWERS)):
            # A name ends at an empty label, or at a pointer to another name.
            while at < size and 0 < text[at] < POINTER:
                at += text[at] + 1
            at += 2 if at < size and text[at] else 1
            if at + RECORD > size:
                return
            kind, length = word(text + at), word(text + at + LENGTH)
            at += RECORD + length
            if at <= size and length == (4 if kind == TYPE_A else 16 if kind == TYPE_AAAA else -1):
                self.add_answer(query, self.address_text(message[at - length : at]), since)

    cdef add_answer(self, Query query, address, since):
        client, resolver, _, _, segment = query.request.route
        name, answered = query.question.folded, query.request.raw_end
        self.answers.append((since, answered, client, resolver, segment, name, address))
        cdef list names = self.names.setdefault((segment, client, address), [])
        if not names or names[len(names) - 1][1] != name:
            names.append((answered, name))
            if len(names) > NAMES_KEPT:
                del names[0]
            if len(self.names) > <int64_t>limits.MAX_OPEN_QUERIES:
                make_room(self.names)
