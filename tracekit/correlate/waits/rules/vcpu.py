"""A vCPU that had no physical CPU. Its guest believes that the thread ran on, so it comes first."""

from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import Scheduling, State
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Parts, first_true
from tracekit.model.topology import VCPU_TABLES

NEEDS = VCPU_TABLES


def claim(parts: Parts, context: Context) -> Claim:
    scheduling, vcpus = context.scheduling, context.scheduling.vcpus
    is_queued = vcpus.state == State.RUNNABLE
    cpus = np.where(is_queued, scheduling.physical_cpu(vcpus.machine, vcpus.cpu), NONE)
    parts = parts[vcpus.is_held_up(parts.vcpu)]
    runs, _ = parts.cut(scheduling.holders_by_cpu, cpus[parts.vcpu])
    holders = _holders(runs, cpus[runs.vcpu], scheduling)
    may_be_limited = (vcpus.prev_state[runs.vcpu] == State.BLOCKED) & (holders != NONE)
    keys = np.where(may_be_limited, cpus[runs.vcpu], NONE)
    limits = scheduling.rate_limits.cut(keys, runs.start, runs.end)
    parts = replace(runs[limits.whole], start=limits.start, end=limits.end)
    vcpu, cpus, is_queued = vcpus[parts.vcpu], cpus[parts.vcpu], is_queued[parts.vcpu]
    holders = holders[limits.whole]
    is_idle = (holders == NONE) & scheduling.was_traced(cpus, parts.start, parts.end)
    reason = first_true(
        NONE,
        (~is_queued, NONE),
        (limits.row != NONE, REASON["rate_limit"]),
        (is_idle, REASON["idle_cpu"]),
        (vcpu.prev_state == State.RUNNING, REASON["preempted"]),
        (vcpu.prev_state == State.BLOCKED, REASON["woken"]),
        (vcpu.prev_state == State.OFFLINE, REASON["resumed"]),
    )
    is_own = vcpu.machine == context.segments.machine[parts.segment]
    thread = scheduling.threads[np.where(is_own, parts.thread, NONE)]
    return Claim(
        parts,
        {
            "kind": np.where(is_queued, KIND["vcpu_runnable"], KIND["vcpu_offline"]),
            "reason": reason,
            "machine": vcpu.machine,
            "vcpu": vcpu.vcpu,
            "tid": thread.tid,
            "_comm": thread.comm,
            "cpu": np.where(is_queued, vcpu.cpu, NONE),
            "_error_ns": context.clock_error(parts, vcpu.source),
            **context.holder_labels(holders),
        },
    )


def _holders(parts: Parts, cpus: Int64s, scheduling: Scheduling) -> Int64s:
    """The switch away from the waiting vCPU belongs to the holder that follows it."""
    holders, index, waiter = (
        scheduling.holders,
        scheduling.holders_by_cpu,
        scheduling.vcpus[parts.vcpu],
    )

    def other_than_waiter(rows: Int64s, otherwise: Int64s | int) -> Int64s:
        is_waiter = (holders.machine[rows] == waiter.machine) & (holders.vcpu[rows] == waiter.vcpu)
        return np.where(is_waiter, otherwise, rows)

    following = other_than_waiter(index.at(cpus, parts.end), NONE)
    return other_than_waiter(index.at(cpus, parts.start), following)
