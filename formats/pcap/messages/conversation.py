"""What the parsers of all protocols share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from tracekit.columns.arrow import Mask
from tracekit.formats.pcap.messages._request import Request
from tracekit.formats.pcap.messages._tcp import Piece
from tracekit.formats.pcap.messages.rows import Route, Rows
from tracekit.formats.pcap.messages.segments import Starts

CLIENT, SERVER = 0, 1


class Conversation:
    """What is known of a connection, whichever parsers read it: a row of `_conversations`."""

    raw_ts = frame = 0
    application: str | None = None
    server_name: str | None = None
    alpn: str | None = None
    alpn_offered: str | None = None
    tls_version: str | None = None
    raw_hello: int | None = None
    raw_secured: int | None = None
    until_frame: int | None = None
    lost_frame: int | None = None
    # The server's name by DNS, for the protocols that do not state one.
    host: str | None = None
    # The current parser has found its protocol, or has no more to read.
    is_recognised = is_handed_over = False
    # Where in its last piece that parser stopped, if the next protocol may start there.
    successor_at = 0
    # The capture holds the connection's SYN, or lacks the last bytes that the server sent.
    saw_start = missed_replies = False

    def __init__(self, routes: tuple[Route, Route], rows: Rows) -> None:
        """`routes` is indexed by `CLIENT` and `SERVER`, the side that sends."""
        self.routes = routes
        self.rows = rows
        self.add = rows.add

    def recognise(self, application: str, piece: Piece) -> None:
        """Name the protocol. A database keeps its name when it switches to TLS."""
        if self.application is None:
            self.raw_ts, self.frame = piece.first_time, piece.frame
            self.host = self.rows.name_of(self.routes[CLIENT], self.raw_ts)
        if self.application in (None, "HTTP/1", "HTTP/2"):
            self.application = application
        self.is_recognised, self.until_frame = True, None

    def hand_over(self, last: Piece | None = None) -> None:
        """End the current parser. Unless another protocol opens, no request follows `last`."""
        self.is_recognised, self.is_handed_over = False, True
        self.until_frame = last.last_frame if last else None

    def abandon(self, request: Request) -> None:
        """Add a request that is still open at the end."""
        request.expects_reply &= not self.missed_replies
        self.add(request)

    def close(self) -> None:
        if self.application:
            self.rows.add_conversation(self.routes[CLIENT], self)


class Parser(ABC):
    """Reads both directions of a connection. A `side` is `CLIENT` or `SERVER`."""

    def __init__(self, conversation: Conversation) -> None:
        self.conversation = conversation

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


class Opening(NamedTuple):
    """A segment that may open a protocol. `is_client` goes by the SYN, or else by the ports."""

    piece: Piece
    is_client: bool
    ports: tuple[int, ...]


class Protocol(NamedTuple):
    """A protocol over TCP, and how to detect it.

    `may_open` rules out nearly all segments of a chunk at once. `sender` judges one of the rest:
    it returns the side that sent it, or None if it does not open this protocol.
    """

    may_open: Callable[[Starts], Mask]
    sender: Callable[[Opening], int | None]
    parser: Callable[[Conversation], Parser]
    # It can take over a connection that another protocol has handed over.
    can_follow: bool = False
