"""Rebuilding the requests of one capture from its chunks, which must come in order."""

import re

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import dns, http1, http2, mysql, postgresql, redis, tls
from tracekit.formats.pcap.messages._http1 import Http1
from tracekit.formats.pcap.messages._tcp import Connections, Piece
from tracekit.formats.pcap.messages._tls import Tls
from tracekit.formats.pcap.messages.conversation import Conversation, Opening, Protocol
from tracekit.formats.pcap.messages.rows import Route, RouteFields, Rows
from tracekit.formats.pcap.messages.segments import Starts, by_connection
from tracekit.model.reading import Sink

# The first that accepts a segment gets its connection. DNS accepts anything on its port.
PROTOCOLS = (
    Protocol(http1.may_open, http1.sender, Http1, can_follow=True),
    Protocol(tls.may_open, tls.sender, Tls, can_follow=True),
    *(http2.PROTOCOL, redis.PROTOCOL, postgresql.PROTOCOL, mysql.PROTOCOL),
    dns.PROTOCOL,
)

# HAProxy's PROXY protocol: a line of text in version 1, a signature and a length in version 2.
_PROXY = re.compile(
    rb"PROXY (?:TCP[46]|UNKNOWN)[ -~]{0,96}\r\n|\r\n\r\n\0\r\nQUIT\n[\x20\x21].(..)", re.DOTALL
)


class Rebuilder:
    """Emits `_requests`, `_conversations` and `_dns_answers`."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.rows = Rows()
        self._connections = Connections(self)
        self._queries = dns.new_queries(self.rows)

    def add(self, decoded: Decoded) -> None:
        # Lookups come first, since they name the servers.
        dns.add_datagrams(self._queries, decoded)
        detectors = [*(protocol.may_open for protocol in PROTOCOLS), _may_be_proxied]
        if segments := by_connection(decoded, self._connections.busy_ports, detectors):
            self._connections.add(decoded.frames.data, *segments)
        self.rows.flush(self._sink)

    def finish(self) -> None:
        self._connections.finish()
        self._queries.finish()
        self.rows.flush(self._sink)

    def proxy_header_size(self, piece: Piece) -> int:
        header = _PROXY.match(piece.data)
        return header.end() + int.from_bytes(header[1] or b"") if header else 0

    def detect(
        self, piece: Piece, is_client: bool, follows: bool, *ports: int
    ) -> tuple[Protocol, int] | tuple[None, None]:
        """Return the protocol that a piece opens and the side that sent it.

        `follows` tells that another protocol has handed the connection over.
        """
        opening, bits = Opening(piece, is_client, ports), piece.opens
        for protocol in PROTOCOLS:
            is_possible = bits & 1 and (protocol.can_follow or not follows)
            if is_possible and (sender := protocol.sender(opening)) is not None:
                return protocol, sender
            bits >>= 1
        return None, None

    def converse(self, route: RouteFields, is_reversed: bool) -> Conversation:
        src, dst, src_port, dst_port, segment = route
        there, back = Route._make(route), Route._make((dst, src, dst_port, src_port, segment))
        return Conversation((back, there) if is_reversed else (there, back), self.rows)


def _may_be_proxied(starts: Starts) -> Mask:
    return starts.byte_in(0, b"P\r") & starts.byte_in(4, b"Y\0")
