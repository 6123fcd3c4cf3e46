"""A thread that ran, or slept for a reason that no earlier rule knows."""

import numpy as np

from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import State
from tracekit.correlate.waits.locating import sleeps_on_something_else
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Labels, Parts, first_true

NEEDS = ("thread_states",)


def claim(parts: Parts, context: Context) -> Claim:
    states = context.scheduling.threads.state
    parts = parts[((states == State.RUNNING) | (states >= State.BLOCKED))[parts.thread]]
    runs = states[parts.thread] == State.RUNNING
    labels: Labels = {
        "kind": np.where(runs, KIND["running"], KIND["thread_blocked"]),
        "reason": first_true(
            REASON["not_yet_woken"],
            (runs, NONE),
            (states[parts.thread] == State.UNINTERRUPTIBLE, REASON["uninterruptible"]),
            (sleeps_on_something_else(parts, context), REASON["sleeping"]),
        ),
        "vcpu": np.where(runs, context.scheduling.vcpus.vcpu[parts.vcpu], NONE),
    }
    return Claim(parts, labels | context.thread_labels(parts))
