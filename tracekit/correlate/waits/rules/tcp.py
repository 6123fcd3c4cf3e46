"""Time in which TCP held data back: for a loss, for the receiver's window, or by Nagle's rule."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, is_in, to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.intervals import Timeline
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import Intervals
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Parts
from tracekit.model.catalog.connections import STALL_WAITS

NEEDS = ("_tcp_stalls",)


@dataclass(frozen=True)
class _Stalls(Intervals):
    connection: Int64s
    from_client: Int64s
    stall: Int64s


def claim(parts: Parts, context: Context) -> Claim:
    return claim_stalls(parts, context, "retransmission", "zero_window", "window_limited", "nagle")


def claim_stalls(parts: Parts, context: Context, *kinds: str) -> Claim:
    """Claim the time in which the end that was to send had a stall of some kinds of wait."""
    meanings = {stall: wait for stall, wait in STALL_WAITS.items() if wait[0] in kinds}
    stalls = context.scheduling.read(_Stalls, "_tcp_stalls", stall=list(meanings))
    connections = to_numpy(context.hops["_connection"])
    asks = is_in(context.hops["kind"], "request_rest")
    parts = parts[IdSet([stalls.connection]).contains(connections)[parts.hop]]
    timeline = Timeline(2 * stalls.connection + stalls.from_client, stalls.start, stalls.end)
    parts, rows = parts.cut(timeline, (2 * connections + asks)[parts.hop])
    parts, stalls = parts[rows != NONE], stalls[rows[rows != NONE]]
    codes = context.scheduling.names.codes(meanings)
    meaning = np.argmax(stalls.stall[:, None] == codes, axis=1)
    numbers = np.array([(KIND[k], REASON[s], REASON[c]) for k, s, c in meanings.values()])
    reasons = numbers[meaning, 1 + stalls.from_client]
    return Claim(parts, {"kind": numbers[meaning, 0], "reason": reasons})
