"""Making TCP segments comparable when offload has cut them differently at different taps."""

import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.rows import changes, ranges
from tracekit.correlate.traffic.packets import Packets
from tracekit.correlate.traffic.sequences import unwrapped

# Segments that overlap wildly, as in a damaged file, are not worth unbounded memory.
_MOST_PIECES = 512


def common_pieces(packets: Packets, rows: Int64s) -> tuple[Int64s, Array]:
    """Cut each of the segments in `rows` wherever any other starts.

    Returns the packet of each piece, in time order, and a key that is equal for the same bytes.
    Offload copies the acknowledgement into every piece, and merges only those that agree in it.
    """
    content = packets.content
    groups, _ = distinct_by_hash(content.flow[rows], content.ack[rows])
    order = order_by(groups)
    starts = np.empty(len(rows), np.int64)
    starts[order] = unwrapped(groups[order], content.seq[rows[order]])
    cuts = np.sort(starts)
    cuts = cuts[changes(cuts)]
    first = np.searchsorted(cuts, starts)
    counts = np.searchsorted(cuts, starts + content.length[rows]) - first
    pieces, owners = ranges(first, np.minimum(counts, _MOST_PIECES))
    return rows[owners], pieces
