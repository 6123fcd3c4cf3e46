"""Following the TCP connections that carry something that we read, and no others."""

import numpy as np

from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.requests import problems
from tracekit.formats.pcap.requests._http1 import Http1
from tracekit.formats.pcap.requests._tcp import Connection
from tracekit.formats.pcap.requests.conversation import Conversation
from tracekit.formats.pcap.requests.dns import DnsOverTcp
from tracekit.formats.pcap.requests.http2 import Http2
from tracekit.formats.pcap.requests.openings import Opening
from tracekit.formats.pcap.requests.rows import RequestRows, Route
from tracekit.formats.pcap.requests.segments import PORTS, by_connection
from tracekit.formats.pcap.requests.tls import Tls

_READERS: dict[int, type[Conversation]] = {
    Opening.HTTP: Http1,
    Opening.HTTP2: Http2,
    Opening.DNS: DnsOverTcp,
    **dict.fromkeys((Opening.TLS_HELLO, Opening.TLS_DATA, Opening.TLS_ALERT), Tls),
}


class Connections:
    """A connection is followed from the chunk in which something opens on it until it closes.

    Interfaces are not told apart, so a packet seen on two is taken for a retransmission.
    """

    def __init__(self, rows: RequestRows) -> None:
        self._rows = rows
        # Under the lesser of its two routes. The one that has been idle longest comes first.
        self._open: dict[Route, Connection] = {}
        self._busy_ports = np.zeros(PORTS, np.int32)
        self._port_counts = self._busy_ports.data

    def add(self, decoded: Decoded) -> None:
        for route, segments, opens in by_connection(decoded, self._busy_ports):
            key, back = sorted((route, route.reversed()))
            connection = self._remove(key)
            if connection or opens:
                connection = connection or Connection((key, back), self._rows, _READERS)
                connection.add(decoded.frames.data, segments, swapped=route != key)
                if connection.conversation:
                    self._keep(key, connection)
        while len(self._open) > problems.MAX_CONNECTIONS:
            idle = self._remove(next(iter(self._open)))
            self._rows.problems[problems.FORGOTTEN] += idle.close() if idle else 0

    def finish(self) -> None:
        for connection in self._open.values():
            connection.close()

    def _keep(self, key: Route, connection: Connection) -> None:
        self._open[key] = connection
        self._port_counts[key.src_port] += 1
        self._port_counts[key.dst_port] += 1

    def _remove(self, key: Route) -> Connection | None:
        if connection := self._open.pop(key, None):
            self._port_counts[key.src_port] -= 1
            self._port_counts[key.dst_port] -= 1
        return connection
