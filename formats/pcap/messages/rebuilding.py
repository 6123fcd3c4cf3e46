"""Rebuilding the requests of one capture from its chunks, which must come in order."""

import numpy as np

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.messages import dns, http1, http2, problems, tls
from tracekit.formats.pcap.messages._http1 import Http1
from tracekit.formats.pcap.messages._tcp import Connection
from tracekit.formats.pcap.messages.conversation import Conversation, Opening
from tracekit.formats.pcap.messages.rows import RequestRows, Route
from tracekit.formats.pcap.messages.segments import PORTS, by_connection
from tracekit.model.reading import Sink

_DETECTORS = (http1.detect, http2.detect, tls.detect, dns.detect)
_READERS: dict[int, type[Conversation]] = {
    Opening.HTTP: Http1,
    Opening.HTTP2: http2.Http2,
    Opening.DNS: dns.DnsOverTcp,
    **dict.fromkeys((Opening.TLS_HELLO, Opening.TLS_DATA, Opening.TLS_ALERT), tls.Tls),
}


class Rebuilder:
    """Emits `_requests`. It follows a connection from its first opening until it closes.

    Interfaces are not told apart, so a packet seen on two is taken for a retransmission.
    """

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._rows = RequestRows()
        self._queries = dns.Queries(self._rows)
        # Under the lesser of its two routes. The one that has been idle longest comes first.
        self._open: dict[Route, Connection] = {}
        self._busy_ports = np.zeros(PORTS, np.int32)
        self._port_counts = self._busy_ports.data

    def add(self, decoded: Decoded) -> None:
        for route, segments, opens in by_connection(decoded, self._busy_ports, _DETECTORS):
            key, back = sorted((route, route.reversed()))
            connection = self._remove(key)
            if connection or opens:
                connection = connection or Connection((key, back), self._rows, _READERS)
                connection.add(decoded.frames.data, segments, swapped=route != key)
                if connection.conversation:
                    self._keep(key, connection)
        while len(self._open) > limits.MAX_CONNECTIONS:
            idle = self._remove(next(iter(self._open)))
            self._rows.problems[problems.FORGOTTEN] += idle.close() if idle else 0
        self._queries.add_datagrams(decoded)
        self._rows.flush(self._sink)

    def finish(self) -> None:
        for connection in self._open.values():
            connection.close()
        self._queries.finish()
        self._rows.flush(self._sink)

    def _keep(self, key: Route, connection: Connection) -> None:
        self._open[key] = connection
        self._port_counts[key.src_port] += 1
        self._port_counts[key.dst_port] += 1

    def _remove(self, key: Route) -> Connection | None:
        if connection := self._open.pop(key, None):
            self._port_counts[key.src_port] -= 1
            self._port_counts[key.dst_port] -= 1
        return connection
