"""DNS on port 53. Only a message's header and question are read, so a cut one still counts."""

import zlib
from functools import lru_cache, partial

import numpy as np

from tracekit.columns.arrow import Array, is_valid
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.pcap import limits
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import layouts, problems
from tracekit.formats.pcap.messages._tcp import Piece
from tracekit.formats.pcap.messages.conversation import Conversation, HeadedRecords, Opening
from tracekit.formats.pcap.messages.layouts import unpacker
from tracekit.formats.pcap.messages.rows import Request, RequestRows, Route
from tracekit.formats.pcap.messages.segments import Starts, routes
from tracekit.formats.pcap.protocols.transport import DNS_PORT

_LENGTH = unpacker(layouts.DNS_LENGTH)
_HEADER = unpacker(layouts.DNS_HEADER)
_QUESTION = unpacker(layouts.DNS_QUESTION)
_IS_REPLY, _RESPONSE_CODE = 0x8000, 0x000F
_LONGEST_LABEL, _LONGEST_NAME = 63, 255
_WANTED_BYTES = _HEADER.size + _LONGEST_NAME + _QUESTION.size
# The same query again within this time is one packet on two interfaces. Later, it is a new try.
_SAME_PACKET_NS = 100 * 10**6
_TYPES = {
    1: "A",
    2: "NS",
    5: "CNAME",
    6: "SOA",
    12: "PTR",
    13: "HINFO",
    15: "MX",
    16: "TXT",
    28: "AAAA",
    33: "SRV",
    35: "NAPTR",
    43: "DS",
    44: "SSHFP",
    46: "RRSIG",
    48: "DNSKEY",
    52: "TLSA",
    64: "SVCB",
    65: "HTTPS",
    251: "IXFR",
    252: "AXFR",
    255: "ANY",
    257: "CAA",
}


class Queries:
    """Pairs queries with replies by addresses, ports and id."""

    def __init__(self, rows: RequestRows) -> None:
        self._rows = rows
        self._open: dict[tuple[Route, int], Request] = {}

    def add_datagrams(self, decoded: Decoded) -> None:
        if "_dns_id" not in decoded.columns:
            return
        frames, payloads = decoded.frames, decoded.payloads
        is_dns = is_valid(decoded.columns["_dns_id"])
        rows = np.flatnonzero(is_dns if frames.timed is None else is_dns & frames.timed)
        starts = payloads.starts[rows]
        ends = starts + np.minimum(payloads.captured[rows], _WANTED_BYTES)
        columns = starts, ends, frames.times[rows], rows + frames.first_frame
        data = frames.data.data
        for route, start, end, time, frame in zip(
            routes(decoded, rows), *(column.tolist() for column in columns), strict=True
        ):
            if answered := self.read(route, data[start:end].tobytes(), time, frame):
                self.end(answered, time)

    def read(self, route: Route, message: bytes, time: int, frame: int) -> Request | None:
        """Take the start of a message. If it is a reply, return its query for `end`."""
        number, flags, questions = _HEADER.unpack_from(message)
        if flags & _IS_REPLY:
            request = self._open.pop((route.reversed(), number), None)
            if request:
                request.code = flags & _RESPONSE_CODE
            else:
                self._rows.problems[problems.STRAY_REPLIES] += 1
            return request
        if questions == 1:
            name_end = message.find(0, _HEADER.size) + 1
            question = message[_HEADER.size : name_end and name_end + _QUESTION.size]
            identity = number << 32 | zlib.crc32(question)
            self._ask(Request(route, "DNS", time, frame, identity, *_question(question)), number)
        return None

    def end(self, request: Request, time: int) -> None:
        request.end = max(time, request.raw_ts)
        self._rows.add(request)

    def finish(self) -> int:
        """Add the queries that have no reply, and return their number."""
        for request in self._open.values():
            self._rows.add(request)
        return len(self._open)

    def _ask(self, request: Request, number: int) -> None:
        key = request.route, number
        if earlier := self._open.get(key):
            is_recent = request.raw_ts - earlier.raw_ts < _SAME_PACKET_NS
            if is_recent and earlier.identity == request.identity:
                return
            self._rows.add(self._open.pop(key))
        self._open[key] = request
        if len(self._open) > limits.MAX_OPEN_QUERIES:
            self._rows.add(self._open.pop(next(iter(self._open))))
            self._rows.problems[problems.FORGOTTEN] += 1


class DnsOverTcp(Conversation):
    def __init__(self, routes: tuple[Route, Route], rows: RequestRows) -> None:
        super().__init__(routes, rows)
        self._queries = Queries(rows)
        self._messages = [
            HeadedRecords(_wanted, partial(self._on_message, side), partial(self._on_end, side))
            for side in (0, 1)
        ]
        self._answered: dict[int, Request] = {}

    def unwanted(self, side: int) -> int:
        return self._messages[side].unwanted

    def take(self, side: int, piece: Piece) -> None:
        self._messages[side].take(piece)

    def close(self, ended: bool) -> int:
        for request in self._answered.values():
            self.rows.add(request)
        return len(self._answered) + self._queries.finish()

    def _on_message(self, side: int, known: bytes, start: Piece, at: int) -> int:
        message = known[_LENGTH.size :]
        if len(message) < _HEADER.size:
            return 0
        if request := self._queries.read(self.routes[side], message, start.first_time, start.frame):
            self._answered[side] = request
        return int(_LENGTH.size + _LENGTH.unpack_from(known)[0])

    def _on_end(self, side: int, time: int) -> None:
        if request := self._answered.pop(side, None):
            self._queries.end(request, time)


def _wanted(known: bytes) -> int:
    length = _LENGTH.unpack_from(known)[0] if len(known) >= _LENGTH.size else 0
    return _LENGTH.size + min(length, _WANTED_BYTES)


@lru_cache(maxsize=4096)
def _question(question: bytes) -> tuple[str | None, str | None]:
    """Return the type and the name, or neither if they are cut off or malformed."""
    labels, at = [], 0
    while at < len(question) and 0 < question[at] <= _LONGEST_LABEL:
        labels.append(question[at + 1 : at + 1 + question[at]])
        at += 1 + question[at]
    if at + 1 + _QUESTION.size != len(question):
        return None, None
    kind, _ = _QUESTION.unpack_from(question, at + 1)
    return _TYPES.get(kind, f"TYPE{kind}"), decode_name(b".".join(labels)) or "."


def detect(starts: Starts) -> Array:
    return np.where((starts.src_port == DNS_PORT) | (starts.dst_port == DNS_PORT), Opening.DNS, 0)
