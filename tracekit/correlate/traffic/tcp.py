"""TCP's sequence numbers on an axis that does not wrap, and that no two streams share."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.rows import NONE, changes, run_numbers
from tracekit.correlate.traffic.packets import ACK, SYN, Content

# Each stream has this many bits of the axis, and starts in the middle of them.
STREAM_BITS = 39


def unwrapped(streams: Int64s, values: Array) -> Int64s:
    """Place uint32 `values`, given in time order within each run of equal `streams`."""
    steps = np.zeros(len(values), np.int64)
    steps[1:] = np.diff(values).view(np.int32)
    total = np.cumsum(steps)
    starts = changes(streams)
    return total - total[starts][run_numbers(starts)] + (2 * streams + 1 << STREAM_BITS - 1)


@dataclass(frozen=True)
class Segments:
    """TCP segments, sorted by connection and then time. `rows` says where each came from."""

    rows: Int64s
    connection: Int64s
    # Twice the connection, plus the side that sent it.
    stream: Int64s
    start: Int64s
    end: Int64s
    # How much of the other side's stream it acknowledges, or `NONE`.
    acked: Int64s


def segments(content: Content, rows: Int64s) -> Segments:
    """`rows` are TCP's, in time order. A new handshake on the same ports is a new connection."""
    conversation, _ = distinct_by_hash(content.flow[rows] >> 1)
    order = order_by(conversation)
    rows = rows[order]
    flags, side = content.flags[rows], (content.flow[rows] & 1).astype(np.int64)
    starts = changes(conversation[order])
    starts[1:] |= (flags[1:] & (SYN | ACK) == SYN) & (flags[:-1] & SYN == 0)
    connection = run_numbers(starts)
    seq, ack = content.seq[rows], content.ack[rows]
    start, acked = np.empty(len(rows), np.int64), np.full(len(rows), NONE)
    for sender in (0, 1):
        known = np.flatnonzero((side == sender) | (flags & ACK != 0))
        sent = side[known] == sender
        positions = unwrapped(
            2 * connection[known] + sender, np.where(sent, seq[known], ack[known])
        )
        start[known[sent]], acked[known[~sent]] = positions[sent], positions[~sent]
    end = start + np.maximum(content.length[rows], 0)
    return Segments(rows, connection, 2 * connection + side, start, end, acked)
