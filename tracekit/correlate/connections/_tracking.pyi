from typing import Any

import numpy as np

from tracekit.columns.arrow import Array, Int64s

# What the tracker adds to times, so that 0 can mean never.
TIME_SHIFT: int
# The structs of `_state.pxi`.
CONNECTION: np.dtype[Any]
STALL: np.dtype[Any]

class Tracker:
    """The first `count` rows of `table` are the connections that are being followed."""

    table: Array
    count: int
    next_id: int

    def __init__(self, first_id: int, servers: Int64s) -> None:
        """`servers` are endpoints that are known to accept connections."""

    def track(self, rows: Any, groups: Int64s, slots: Int64s) -> tuple[Int64s, Array]:
        """Follow `Headers` that are in time order. Return each one's connection and marks.

        `groups` numbers their keys, and `slots` gives each group's row of `table`, or -1.
        """

    def drain(self) -> tuple[Array, Int64s, Int64s]:
        """Return what the last `track` found.

        That is the stalls that ended; the row and episode of each packet marked as a repair; and
        the episodes that were revoked.
        """

def last_stalls(closed: Array) -> Array:
    """Finish the accounts of some connections, and return the stalls that they still hold."""
