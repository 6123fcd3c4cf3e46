from collections.abc import Iterable

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.pcap.messages.rebuilding import Rebuilder
from tracekit.formats.pcap.messages.rows import RouteFields

UNTIL_OPENING: int

class Piece:
    """`length` bytes of a stream, of which `data` is the known start.

    The rest was cut by the snap length, missed, or is of no use to the parser.
    """

    seq: int
    length: int
    data: bytes
    first_time: int
    last_time: int
    # 0 for bytes that the capture missed.
    frame: int
    # A piece may span several segments.
    last_frame: int
    # -1 if it acknowledges nothing.
    ack: int
    # A bit for each protocol that it may open.
    opens: int

    def __init__(self, data: bytes, time: int, frame: int) -> None:
        """Make the piece of a datagram."""

class Connections:
    """The TCP connections that carry something that we read. A parser gets each byte once.

    Interfaces are not told apart, so a packet seen on two is taken for a retransmission.
    """

    # How many of the connections use each port.
    busy_ports: Array

    def __init__(self, rebuilder: Rebuilder) -> None: ...
    def add(
        self, data: Array, segments: Int64s, groups: Iterable[tuple[RouteFields, int, bool]]
    ) -> None:
        """Take rows of `Segment`, by connection.

        A group is side 0's route, the row at which its segments stop, and whether any may open.
        """

    def finish(self) -> None: ...
