"""A thread that waited for a CPU.

A recording of some processes only can lack the holder, so a CPU without one is not called idle.
"""

import numpy as np

from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import State
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts

NEEDS = ("thread_states",)


def claim(parts: Parts, context: Context) -> Claim:
    scheduling, threads = context.scheduling, context.scheduling.threads
    parts = parts[threads.state[parts.thread] == State.RUNNABLE]
    cpus = key_of(threads.machine[parts.thread], threads.cpu[parts.thread])
    parts, holders = parts.cut(scheduling.holders_by_cpu, cpus)
    was_woken = threads.waker_tid[parts.thread] != NONE
    labels: Labels = {
        "kind": KIND["thread_runnable"],
        "reason": np.where(was_woken, REASON["woken"], REASON["preempted"]),
        "vcpu": scheduling.vcpus.vcpu[parts.vcpu],
        "cpu": threads.cpu[parts.thread],
    }
    return Claim(parts, labels | context.thread_labels(parts) | context.holder_labels(holders))
