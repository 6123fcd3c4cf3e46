"""Rebuilding the requests of one capture from its chunks, which must come in order."""

from tracekit.columns.arrow import Array, Mask
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import dns, http1, http2, mysql, postgresql, redis, tls
from tracekit.formats.pcap.messages._http1 import Http1
from tracekit.formats.pcap.messages._tcp import Connections
from tracekit.formats.pcap.messages._tls import Tls
from tracekit.formats.pcap.messages.conversation import Protocol
from tracekit.formats.pcap.messages.rows import Rows
from tracekit.formats.pcap.messages.segments import Starts, by_connection, detected
from tracekit.model.reading import Sink

# The first that accepts a segment gets its connection. DNS accepts anything on its port.
PROTOCOLS = (
    Protocol(http1.may_open, http1.sender, Http1, can_follow=True),
    Protocol(tls.may_open, tls.sender, Tls, can_follow=True),
    *(http2.PROTOCOL, redis.PROTOCOL, postgresql.PROTOCOL, mysql.PROTOCOL),
    dns.PROTOCOL,
)


class Rebuilder:
    """Emits `_requests`, `_conversations` and `_dns_answers`."""

    protocols = PROTOCOLS

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self.rows = Rows()
        self._connections = Connections(self)
        self._queries = dns.new_queries(self.rows)

    def add(self, decoded: Decoded, opens: Array) -> None:
        """Take a chunk, and what `openings` says of it."""
        # Lookups come first, since they name the servers.
        dns.add_datagrams(self._queries, decoded)
        if segments := by_connection(decoded, self._connections.busy_ports, opens):
            self._connections.add(decoded.frames.data, *segments)
        self.rows.flush(self._sink)

    def finish(self) -> None:
        self._connections.finish()
        self._queries.finish()
        self.rows.flush(self._sink)


def openings(decoded: Decoded) -> Array:
    """Give each packet a bit for each protocol that it may open. Any thread may run this."""
    return detected(decoded, [*(protocol.may_open for protocol in PROTOCOLS), _may_be_proxied])


def _may_be_proxied(starts: Starts) -> Mask:
    """HAProxy's PROXY protocol puts a header before any other."""
    return starts.byte_in(0, b"P\r") & starts.byte_in(4, b"Y\0")
