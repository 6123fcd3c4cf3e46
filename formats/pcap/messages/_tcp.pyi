from collections.abc import Iterable

from tracekit.columns.arrow import Array
from tracekit.formats.pcap.messages.rebuilding import Rebuilder
from tracekit.formats.pcap.messages.rows import RouteFields

UNTIL_OPENING: int

class Connections:
    """The TCP connections that carry something that we read. A parser gets each byte once.

    Interfaces are not told apart, so a packet seen on two is taken for a retransmission.
    """

    # How many of the connections use each port.
    busy_ports: Array

    def __init__(self, rebuilder: Rebuilder) -> None: ...
    def add(
        self, data: Array, segments: Array, groups: Iterable[tuple[RouteFields, int, bool]]
    ) -> None:
        """Take rows of `SEGMENT`, by connection.

        A group is side 0's route, the row at which its segments stop, and whether any may open.
        """

    def finish(self) -> None: ...
