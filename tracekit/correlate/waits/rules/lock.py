"""A request that waited for another: for a lock that it held, or the worker that it kept.

Idle workers sleep just as a lock's waiters do. So a sleep counts only between a thread's reading
a request and its reply, in a server that keeps each request on one thread.
"""

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import hashed
from tracekit.columns.intervals import History, key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import PROMPT_NS, State
from tracekit.correlate.waits.callees import CallRows, critical_calls
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts, first_true

NEEDS = ("thread_states",)


def claim(parts: Parts, context: Context) -> Claim:
    threads, turns, segments = context.scheduling.threads, context.turns, context.segments
    parts = parts[np.isin(threads.state[parts.thread], (State.RUNNING, State.SLEEPING))]
    keys = key_of(threads.machine, threads.tid)
    parts, held = parts.cut(turns.by_thread, keys[_holders(parts, context)])
    is_waiting = _waits_for_worker(parts, context) & (held != NONE) | _waits_for_lock(
        parts, context
    )
    # A sleep in which others waited for the sleeper is the lock's time for that request too.
    awaited = _holders(parts[is_waiting & (parts.end - parts.start > PROMPT_NS)], context)
    awaited = awaited[threads.state[awaited] == State.SLEEPING]
    is_holding = np.isin(parts.waiter, awaited) & (parts.thread == parts.waiter)
    parts = parts[is_waiting | (is_holding & segments.is_turn[parts.segment])]

    def holders_exchange(parts: Parts) -> Int64s:
        return turns.exchange[turns.by_thread.at(keys[_holders(parts, context)], parts.start)]

    # If a backend stalls the holder, those behind it wait for that backend.
    calls = context.scheduling.read(CallRows, "_calls")
    calls = calls[calls.is_stall != 0]
    parts, rows = parts.cut(critical_calls(calls), holders_exchange(parts))
    holder, waiter = threads[_holders(parts, context)], threads[parts.waiter]
    labels: Labels = {
        "kind": np.where(rows == NONE, KIND["lock"], KIND["backend"]),
        "reason": first_true(
            REASON["mutex"],
            (rows != NONE, REASON["backlog"]),
            (segments.is_unread[parts.segment], REASON["pool"]),
            (parts.thread == parts.waiter, REASON["holding"]),
        ),
        "tid": waiter.tid,
        "_comm": waiter.comm,
        "holder_machine": holder.machine,
        "holder_tid": holder.tid,
        "_holder": np.where(rows == NONE, holder.comm, calls.callee[rows]),
        "_holder_exchange": holders_exchange(parts),
        "_call": calls.exchange[rows],
    }
    return Claim(parts, context.thread_labels(parts) | labels)


def _holders(parts: Parts, context: Context) -> Int64s:
    """Return rows of threads: the worker that will read the request, or else the last waker."""
    return np.where(context.segments.is_unread[parts.segment], parts.waiter, parts.thread)


def _waits_for_worker(parts: Parts, context: Context) -> Mask:
    """The thread that will read the request sleeps on, although the request has arrived."""
    segments, threads = context.segments, context.scheduling.threads
    sleep = threads[parts.waiter]
    sleeps_on: Mask = sleep.end - np.maximum(sleep.start, segments.start[parts.segment]) > PROMPT_NS
    sleeps_on &= (sleep.state == State.SLEEPING) & segments.is_unread[parts.segment]
    return sleeps_on


def _waits_for_lock(parts: Parts, context: Context) -> Mask:
    """Another thread of the program ends the sleep, and is no helper that this one set to work."""
    scheduling, threads, turns = context.scheduling, context.scheduling.threads, context.turns
    sleep, wakers = threads[parts.waiter], scheduling.wakers[parts.waiter]
    own = turns.by_thread.at(key_of(sleep.machine, sleep.tid), parts.start)
    is_dedicated = turns.is_alone[own] & (turns.hop[own] == parts.hop)
    waker = threads[scheduling.by_thread.at(wakers, sleep.end)]

    woken = threads[threads.waker_tid > 0]
    pairs = hashed(key_of(woken.machine, woken.tid), woken.waker_tid).view(np.int64)
    asked = History(pairs, woken.start, woken.start).at(
        hashed(wakers, sleep.tid).view(np.int64), sleep.end
    )
    is_helper = (asked >= turns.start[own]) & (turns.by_thread.at(wakers, sleep.end) == NONE)
    is_lock: Mask = (parts.thread != parts.waiter) & sleep.is_same_program(waker) & ~is_helper
    is_lock &= is_dedicated
    return is_lock
