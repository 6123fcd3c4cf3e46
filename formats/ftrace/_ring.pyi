from tracekit.columns.arrow import Array, Int64s, Mask

class Walker:
    """The shifts place the bit fields of an event's header. `swapped`: the order is not ours."""

    def __init__(
        self, header_size: int, kind_shift: int, delta_shift: int, swapped: bool
    ) -> None: ...
    def walk(
        self, data: Array, starts: Int64s, used: Int64s, page_times: Array
    ) -> tuple[Int64s, Int64s, Int64s, Int64s, Mask]:
        """Given each page's start, the bytes in use after its header, and its uint64 time, return:

        - the offset, length and time of each event's data, which holds its common fields at least;
        - how many events each page has, and whether they break off before its end.
        """
