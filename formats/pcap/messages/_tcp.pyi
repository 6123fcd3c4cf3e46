from collections.abc import Callable, Mapping

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.pcap.messages.conversation import Conversation
from tracekit.formats.pcap.messages.rows import RequestRows, Route

UNTIL_OPENING: int

class Piece:
    """`length` bytes of a stream, of which `data` is the known start.

    The rest was cut by the snap length, missed, or is of no use to the reader.
    """

    seq: int
    length: int
    data: bytes
    first_time: int
    last_time: int
    # 0 for bytes that the capture missed.
    frame: int
    # -1 if it acknowledges nothing.
    ack: int
    # The `Opening` that it starts with.
    opens: int

    def identity(self, at: int = 0) -> int:
        """Name a request that starts at this byte, by numbers that survive NAT and offload."""

class Connection:
    """What passes between two ports. Its conversation gets each byte once, and in order.

    The first piece that opens something starts the conversation `readers[piece.opens]`.
    """

    conversation: Conversation | None

    def __init__(
        self,
        routes: tuple[Route, Route],
        rows: RequestRows,
        readers: Mapping[int, Callable[[tuple[Route, Route], RequestRows], Conversation]],
    ) -> None: ...
    def add(self, data: Array, segments: Int64s, swapped: bool) -> None:
        """Take rows of `Segment`, in order of capture. If `swapped`, side 0 sends on route 1."""

    def close(self, reset: bool = False) -> int:
        """Get ready for the ports' next connection. Return how many requests have no end."""
