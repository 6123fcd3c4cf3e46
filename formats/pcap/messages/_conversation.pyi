from abc import ABC, abstractmethod
from collections.abc import Sequence

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.formats.pcap.messages.rows import Route, Rows

# What a closed conversation adds to its route, as a row of `_conversations`.
CONVERSATION_FIELDS: tuple[str, ...]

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

class Request:
    """The attributes are the columns of `_requests`. `route` leads from client to server."""

    route: Route
    application: str
    name: str
    method: str | None
    target: str | None
    host: str | None
    status: str | None
    error: bool | None
    trace_id: str | None
    span_id: str | None
    parent_id: str | None
    identity: int
    # -1 while unknown.
    code: int
    multiplexed: bool
    expects_reply: bool
    # Where it starts in its stream, and how much of the other stream its sender had received.
    seq: int
    ack: int
    # A frame is 0 until it has come.
    frame: int
    reply_frame: int
    end_frame: int
    raw_ts: int
    raw_sent: int
    raw_end: int

    def __init__(self, route: Route, application: str, name: str, first: Piece, at: int = 0):
        """Begin at byte `at` of `first`."""

    def send(self, piece: Piece) -> None:
        """Make the request last until this piece, unless its reply has begun."""

    def begin_reply(self, piece: Piece) -> None:
        """Begin the reply at this piece, unless it has begun."""

    def end(self, piece: Piece) -> None:
        """Make the reply last until this piece."""

    def was_received_before(self, piece: Piece) -> bool:
        """Tell whether the server had any of the request when it sent this piece."""

class Conversation:
    """What is known of a connection, whichever parsers read it: a row of `_conversations`."""

    # Indexed by `CLIENT` and `SERVER`, the side that sends.
    routes: tuple[Route, Route]
    rows: Rows
    application: str | None
    server_name: str | None
    alpn: str | None
    alpn_offered: str | None
    tls_version: str | None
    raw_hello: int | None
    raw_secured: int | None
    lost_frame: int | None
    # The server's name by DNS, for the protocols that do not state one.
    host: str | None
    # The current parser has found its protocol, or has no more to read.
    is_recognised: bool
    is_handed_over: bool
    # Where in its last piece that parser stopped, if the next protocol may start there.
    successor_at: int
    # The capture holds the connection's SYN, or lacks the last bytes that the server sent.
    saw_start: bool
    missed_replies: bool

    def recognise(self, application: str, piece: Piece) -> None:
        """Name the protocol. A database keeps its name when it switches to TLS."""

    def hand_over(self) -> None:
        """End the current parser. Unless another protocol opens, no request follows."""

    def add(self, request: Request) -> None: ...
    def abandon(self, request: Request) -> None:
        """Add a request that is still open at the end."""

class Parser(ABC):
    """Reads both directions of a connection. A `side` is `CLIENT` or `SERVER`."""

    conversation: Conversation

    def __init__(self, conversation: Conversation) -> None: ...
    @abstractmethod
    def unwanted(self, side: int) -> int:
        """Tell how many of a side's next bytes need not be seen, or return `UNTIL_OPENING`."""

    @abstractmethod
    def take(self, side: int, piece: Piece) -> None:
        """Read a side's next piece."""

    @abstractmethod
    def close(self, ended: bool) -> int:
        """Add the open requests, and return how many are left without an end.

        `ended` tells that the connection was closed, and not that we stopped following it.
        """

def tabulate(
    requests: list[Request],
) -> tuple[dict[str, Int64s], dict[str, tuple[Array, list[str]]], list[Route]]:
    """Return the numbers, the texts as `coded` does, and the routes that `route` indexes."""

def coded(rows: Sequence[tuple[object, ...]], place: int) -> tuple[Array, list[str]]:
    """Return a code for a field of each of a list of rows, -1 for None, and what they stand for."""

def integers(rows: Sequence[tuple[object, ...]], place: int) -> tuple[Int64s, Mask]:
    """Return a field of each of a list of rows, and where it is not None."""
