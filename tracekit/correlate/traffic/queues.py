"""Pairing by order: identical packets at two points, tracepoints, and requests without ids."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.rows import in_time_order
from tracekit.correlate.traffic._queueing import pair_sorted

_DOUBTFUL = -2


@dataclass(frozen=True)
class Pairs:
    """`earlier[i]` goes with `later[i]`. `doubtful` rows could be paired in several ways."""

    earlier: Int64s
    later: Int64s
    doubtful: Int64s


def pair_in_order(groups: Int64s, times: Int64s, is_later: Mask, horizon: int) -> Pairs:
    """Treat each group as a queue that some rows enter and the others leave, in order.

    A row whose partner was lost shifts no other pair: it is found where the queue fails to empty.
    """
    by_time = in_time_order(times)
    order = order_by(groups[by_time])
    if not isinstance(by_time, slice):
        order = by_time[order]
    leaves = is_later[order]
    partners = pair_sorted(groups[order], times[order], leaves.view(np.uint8), horizon)
    paired = np.flatnonzero((partners >= 0) & ~leaves)
    return Pairs(order[paired], order[partners[paired]], order[partners == _DOUBTFUL])
