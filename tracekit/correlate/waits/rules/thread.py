"""A thread that ran, waited for a CPU, or slept for a reason that no earlier rule knows."""

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import SLOWEST_WAKE_NS, State
from tracekit.correlate.waits.locating import sleeps_on_something_else
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts, first_true

NEEDS = ("thread_states",)


def claim(parts: Parts, context: Context) -> Claim:
    scheduling, threads = context.scheduling, context.scheduling.threads
    parts = parts[~np.isin(_states(parts, context), (NONE, State.LOST))]
    keys = key_of(threads.machine, threads.tid)[parts.thread]
    parts, cpus = context.with_queues(parts, keys, parts.thread, threads)
    keys = key_of(threads.machine[parts.thread], cpus)
    parts, holders, cpus = parts.cut_with(cpus, scheduling.holders_by_cpu, keys)
    state = _states(parts, context)
    runs, queues = state == State.RUNNING, state == State.RUNNABLE
    # Only a recording of whole CPUs has the idle task among its wakers.
    is_idle = np.isin(threads.source[parts.thread], threads.source[threads.waker_tid == 0])
    is_idle &= (holders == NONE) & (parts.end - parts.start > SLOWEST_WAKE_NS)
    labels: Labels = {
        "kind": first_true(
            KIND["thread_blocked"], (runs, KIND["running"]), (queues, KIND["thread_runnable"])
        ),
        "reason": first_true(
            REASON["not_yet_woken"],
            (threads.state[parts.thread] == State.LOST, REASON["inferred"]),
            (runs, NONE),
            (queues & is_idle, REASON["idle_cpu"]),
            (queues & (threads.waker_tid[parts.thread] != NONE), REASON["woken"]),
            (queues, REASON["preempted"]),
            (state == State.UNINTERRUPTIBLE, REASON["uninterruptible"]),
            (sleeps_on_something_else(parts, context), REASON["sleeping"]),
        ),
        "vcpu": np.where(runs | queues, scheduling.vcpus.vcpu[parts.vcpu], NONE),
        "cpu": cpus,
    }
    return Claim(parts, labels | context.thread_labels(parts) | context.holder_labels(holders))


def _states(parts: Parts, context: Context) -> Int64s:
    """Return the thread's state. Infer it where a sleep is known, but not its end.

    A recording of one process shows each switch out and none in. A thread that fell asleep in its
    turn is taken to sleep until it is next seen. One that slept before was woken by the request.
    """
    threads = context.scheduling.threads
    in_turn = context.segments.is_turn[parts.segment]
    slept = in_turn & (threads.first_state[parts.thread] >= State.BLOCKED)
    inferred = np.where(
        threads.start[parts.thread] > context.segments.start[parts.segment],
        State.SLEEPING,
        State.RUNNING,
    )
    return np.where(slept, inferred, threads.state[parts.thread])
