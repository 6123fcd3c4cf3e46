"""What a connection needs from the reader of its protocol."""

from abc import ABC, abstractmethod
from typing import ClassVar

from tracekit.formats.pcap.requests.openings import Opening
from tracekit.formats.pcap.requests.rows import RequestRows, Route
from tracekit.formats.pcap.requests.streams import Piece

UNTIL_OPENING = -1


class Conversation(ABC):
    """Reads both directions of a connection. Side `i` sends along `routes[i]`."""

    OPENINGS: ClassVar[tuple[Opening, ...]]

    def __init__(self, routes: tuple[Route, Route], rows: RequestRows) -> None:
        self.routes = routes
        self.rows = rows

    @abstractmethod
    def unwanted(self, side: int) -> int:
        """Tell how many of a side's next bytes need not be seen, or return `UNTIL_OPENING`."""

    @abstractmethod
    def take(self, side: int, piece: Piece) -> None:
        """Read a side's next piece."""

    @abstractmethod
    def close(self, ended: bool) -> int:
        """Add the open requests to `rows`, and return how many are left without an end.

        `ended` tells that the connection was closed, and not that we stopped following it.
        """
