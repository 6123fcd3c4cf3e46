"""Walking a stream of records, each of which starts with a header that gives its length."""

from collections.abc import Callable

from tracekit.formats.pcap.requests._tcp import Piece


class HeadedRecords:
    """Where a header is missing or makes no sense, it tries again at the next segment.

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
