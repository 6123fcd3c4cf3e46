"""Rebuilding the requests of one capture from its chunks, which must come in order."""

from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.requests.connections import Connections
from tracekit.formats.pcap.requests.dns import Queries
from tracekit.formats.pcap.requests.rows import RequestRows
from tracekit.model.reading import Sink


class Rebuilder:
    """Emits `_requests`."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._rows = RequestRows()
        self._connections = Connections(self._rows)
        self._queries = Queries(self._rows)

    def add(self, decoded: Decoded) -> None:
        self._connections.add(decoded)
        self._queries.add_datagrams(decoded)
        self._rows.flush(self._sink)

    def finish(self) -> None:
        self._connections.finish()
        self._queries.finish()
        self._rows.flush(self._sink)
