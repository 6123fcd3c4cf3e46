from collections.abc import Callable, Iterable

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.pcap.messages._conversation import Piece
from tracekit.formats.pcap.messages.rows import RouteFields, Rows

class Question:
    """It has no type and no name if it is cut off or malformed."""

    is_internet: bool

    def __init__(
        self,
        checksum: int,
        kind: str | None = None,
        name: str | None = None,
        is_internet: bool = False,
    ) -> None: ...

class Queries:
    """Pairs by route, id and question. A query that is sent again stays one request.

    A reply fails with any code but 0.
    """

    def __init__(
        self,
        rows: Rows,
        read_question: Callable[[bytes], Question],
        is_unicast: Callable[[str], bool],
        address_text: Callable[[bytes], str],
    ) -> None: ...
    def read(self, route: RouteFields, message: bytes, first: Piece, last: Piece) -> bool:
        """Take the start of a message. Return whether it is a query."""

    def read_datagrams(self, data: Array, routes: Iterable[RouteFields], columns: Int64s) -> None:
        """The four rows of `columns` are the messages' starts, ends, times and frames."""

    def finish(self) -> int:
        """Add the queries that have no reply, and return their number."""
