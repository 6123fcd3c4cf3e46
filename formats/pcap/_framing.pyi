from tracekit.columns.arrow import Array, Int64s

class Framer:
    """Finds the records of one file, and finds its way back to them after damage."""

    # The first record that claimed more than `max_size`: its distance from the first byte given,
    # and its claim. The claim is 0 if there was none.
    oversized_at: int
    oversized_size: int

    def frame(self, data: Array, final: bool) -> tuple[Int64s, Int64s, int]:
        """Return where each whole record starts and ends, and how many bytes are dealt with.

        The next call's `data` must start after those bytes. `final` says that the file ends with
        `data`. The records found do not depend on how the file is divided among calls.
        """

class PcapFramer(Framer):
    """pcap has no marker between records, so a header is judged by how plausible it is.

    One that is consistent, and within a day of the last, is taken as it is. One that is only
    either needs a plausible header after it. After damage it takes three in a row that are both.
    """

    def __init__(
        self,
        *,
        header_size: int,
        seconds_at: int,
        ticks_at: int,
        cap_len_at: int,
        len_at: int,
        ticks_per_second: int,
        big_endian: bool,
        max_size: int,
    ) -> None: ...

class BlockFramer(Framer):
    """A pcapng block repeats its size at its end. Each section block sets the byte order.

    After damage, only a type from 1 to `last_common_type`, or a section, is taken for a block.
    """

    def __init__(
        self,
        *,
        header_size: int,
        type_at: int,
        size_at: int,
        trailer_size: int,
        alignment: int,
        section_type: int,
        byte_order_at: int,
        byte_order_magic: int,
        last_common_type: int,
        max_size: int,
    ) -> None: ...
