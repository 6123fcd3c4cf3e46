"""Following the TCP connections that carry something that we read, and no others."""

import numpy as np

from tracekit.formats.pcap.decoding import Decoded
from tracekit.formats.pcap.requests import problems
from tracekit.formats.pcap.requests.conversation import UNTIL_OPENING, Conversation
from tracekit.formats.pcap.requests.dns import DnsOverTcp
from tracekit.formats.pcap.requests.http1 import Http1
from tracekit.formats.pcap.requests.http2 import Http2
from tracekit.formats.pcap.requests.rows import RequestRows, Route
from tracekit.formats.pcap.requests.segments import FIN, PORTS, RST, SYN, Segments, choose_segments
from tracekit.formats.pcap.requests.streams import Piece, Stream, distance
from tracekit.formats.pcap.requests.tls import Tls

_READERS: dict[int, type[Conversation]] = {
    opening: reader for reader in (Http1, Http2, Tls, DnsOverTcp) for opening in reader.OPENINGS
}


class Connections:
    """A connection is followed from the chunk in which something opens on it until it closes.

    Interfaces are not told apart, so a packet seen on two is taken for a retransmission.
    """

    def __init__(self, rows: RequestRows) -> None:
        self._rows = rows
        # Under the lesser of its two routes. The one that has been idle longest comes first.
        self._open: dict[Route, _Connection] = {}
        self._busy_ports = np.zeros(PORTS, np.int32)
        self._port_counts = self._busy_ports.data

    def add(self, decoded: Decoded) -> None:
        segments = choose_segments(decoded, self._busy_ports)
        if segments is None:
            return
        for route, runs, opens in segments.connections():
            back = route.reversed()
            key = min(route, back)
            connection = self._remove(key)
            if connection or opens:
                connection = connection or _Connection((key, max(route, back)), self._rows)
                # A chunk numbers the two sides in a way of its own.
                swapped = runs[0][0] ^ (route != key)
                for side, first, end, control in runs:
                    connection.add_run(side ^ swapped, segments, first, end, control)
                if connection.conversation:
                    self._keep(key, connection)
        while len(self._open) > problems.MAX_CONNECTIONS:
            idle = self._remove(next(iter(self._open)))
            self._rows.problems[problems.FORGOTTEN] += idle.close() if idle else 0

    def finish(self) -> None:
        for connection in self._open.values():
            connection.close()

    def _keep(self, key: Route, connection: "_Connection") -> None:
        self._open[key] = connection
        self._port_counts[key.src_port] += 1
        self._port_counts[key.dst_port] += 1

    def _remove(self, key: Route) -> "_Connection | None":
        if connection := self._open.pop(key, None):
            self._port_counts[key.src_port] -= 1
            self._port_counts[key.dst_port] -= 1
        return connection


class _Connection:
    """What passes between two ports. After `close` it is ready for their next connection."""

    def __init__(self, routes: tuple[Route, Route], rows: RequestRows) -> None:
        self._routes = routes
        self._rows = rows
        self._reset()

    def _reset(self) -> None:
        self.conversation: Conversation | None = None
        self._streams = Stream(), Stream()
        # For each side: the sequence number after its SYN, and that of its FIN.
        self._starts: dict[int, int] = {}
        self._ends: dict[int, int] = {}

    def add_run(self, side: int, segments: Segments, row: int, end: int, control: int) -> None:
        if control & RST:
            self.close(reset=True)
            return
        if control & SYN:
            self._begin(side, segments.seq[row], is_answer=segments.ack[row] >= 0)
        stream, other = self._streams[side], self._streams[1 - side]
        if self.conversation and other.acknowledge(segments.ack[row]):
            for ready in other.release():
                self._deliver(1 - side, ready)
        while row < end:
            after = end if row + 1 == end else max(row + 1, self._unseen(side, segments, row, end))
            piece = segments.piece(row, after)
            row = after
            if control & FIN:
                self._ends[side] = piece.seq + piece.length
            if piece.length and (self.conversation or piece.opens or side in self._starts):
                for ready in stream.add(piece):
                    self._deliver(side, ready)
        if len(self._ends) == len(self._streams) and self._has_all_bytes():
            self.close()

    def close(self, reset: bool = False) -> int:
        """Return how many requests are left without an end."""
        for side, stream in enumerate(self._streams):
            for ready in stream.release(everything=True):
                self._deliver(side, ready)
        unfinished = self.conversation.close(reset or bool(self._ends)) if self.conversation else 0
        self._reset()
        return unfinished

    def _begin(self, side: int, seq: int, is_answer: bool) -> None:
        stream = self._streams[side]
        is_repeat = self._starts.get(side) == seq and (is_answer or stream.next == seq)
        if not is_repeat:
            if not is_answer:
                self.close(reset=True)
            self._starts[side] = seq
            if self._streams[side].next < 0:
                self._streams[side].next = seq

    def _unseen(self, side: int, segments: Segments, row: int, end: int) -> int:
        """Return the row after those, from `row` on, whose bytes the reader has no use for."""
        unwanted = self.conversation.unwanted(side) if self.conversation else UNTIL_OPENING
        ahead = distance(segments.seq[row], self._streams[side].next)
        if unwanted != UNTIL_OPENING:
            return segments.rows_within(row, end, unwanted - ahead)
        # Bytes that are early may turn out to belong to a head.
        is_early = ahead > 0 and self._streams[side].next >= 0
        return row if is_early else min(end, segments.next_opening(row))

    def _deliver(self, side: int, piece: Piece) -> None:
        talk = self.conversation
        # After an upgrade or a CONNECT, another protocol takes over.
        if piece.opens and (
            talk is None
            or (piece.opens not in talk.OPENINGS and talk.unwanted(side) == UNTIL_OPENING)
        ):
            if talk:
                talk.close(ended=True)
            talk = self.conversation = _READERS[piece.opens](self._routes, self._rows)
            self._streams[1 - side].acknowledge(piece.ack)
        if talk:
            if not piece.frame:
                self._rows.problems[problems.GAPS] += 1
            talk.take(side, piece)

    def _has_all_bytes(self) -> bool:
        return all(
            stream.next < 0 or distance(stream.next, self._ends[side]) >= 0
            for side, stream in enumerate(self._streams)
        )
