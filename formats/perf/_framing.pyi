from enum import IntEnum

from tracekit.columns.arrow import Array, Int64s

class Role(IntEnum):
    IMPOSSIBLE = 0
    UNKNOWN = 1
    ORDINARY = 2
    HAS_PAYLOAD = 3

class Framer:
    """`roles` holds the uint8 `Role` of each type. `swapped`: the byte order is not ours."""

    def __init__(
        self, roles: Array, header_size: int, type_at: int, size_at: int, swapped: bool
    ) -> None: ...
    def frame(self, data: Array, at: int) -> tuple[Int64s, int, int]:
        """Return the offsets of the whole records from `at` on, their end, and a role.

        The role is `IMPOSSIBLE` if what follows is no record, and `HAS_PAYLOAD` if the last record
        has one. Otherwise the data ran out.
        """

    def resynchronise(self, data: Array, limit: int, run: int, ends_file: bool) -> int:
        """Return the first offset below `limit` that starts `run` ordinary records, or -1.

        If the data `ends_file`, fewer records will do as long as they end exactly with it.
        """
