"""Captured packets as both file formats hand them over, before any header is decoded."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask

NS_PER_SECOND = 10**9

# Some rows of a chunk. `ALL` is the common case, and indexing by it copies nothing.
Rows = Int64s | slice
ALL = slice(None)


class Direction(IntEnum):
    """The codes of the `direction` column, which is null for any negative one."""

    UNKNOWN = -1
    IN = 0
    OUT = 1


@dataclass(frozen=True)
class InterfaceRows:
    """The packets of a chunk that one interface captured."""

    name: str
    link_type: int
    rows: Rows


@dataclass(frozen=True)
class Frames:
    """Consecutive packets. Packet `i` is `cap_len[i]` bytes of `data` from `starts[i]` on."""

    data: Array
    # Where `data` lies in the file.
    offset: int
    starts: Int64s
    cap_len: Int64s
    wire_len: Int64s
    times: Int64s
    # Which of `times` are known; None if all are.
    timed: Mask | None
    # A packet whose interface the file does not describe is in none of these.
    interfaces: Sequence[InterfaceRows]
    first_frame: int
    big_endian: bool
    directions: Array | None = None

    def __len__(self) -> int:
        return len(self.starts)


def groups(keys: Array) -> Iterator[tuple[int, Rows]]:
    """Yield each distinct key with its rows, which ascend."""
    if not len(keys):
        return
    if (keys == keys[0]).all():
        yield int(keys[0]), ALL
        return
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    for rows in np.split(order, np.flatnonzero(ordered[1:] != ordered[:-1]) + 1):
        yield int(keys[rows[0]]), rows


def within(rows: Rows, chosen: Rows) -> Rows:
    """Return `rows[chosen]`."""
    return chosen if isinstance(rows, slice) else rows[chosen]
