"""What the readers of all protocols share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import IntEnum

from tracekit.formats.pcap.messages._tcp import Piece
from tracekit.formats.pcap.messages.rows import RequestRows, Route


class Opening(IntEnum):
    """What a segment starts with, as the `detect` function of its protocol tells."""

    NONE = 0
    HTTP = 1
    HTTP2 = 2
    DNS = 3
    TLS_HELLO = 4
    TLS_DATA = 5
    TLS_ALERT = 6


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


class HeadedRecords:
    """A stream of records whose headers give their lengths. A bad one costs its segment.

    `wanted` is given the start of a record, and says how much of it it needs in all. `on_start`
    is given that much, or what was captured of it, with the piece and the byte at which it began;
    it returns the record's whole length, or 0 if it is no record. `on_end` is given the time of
    the record's last byte.
    """

    def __init__(
        self,
        wanted: Callable[[bytes], int],
        on_start: Callable[[bytes, Piece, int], int],
        on_end: Callable[[int], None],
    ) -> None:
        self._wanted = wanted
        self._on_start = on_start
        self._on_end = on_end
        self.unwanted = 0
        self._known = b""
        self._start: tuple[Piece, int] | None = None

    def take(self, piece: Piece) -> None:
        at = 0
        while at < piece.length:
            if not self.unwanted:
                self._start = self._start or (piece, at)
                while (missing := self._wanted(self._known) - len(self._known)) > 0:
                    more = piece.data[at : at + missing]
                    if not more:
                        break
                    self._known += more
                    at += len(more)
                if missing > 0 and at == piece.length:
                    return
                length = self._on_start(self._known, *self._start)
                self.unwanted = max(length - len(self._known), 0)
                self._known, self._start = b"", None
                if not length:
                    return
            passed = min(self.unwanted, piece.length - at)
            self.unwanted -= passed
            at += passed
            if not self.unwanted:
                self._on_end(piece.last_time)
