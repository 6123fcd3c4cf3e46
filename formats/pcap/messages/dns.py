"""DNS over UDP and TCP. A query needs only its header and question, so a cut one still counts."""

import socket
import struct
import zlib
from functools import lru_cache, partial
from ipaddress import ip_address
from typing import NamedTuple

import numpy as np

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._records import Framing, Records
from tracekit.formats.pcap.messages._request import Request
from tracekit.formats.pcap.messages._tcp import Piece
from tracekit.formats.pcap.messages.conversation import (
    CLIENT,
    SERVER,
    Conversation,
    Opening,
    Parser,
    Protocol,
)
from tracekit.formats.pcap.messages.rows import Route, RouteFields, Rows, make_room
from tracekit.formats.pcap.messages.segments import Starts, in_time_order, ports_of, routes
from tracekit.formats.pcap.protocols.transport import DNS_PORT

_HEADER = layouts.unpacker(layouts.DNS_HEADER)
_QUESTION = layouts.unpacker(layouts.DNS_QUESTION)
_RECORD = layouts.unpacker(layouts.DNS_RECORD)
_IS_REPLY, _OPERATION, _RESPONSE_CODE = 0x8000, 0x7800, 0x000F
_INTERNET, _POINTER, _UDP = 1, 0xC0, 17
# NetBIOS's name service borrows the format.
_NETBIOS_PORT = 137
# The size that EDNS suggests. Addresses beyond it are not read.
_WANTED_BYTES = 4096
_FRAMING = Framing(layouts.DNS_OVER_TCP, {}, _WANTED_BYTES, 1 << 17)
# The same query again within this time is a copy of the packet. No resolver retries so soon.
_SAME_PACKET_NS = 10 * 10**6
# After this time it is no retry either: resolv.conf's `timeout` is at most 30 s.
_LONGEST_RETRY_NS = 31 * 10**9
# Questions that share an id and a port. A resolver asks for A, AAAA and HTTPS at most.
_MOST_WITH_ONE_ID = 8
# By a record's type and length.
_ADDRESS_FAMILIES = {(1, 4): socket.AF_INET, (28, 16): socket.AF_INET6}
_TYPES = dict(
    zip(
        (1, 2, 5, 6, 12, 13, 15, 16, 28, 33, 35, 43, 44, 46, 48, 52, 64, 65, 251, 252, 255, 257),
        (
            *("A", "NS", "CNAME", "SOA", "PTR", "HINFO", "MX", "TXT", "AAAA", "SRV", "NAPTR", "DS"),
            *("SSHFP", "RRSIG", "DNSKEY", "TLSA", "SVCB", "HTTPS", "IXFR", "AXFR", "ANY", "CAA"),
        ),
        strict=True,
    )
)


class _Question(NamedTuple):
    """Its fields are None if it is cut off or malformed."""

    checksum: int
    title: str = "DNS"
    kind: str | None = None
    name: str | None = None
    is_internet: bool = False


class Queries:
    """Pairs queries with replies by route, id and question. A query that is sent again is one."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._open: dict[tuple[RouteFields, int], list[Request]] = {}
        # When a client first and last asked what nobody has answered, on any port and resolver.
        self._asking: dict[tuple[int, str, str], tuple[int, int]] = {}

    def read(self, route: RouteFields, message: bytes, first: Piece, last: Piece) -> bool:
        """Take the start of a message. Return whether it is a query."""
        number, flags, questions, answers = _HEADER.unpack_from(message)
        src, dst, src_port, dst_port, segment = route
        is_sure = DNS_PORT in (src_port, dst_port)
        end = message.find(0, _HEADER.size) + 1
        end = end and end + _QUESTION.size
        question = _question(message[_HEADER.size : end])
        if not flags & _IS_REPLY:
            if questions != 1 or not (is_sure or (question.is_internet and _is_unicast(dst))):
                return False
            self._ask(Route._make(route), number, question, first, last)
            return True
        request = self._answered(((dst, src, dst_port, src_port, segment), number), question)
        if request:
            request.code = flags & _RESPONSE_CODE
            request.error = request.code != 0
            request.begin_reply(first)
            request.end(last)
            self._rows.add(request)
            self._add_addresses(request, message, end, answers if question.name else 0)
        elif is_sure:
            self._rows.problems[problems.STRAY_REPLIES] += 1
        return False

    def finish(self) -> int:
        """Add the queries that have no reply, and return their number."""
        return self._add_unanswered(list(self._open.values()))

    def _add_unanswered(self, groups: list[list[Request]]) -> int:
        for requests in groups:
            for request in requests:
                self._rows.add(request)
        return sum(map(len, groups))

    def _ask(self, route: Route, number: int, asked: _Question, first: Piece, last: Piece) -> None:
        time, identity = first.first_time, number << 32 | asked.checksum
        key = route.segment, route.src, asked.title
        since, latest = self._asking.get(key, (time, time))
        self._asking[key] = since if time - latest < _LONGEST_RETRY_NS else time, time
        others = self._open.setdefault((route, number), [])
        for other in others:
            if other.identity == identity and time - other.raw_sent < _LONGEST_RETRY_NS:
                if time - other.raw_sent >= _SAME_PACKET_NS:
                    other.send(last)
                return
        request = Request(route, "DNS", asked.title, first)
        request.identity, request.method, request.target = identity, asked.kind, asked.name
        request.multiplexed = True
        request.send(last)
        others.insert(0, request)
        if len(others) > _MOST_WITH_ONE_ID:
            self._rows.add(others.pop())
        if max(len(self._open), len(self._asking)) > limits.MAX_OPEN_QUERIES:
            make_room(self._asking)
            self._rows.problems[problems.FORGOTTEN] += self._add_unanswered(make_room(self._open))

    def _answered(self, key: tuple[RouteFields, int], question: _Question) -> Request | None:
        """A reply need not repeat the question, nor keep the case of its letters."""
        requests = self._open.get(key, [])
        for request in requests:
            is_named = question.name and request.target
            if not is_named or request.name.lower() == question.title.lower():
                requests.remove(request)
                if not requests:
                    del self._open[key]
                return request
        return None

    def _add_addresses(self, request: Request, message: bytes, at: int, count: int) -> None:
        route = request.route
        asking = self._asking.pop((route.segment, route.src, request.name), None)
        since = min(asking[0], request.raw_ts) if asking else request.raw_ts
        for _ in range(count if request.target else 0):
            at = _past_name(message, at) + _RECORD.size
            if at > len(message):
                return
            shape = _RECORD.unpack_from(message, at - _RECORD.size)
            start, at = at, at + shape[1]
            if at <= len(message) and (family := _ADDRESS_FAMILIES.get(shape)):
                address, name = socket.inet_ntop(family, message[start:at]), request.target or ""
                self._rows.add_answer(route, name.lower(), address, since, request.raw_end)


class Datagrams(Queries):
    """DNS over UDP: all that is on its port, and whatever else has the form of a lookup."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        self._routes: dict[RouteFields, None] = {}

    def add(self, decoded: Decoded) -> None:
        frames, payloads, ports = decoded.frames, decoded.payloads, ports_of(decoded)
        chosen = (decoded.innermost("ip_proto") == _UDP) & (ports[0] >= 0)
        chosen &= payloads.captured >= _HEADER.size
        rows = np.flatnonzero(chosen if frames.timed is None else chosen & frames.timed)
        starts = Starts(decoded, rows, ports)
        header = starts.read(layouts.DNS_HEADER)
        is_lookup = (header["flags"] & _OPERATION == 0) & (header["questions"] == 1)
        is_lookup &= (header["flags"] & _IS_REPLY != 0) | (header["answers"] == 0)
        rows = rows[starts.has_port(DNS_PORT) | is_lookup & ~starts.has_port(_NETBIOS_PORT)]
        if not len(rows := in_time_order(decoded, rows)):
            return
        at, data = payloads.starts[rows], frames.data.data
        ends = at + np.minimum(payloads.captured[rows], _WANTED_BYTES)
        columns = at, ends, frames.times[rows], rows + frames.first_frame
        for route, start, end, time, frame in zip(
            routes(decoded, rows, ports), *(column.tolist() for column in columns), strict=True
        ):
            piece = Piece(data[start:end].tobytes(), time, frame)
            if self.read(route, piece.data, piece, piece) and route not in self._routes:
                self._routes[route] = None
                make_room(self._routes)
                self._rows.add_datagram_flow(route, "DNS", piece)


class DnsOverTcp(Parser):
    def __init__(self, conversation: Conversation) -> None:
        super().__init__(conversation)
        self._queries = Queries(conversation.rows)
        self._sides = [
            Records(_FRAMING, partial(self._on_message, side), _ignore, _is_lookup)
            for side in (CLIENT, SERVER)
        ]

    def unwanted(self, side: int) -> int:
        return self._sides[side].unwanted

    def take(self, side: int, piece: Piece) -> None:
        self._sides[side].take(piece)

    def close(self, ended: bool) -> int:
        for records in self._sides:
            records.stop()
        return self._queries.finish()

    def _on_message(self, side: int, record: bytes, piece: Piece) -> None:
        records, message = self._sides[side], record[_FRAMING.header_size :]
        first, records.start = records.start or piece, None
        if len(message) < _HEADER.size:
            return
        is_query = self._queries.read(self.conversation.routes[side], message, first, piece)
        if is_query and not self.conversation.is_recognised:
            self.conversation.recognise("DNS", first)


def _ignore(piece: Piece) -> None:
    """A query whose reply lies in unreadable bytes stays unanswered."""


def _is_lookup(piece: Piece) -> bool:
    """Tell whether a segment starts with a query or a reply that has one sound question."""
    message = piece.data[_FRAMING.header_size :]
    end = message.find(0, _HEADER.size) + 1
    if not end or _HEADER.unpack_from(message)[2] != 1:
        return False
    return _question(message[_HEADER.size : end + _QUESTION.size]).is_internet


@lru_cache(maxsize=4096)
def _question(question: bytes) -> _Question:
    import dpkt

    try:
        name, end = dpkt.dns.unpack_name(question, 0)
    except (dpkt.UnpackError, UnicodeError, struct.error):
        end = len(question)
    if end + _QUESTION.size != len(question):
        return _Question(zlib.crc32(question))
    number, network = _QUESTION.unpack_from(question, end)
    kind, name = _TYPES.get(number) or f"TYPE{number}", name or "."
    is_internet = network == _INTERNET and number != 0 and name.isprintable()
    return _Question(zlib.crc32(question), f"DNS {kind} {name}", kind, name, is_internet)


def _past_name(message: bytes, at: int) -> int:
    """Return where a record's name ends: at an empty label, or a pointer to another name."""
    while at < len(message) and 0 < message[at] < _POINTER:
        at += message[at] + 1
    return at + (2 if at < len(message) and message[at] else 1)


@lru_cache(maxsize=4096)
def _is_unicast(address: str) -> bool:
    """mDNS and LLMNR ask a group, and no reply comes back on the same route."""
    return not ip_address(address).is_multicast


def _may_open(starts: Starts) -> Mask:
    is_query = (starts.sizes(_FRAMING) <= starts.length) & (starts.bytes[4] <= 1)
    is_query &= (starts.bytes[6] == 0) & (starts.bytes[7] == 1)
    found: Mask = starts.has_port(DNS_PORT) | is_query
    return found


def _sender(opening: Opening) -> int | None:
    if DNS_PORT in opening.ports:
        return CLIENT if opening.ports[1] == DNS_PORT else SERVER
    return CLIENT if _is_lookup(opening.piece) else None


PROTOCOL: Protocol = Protocol(_may_open, _sender, DnsOverTcp)
