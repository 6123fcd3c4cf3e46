"""What a connection needs from the reader of its protocol."""

from abc import ABC, abstractmethod

from tracekit.formats.pcap.requests._tcp import Piece
from tracekit.formats.pcap.requests.rows import RequestRows, Route


class Conversation(ABC):
    """Reads both directions of a connection. Side `i` sends along `routes[i]`."""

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
