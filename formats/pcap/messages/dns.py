"""DNS over UDP and TCP. A query needs only its header and question, so a cut one still counts."""

import socket
import struct
import zlib
from functools import lru_cache, partial
from ipaddress import ip_address

import numpy as np

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import layouts
from tracekit.formats.pcap.messages._conversation import Conversation, Parser, Piece
from tracekit.formats.pcap.messages._dns import Queries, Question
from tracekit.formats.pcap.messages._records import Framing, Records
from tracekit.formats.pcap.messages.conversation import CLIENT, SERVER, Opening, Protocol
from tracekit.formats.pcap.messages.rows import Rows
from tracekit.formats.pcap.messages.segments import Starts, in_time_order, ports_of, routes
from tracekit.formats.pcap.protocols.transport import DNS_PORT

_HEADER = layouts.unpacker(layouts.DNS_HEADER)
_QUESTION = layouts.unpacker(layouts.DNS_QUESTION)
_IS_REPLY, _OPERATION = 0x8000, 0x7800
_INTERNET, _UDP = 1, 17
# NetBIOS's name service borrows the format.
_NETBIOS_PORT = 137
# The size that EDNS suggests. Addresses beyond it are not read.
_WANTED_BYTES = 4096
_FRAMING = Framing(layouts.DNS_OVER_TCP, {}, _WANTED_BYTES, 1 << 17)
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


def new_queries(rows: Rows) -> Queries:
    return Queries(rows, _question, _is_unicast, _address_text)


def add_datagrams(queries: Queries, decoded: Decoded) -> None:
    """Read all UDP on the port of DNS, and whatever else has the form of a lookup."""
    frames, payloads, ports = decoded.frames, decoded.payloads, ports_of(decoded)
    chosen = (decoded.innermost("ip_proto") == _UDP) & (ports[0] >= 0)
    chosen &= payloads.captured >= _HEADER.size
    rows = np.flatnonzero(chosen if frames.timed is None else chosen & frames.timed)
    starts = Starts(decoded, rows, ports)
    header = starts.read(layouts.DNS_HEADER)
    is_lookup = (header["flags"] & _OPERATION == 0) & (header["questions"] == 1)
    is_lookup &= (header["flags"] & _IS_REPLY != 0) | (header["answers"] == 0)
    rows = rows[starts.has_port(DNS_PORT) | is_lookup & ~starts.has_port(_NETBIOS_PORT)]
    if len(rows := in_time_order(decoded, rows)):
        at = payloads.starts[rows]
        ends = at + np.minimum(payloads.captured[rows], _WANTED_BYTES)
        columns = np.stack([at, ends, frames.times[rows], rows + frames.first_frame])
        queries.read_datagrams(frames.data, routes(decoded, rows, ports), columns)


class DnsOverTcp(Parser):
    def __init__(self, conversation: Conversation) -> None:
        super().__init__(conversation)
        self._queries = new_queries(conversation.rows)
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
def _question(question: bytes) -> Question:
    import dpkt

    try:
        name, end = dpkt.dns.unpack_name(question, 0)
    except (dpkt.UnpackError, UnicodeError, struct.error):
        end = len(question)
    if end + _QUESTION.size != len(question):
        return Question(zlib.crc32(question))
    number, network = _QUESTION.unpack_from(question, end)
    kind, name = _TYPES.get(number) or f"TYPE{number}", name or "."
    is_internet = network == _INTERNET and number != 0 and name.isprintable()
    return Question(zlib.crc32(question), kind, name, is_internet)


@lru_cache(maxsize=4096)
def _address_text(address: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(address) == 4 else socket.AF_INET6, address)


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
