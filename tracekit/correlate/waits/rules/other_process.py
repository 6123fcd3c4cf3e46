"""A server that slept until another program woke it, as one behind a Unix socket or a pipe does."""

import numpy as np

from tracekit.correlate.scheduling import State
from tracekit.correlate.waits.parts import KIND, Claim, Context, Labels, Parts

NEEDS = ("thread_states",)


def claim(parts: Parts, context: Context) -> Claim:
    threads = context.scheduling.threads
    parts = parts[(parts.thread != parts.waiter) & context.segments.is_turn[parts.segment]]
    other = threads[parts.thread]
    is_busy = np.isin(other.state, (State.RUNNING, State.SLEEPING))
    parts = parts[is_busy & ~other.is_same_program(threads[parts.waiter])]
    labels: Labels = {"kind": KIND["other_process"], "_holder": threads.comm[parts.thread]}
    return Claim(parts, labels | context.thread_labels(parts))
