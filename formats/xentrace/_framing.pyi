from collections.abc import Callable, Mapping, Sequence

from tracekit.columns.arrow import Array, Int64s

# The most bytes that `Scanner.scan` leaves at the end of a piece. No record is as long.
LOOKAHEAD: int
# The bytes of `payloads` that `Merger.merge` needs for each row.
PAYLOAD_ROOM: int

class Numbering:
    """Numbers up to `limit` distinct uint32 keys from 0, in order of first appearance."""

    def __init__(self, limit: int) -> None: ...
    def keys(self) -> Array: ...
    def number(self, keys: Array, wanted: Array) -> Array:
        """Return each key's int32 number, or -1 if its `wanted` byte is 0 or the limit is hit."""

class Scanner:
    """Walks a file once. After damage it resumes at the next window header. -1 means no time."""

    # The distinct record headers. `kinds` has a row for each, about the first payload words:
    # `any_bits` is their union and `largest_half` the largest of their low halves.
    headers: Numbering
    kinds: Array
    # By CPU number: `windows`, the `first` and `last` time, and `silence_from` and `silence_to`,
    # its longest pause before the first time in its second window.
    cpus: Array
    # How often a CPU's time went back, other than at a stray.
    steps_back: int
    windows_past_limit: int

    def __init__(
        self, framing: Mapping[str, int], max_cpus: int, max_kinds: int, stray_cycles: int
    ) -> None: ...
    def scan(self, data: Array, base: int, is_last: bool) -> tuple[int, Array, Array, Array]:
        """Take the piece at offset `base`. Return the bytes used and three arrays of findings.

        Windows: `cpu`, whole records from `start` to `stop`, `declared_stop`, the CPU's
        `time_before` it and its `first_time`. Lost-record events: `cpu`, `payload_at`,
        `time_before` and `time`. Strays, which are timestamps more than `stray_cycles` out of
        line with both neighbours: the offset `at`, and the `time` to use instead.
        """

class Merger:
    """Merges a stream of whole records for each of `cpus`, by time and then by CPU."""

    def __init__(
        self, framing: Mapping[str, int], headers: Numbering, cpus: Sequence[int], buffer_bytes: int
    ) -> None: ...
    @property
    def finished(self) -> bool: ...
    def merge(
        self,
        times: Int64s,
        cpus: Array,
        headers: Array,
        kinds: Array,
        starts: Int64s,
        payloads: Array,
        row: int,
    ) -> int:
        """Fill rows from `row` on, and return the next. It stops early to ask for a `refill`.

        Padding is dropped. An untimed record gets its CPU's last time, or -1. A kind is the
        header's number. A row's payload is `payloads[starts[row]:starts[row + 1]]`.
        """

    def refill(self, read_into: Callable[[int, Array], int]) -> None:
        """Call `read_into(stream, out)` for the stream that ran low. A short count ends it."""
