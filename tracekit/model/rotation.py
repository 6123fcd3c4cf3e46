"""What a reader tells of a file's two ends, so that the pieces of a rotated capture are found."""

from collections.abc import Hashable
from enum import IntEnum
from typing import Protocol, Self

# The `_cause` of such a row in `losses`.
MISSING_PIECE = "missing piece"

# The tables whose rows name the piece that holds a packet. All others name the stream.
TABLES_BY_PIECE = ("packets", "sightings")


class Seam(IntEnum):
    """What the end of one file and the start of a later one say. Higher is stronger evidence."""

    # Different recorders wrote them.
    APART = 0
    UNKNOWN = 1
    # The same hosts talk in both.
    ALIKE = 2
    # A connection goes on, but a stretch of it is in neither file.
    SKIPS = 3
    # A connection goes on just where it stopped.
    CONTINUES = 4
    # Both state the same run of the recorder.
    SAME_RUN = 5


class Ends(Protocol):
    """The start and the end of a file. Times are raw, in ns."""

    @property
    def settings(self) -> Hashable:
        """Return what a recorder writes alike into every piece."""

    @property
    def times(self) -> tuple[int, int] | None:
        """Return the first and the last time, if any record has one."""

    @property
    def longest_pause(self) -> int:
        """Return the longest time without a record, near either end."""

    def seam(self, later: Self) -> Seam: ...
