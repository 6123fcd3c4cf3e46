from enum import IntEnum

from tracekit.columns.arrow import Array, Int64s
from tracekit.converters.protobuf.steps import Step

MAX_PREFIX: int

class Action(IntEnum):
    """What a step writes after its prefix."""

    NOTHING = 0
    VARINT32 = 1  # The row's int32, sign-extended.
    VARINT64 = 2
    FIXED32 = 3
    FIXED64 = 4
    SIZED = 5  # The row's range of bytes, after its length.
    VERBATIM = 6  # The row's range of bytes alone.
    OPEN = 7  # The length of all up to the matching CLOSE. If absent, all of that is skipped.
    CLOSE = 8

def run(program: list[Step], rows: int, bounds: Int64s | None = None) -> Array:
    """Return the bytes of all rows. Row `i` is `bytes[bounds[i]:bounds[i + 1]]`, if asked for."""
