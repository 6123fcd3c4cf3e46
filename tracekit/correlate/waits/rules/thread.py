"""A thread that ran, waited for a CPU, or slept for a reason that no earlier rule knows.

A recording of some processes only can lack the holder, so a CPU without one is not called idle.
"""

import numpy as np

from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import State
from tracekit.correlate.waits.locating import sleeps_on_something_else
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts, first_true

NEEDS = ("thread_states",)


def claim(parts: Parts, context: Context) -> Claim:
    scheduling, threads = context.scheduling, context.scheduling.threads
    parts = parts[~np.isin(threads.state[parts.thread], (NONE, State.LOST))]
    cpus = np.where(threads.state == State.RUNNABLE, threads.cpu, NONE)
    parts, holders = parts.cut(
        scheduling.holders_by_cpu, key_of(threads.machine, cpus)[parts.thread]
    )
    state = threads.state[parts.thread]
    runs, queues = state == State.RUNNING, state == State.RUNNABLE
    labels: Labels = {
        "kind": first_true(
            KIND["thread_blocked"], (runs, KIND["running"]), (queues, KIND["thread_runnable"])
        ),
        "reason": first_true(
            REASON["not_yet_woken"],
            (runs, NONE),
            (queues & (threads.waker_tid[parts.thread] != NONE), REASON["woken"]),
            (queues, REASON["preempted"]),
            (state == State.UNINTERRUPTIBLE, REASON["uninterruptible"]),
            (sleeps_on_something_else(parts, context), REASON["sleeping"]),
        ),
        "vcpu": np.where(runs | queues, scheduling.vcpus.vcpu[parts.vcpu], NONE),
        "cpu": cpus[parts.thread],
    }
    return Claim(parts, labels | context.thread_labels(parts) | context.holder_labels(holders))
