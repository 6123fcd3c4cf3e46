"""Requests that stood still behind one of their own process, and then all went on together.

A runtime such as Go's parks a lock's waiters without a system call, so no thread shows the wait.
What shows is a convoy: requests that were read at different times resume at once, after a stretch
in which their process worked and answered hardly any. The first of them is taken for the holder.
"""

import numpy as np

from tracekit.columns._groups import running_max
from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import highest, lowest
from tracekit.columns.intervals import MILLISECOND, History, Timeline
from tracekit.columns.rows import NONE, changes, run_numbers
from tracekit.correlate.scheduling import STALL_NS, State
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts
from tracekit.correlate.waits.pauses import pauses_of

NEEDS = ("thread_states",)

# A lock's waiters go on one after another, each within about this time of the last.
_RELEASE_NS = 2 * MILLISECOND
# Two requests may end together by chance.
_FEWEST_REQUESTS = 3


def claim(parts: Parts, context: Context) -> Claim:
    turns, segments, threads = context.turns, context.segments, context.scheduling.threads
    parts = parts[segments.reader[parts.segment] != NONE]
    turn, starts, ends, pause = pauses_of(parts, context)
    leaders = _leaders(turn, starts, ends, context)
    holders = np.where(leaders == turn, NONE, leaders)[pause]

    is_held = (holders != NONE) & np.isin(
        threads.state[parts.thread], (State.RUNNING, State.SLEEPING)
    )
    parts, waiter = parts[is_held], threads[parts.waiter[is_held]]
    labels: Labels = {
        "kind": KIND["convoy"],
        "reason": REASON["inferred"],
        "machine": waiter.machine,
        "_comm": waiter.comm,
        "holder_machine": waiter.machine,
        "holder_tid": threads.tid[parts.thread],
        "_holder": waiter.comm,
        "_holder_exchange": turns.exchange[holders[is_held]],
    }
    return Claim(parts, labels)


def _leaders(turn: Int64s, starts: Int64s, ends: Int64s, context: Context) -> Int64s:
    """Return for each pause the turn that leads its convoy, or `NONE`."""
    turns, leaders = context.turns, np.full(len(turn), NONE)
    process = turns.process[turn]
    rows = np.flatnonzero((ends - starts >= STALL_NS) & (process >= 0) & ~turns.is_alone[turn])
    if len(rows) < _FEWEST_REQUESTS:
        return leaders
    rows = rows[np.lexsort((ends[rows], process[rows]))]
    starts, ends, process = starts[rows], ends[rows], process[rows]
    is_first = changes(process) | (ends - np.roll(ends, 1) > _RELEASE_NS)
    convoy, count = run_numbers(is_first), int(is_first.sum())
    began, released, sizes = lowest(convoy, starts, count), ends[is_first], np.bincount(convoy)
    arrivals = highest(convoy, starts, count) - began
    is_convoy = (sizes >= _FEWEST_REQUESTS) & (arrivals >= STALL_NS)
    is_convoy &= arrivals > 2 * (highest(convoy, ends, count) - released)
    is_convoy &= _stood_still(process[is_first], began, released, sizes, context)
    first = lowest(convoy, np.where(starts == began[convoy], rows, len(turn) - 1), count)
    leaders[rows] = np.where(is_convoy, turn[first], NONE)[convoy]
    return leaders


def _stood_still(
    processes: Int64s, starts: Int64s, ends: Int64s, sizes: Int64s, context: Context
) -> Mask:
    """Tell whether each process answered fewer requests than waited, and ran for most of the time.

    One that slept may as well have waited for a backend that no capture shows.
    """
    turns, threads = context.turns, context.scheduling.threads
    ranks = np.argsort(np.lexsort((turns.end, turns.process)))
    replies = History(turns.process, turns.end, ranks)
    first = np.searchsorted(np.sort(turns.process), processes) - 1
    answered = replies.at(processes, ends).clip(first) - replies.at(processes, starts).clip(first)
    runs = threads[threads.state == State.RUNNING]
    runs = runs[np.lexsort((runs.start, runs.process))]
    busy = Timeline(runs.process, runs.start, running_max(runs.process, runs.end))
    still: Mask = (answered < sizes) & (2 * busy.covered(processes, starts, ends) > ends - starts)
    return still
