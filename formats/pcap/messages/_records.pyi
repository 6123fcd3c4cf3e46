from collections.abc import Callable, Iterator, Mapping

import construct as c

from tracekit.formats.pcap.messages._conversation import Piece

# What a kind of record can be, other than wanted: part of a message, part of none, or impossible.
PASS: int
IGNORE: int
INVALID: int

class Framing:
    """A header with the fields `length` and perhaps `kind`, and what to do with each kind."""

    header_size: int
    length_at: int
    length_size: int
    little_endian: bool
    kind_at: int
    # The bytes of a record that its length leaves out.
    uncounted: int

    def __init__(
        self,
        layout: c.Struct,
        wanted: Mapping[int, int],
        others: int,
        largest: int,
        counts_itself: bool = False,
        little_endian: bool = False,
    ) -> None:
        """`wanted` gives the bytes to keep of each kind. A size above `largest` is invalid."""

    def headers(self, data: bytes) -> Iterator[tuple[int, int, int]]:
        """Yield the offset, size and kind of each record whose header is in `data`."""

class Records:
    """One direction of a connection.

    At the last byte of a wanted record, `on_record` gets what was kept of it, with its header.
    Where a header is missing or invalid, the walk is lost: `on_lost` gets that piece and all later
    ones, until `resumes` accepts one as the start of a record.
    """

    framing: Framing
    is_lost: bool
    # Where the current message began. The parser sets `start` to None at each message's end.
    start: Piece | None
    start_at: int
    # The whole sizes of the last two records.
    size: int
    previous_size: int

    def __init__(
        self,
        framing: Framing,
        on_record: Callable[[bytes, Piece], None],
        on_lost: Callable[[Piece], None],
        resumes: Callable[[Piece], object],
    ) -> None: ...
    @property
    def unwanted(self) -> int: ...
    def take(self, piece: Piece) -> None: ...
    def skip(self, count: int) -> None:
        """Expect a header after so many bytes."""

    def stop(self) -> None:
        """Pass over all that follows, and let go of the parser."""
