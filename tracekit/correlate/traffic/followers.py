"""Packets that only continue or repeat an earlier one at their tap, and share its journey."""

import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.intervals import MICROSECOND
from tracekit.columns.rows import NO_ROWS, changes, run_numbers
from tracekit.correlate.traffic.clusters import LONGEST_HOP
from tracekit.correlate.traffic.packets import Packets
from tracekit.correlate.traffic.places import Places

# How soon a packet shows again on the next interface of its machine. Without an IP id, a longer
# allowance would swallow packets that are merely alike.
_REPEAT_WITH_ID, _REPEAT_WITHOUT_ID = 2000 * MICROSECOND, 50 * MICROSECOND


def fragments(packets: Packets) -> tuple[Int64s, Int64s]:
    """Return the later fragments, and the first fragment of each, which alone has the ports."""
    rows = np.flatnonzero(packets.fragment_offset >= 0)
    if not len(rows):
        return NO_ROWS, NO_ROWS
    pieces = packets[rows]
    keys, _ = distinct_by_hash(pieces.tap, pieces.content.src, pieces.content.dst, pieces.ip_id)
    rows, datagram = _runs(rows, keys, pieces.ts, np.full(len(rows), LONGEST_HOP))
    is_first = packets.fragment_offset[rows] == 0
    heads = np.full(len(rows), -1)
    heads[datagram[is_first]] = rows[is_first]
    follows = ~is_first & (heads[datagram] >= 0)
    return rows[follows], heads[datagram[follows]]


def repeats(packets: Packets, keys: Array, places: Places) -> tuple[Int64s, Int64s]:
    """Return the packets that an undivided tap saw again, and the first sighting of each."""
    rows = np.flatnonzero(places.is_undivided.take(packets.tap))
    if not len(rows):
        return NO_ROWS, NO_ROWS
    groups, _ = distinct_by_hash(packets.tap[rows], keys[rows], packets.fragment_offset[rows])
    allowed = np.where(packets.ip_id[rows] > 0, _REPEAT_WITH_ID, _REPEAT_WITHOUT_ID)
    rows, run = _runs(rows, groups, packets.ts[rows], allowed)
    starts = changes(run)
    return rows[~starts], rows[starts][run[~starts]]


def _runs(rows: Int64s, groups: Int64s, times: Int64s, gaps: Int64s) -> tuple[Int64s, Int64s]:
    """Sort rows by group, and number the runs in which each is within its gap of the last."""
    order = order_by(groups)
    starts = changes(groups[order])
    starts[1:] |= np.diff(times[order]) > gaps[order[1:]]
    return rows[order], run_numbers(starts)
