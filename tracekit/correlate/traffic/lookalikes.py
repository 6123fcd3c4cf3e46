"""Packets that look the same and are near in time: at several points, or again at one."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find
from tracekit.columns.intervals import MICROSECOND, SECOND
from tracekit.columns.rows import NO_ROWS, NONE, changes, run_numbers
from tracekit.correlate.traffic.packets import Packets
from tracekit.correlate.traffic.points import Points

# The longest that a packet takes from point to point: Linux holds one for 3 s while ARP retries.
LONGEST_HOP = 3 * SECOND


@dataclass(frozen=True)
class Clusters:
    """`rows` are sorted by `cluster`, then time. A cluster is `plain` if no point has two rows."""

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


def cluster(keys: Array, times: Int64s, capture_points: Array) -> Clusters:
    """Rows are given in time order. Clusters that only one capture point saw are left out."""
    groups, _ = distinct_by_hash(keys)
    rows = order_by(groups)
    starts = changes(groups[rows])
    starts[1:] |= np.diff(times[rows]) > LONGEST_HOP
    numbers, capture_points = run_numbers(starts), capture_points[rows]
    firsts = np.flatnonzero(starts)
    shared = np.logical_or.reduceat(changes(capture_points) & ~starts, firsts)
    plain = _distinct_points(numbers, capture_points, firsts) == np.diff(firsts, append=len(rows))
    return Clusters(rows, numbers, plain[numbers]).where(shared[numbers])


def _distinct_points(numbers: Int64s, capture_points: Array, firsts: Int64s) -> Array:
    if capture_points.max() < 64:
        bits = np.uint64(1) << capture_points.astype(np.uint64)
        counts: Array = np.bitwise_count(np.bitwise_or.reduceat(bits, firsts))
        return counts
    return np.bincount(numbers[distinct_by_hash(numbers, capture_points)[1]])


# How soon a packet shows again on the next interface of its machine. Without an IP id, a longer
# allowance would swallow packets that are merely alike.
_REPEAT_WITH_ID, _REPEAT_WITHOUT_ID = 2000 * MICROSECOND, 50 * MICROSECOND


def fragments(packets: Packets) -> tuple[Int64s, Int64s]:
    """Return the later fragments, and the first fragment of each, which alone has the ports."""
    rows = np.flatnonzero(packets.fragment_offset >= 0)
    if not len(rows):
        return NO_ROWS, NO_ROWS
    pieces = packets[rows]
    keys, _ = distinct_by_hash(
        pieces.capture_point, pieces.content.src, pieces.content.dst, pieces.ip_id
    )
    rows, datagram = _runs(rows, keys, pieces.ts, np.full(len(rows), LONGEST_HOP))
    is_first = packets.fragment_offset[rows] == 0
    heads = np.full(len(rows), -1)
    heads[datagram[is_first]] = rows[is_first]
    follows = ~is_first & (heads[datagram] >= 0)
    return rows[follows], heads[datagram[follows]]


def repeats(packets: Packets, keys: Array, points: Points) -> tuple[Int64s, Int64s]:
    """Return the packets that a mirror port or an undivided point showed again, and the firsts."""
    is_undivided = points.is_undivided.take(packets.capture_point)
    is_mirrored = find(keys, keys[packets.is_mirrored]) != NONE
    rows = np.flatnonzero(is_undivided | is_mirrored)
    if not len(rows):
        return NO_ROWS, NO_ROWS
    groups, _ = distinct_by_hash(
        packets.capture_point[rows], keys[rows], packets.fragment_offset[rows]
    )
    allowed = np.where(packets.ip_id[rows] > 0, _REPEAT_WITH_ID, _REPEAT_WITHOUT_ID)
    rows, run = _runs(rows, groups, packets.ts[rows], allowed)
    starts = changes(run)
    again = ~starts & (is_undivided | packets.is_mirrored)[rows]
    return rows[again], rows[starts][run[again]]


def _runs(rows: Int64s, groups: Int64s, times: Int64s, gaps: Int64s) -> tuple[Int64s, Int64s]:
    """Sort rows by group, and number the runs in which each is within its gap of the last."""
    order = order_by(groups)
    starts = changes(groups[order])
    starts[1:] |= np.diff(times[order]) > gaps[order[1:]]
    return rows[order], run_numbers(starts)
