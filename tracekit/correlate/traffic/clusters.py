"""Gathering the packets that look the same and are near in time."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.intervals import SECOND
from tracekit.columns.rows import changes, run_numbers

# No packet takes longer than this from one point to the next.
LONGEST_HOP = 3 * SECOND


@dataclass(frozen=True)
class Clusters:
    """`rows` are sorted by `cluster`, then time. A cluster is `plain` if no tap has two rows."""

    rows: Int64s
    cluster: Int64s
    plain: Mask

    def neighbours(self, distance: int = 1) -> Int64s:
        """Return the positions whose cluster goes on for `distance` more rows."""
        return np.flatnonzero(self.cluster[distance:] == self.cluster[:-distance])

    def where(self, chosen: Mask) -> "Clusters":
        if chosen.all():
            return self
        return Clusters(self.rows[chosen], self.cluster[chosen], self.plain[chosen])


def cluster(keys: Array, times: Int64s, taps: Array) -> Clusters:
    """Rows are given in time order. Clusters that only one tap saw are left out."""
    groups, _ = distinct_by_hash(keys)
    rows = order_by(groups)
    starts = changes(groups[rows])
    starts[1:] |= np.diff(times[rows]) > LONGEST_HOP
    numbers, taps = run_numbers(starts), taps[rows]
    firsts = np.flatnonzero(starts)
    shared = np.logical_or.reduceat(changes(taps) & ~starts, firsts)
    plain = _distinct_taps(numbers, taps, firsts) == np.diff(firsts, append=len(rows))
    return Clusters(rows, numbers, plain[numbers]).where(shared[numbers])


def _distinct_taps(numbers: Int64s, taps: Array, firsts: Int64s) -> Array:
    if taps.max() < 64:
        bits = np.uint64(1) << taps.astype(np.uint64)
        counts: Array = np.bitwise_count(np.bitwise_or.reduceat(bits, firsts))
        return counts
    return np.bincount(numbers[distinct_by_hash(numbers, taps)[1]])
