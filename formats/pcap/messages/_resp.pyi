from collections.abc import Callable

from tracekit.formats.pcap.messages._conversation import Piece

class Values:
    """One direction, cut into values, as `Records` does for records.

    `on_value` gets a value's `head`, its first 64 bytes. Nested values are only counted, so any
    depth takes the same memory. With `has_inline`, any line of text is a value too.
    """

    start: Piece | None
    start_at: int
    head: bytes

    def __init__(
        self,
        on_value: Callable[[bytes, Piece], None],
        on_lost: Callable[[Piece], None],
        resumes: Callable[[Piece], object],
        has_inline: bool,
    ) -> None: ...
    @property
    def unwanted(self) -> int: ...
    def take(self, piece: Piece) -> None: ...
    def skip(self, count: int) -> None: ...
    def stop(self) -> None: ...
