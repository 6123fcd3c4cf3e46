"""A vCPU that had no physical CPU. Its guest believes that the thread ran on, so it comes first."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE
from tracekit.correlate.scheduling import Intervals, Scheduling, State
from tracekit.correlate.waits.parts import KIND, REASON, Claim, Context, Parts, first_true
from tracekit.model.topology import VCPU_TABLES

NEEDS = VCPU_TABLES


@dataclass(frozen=True)
class _Throttles(Intervals):
    vcpu: Int64s
    name: Int64s


def claim(parts: Parts, context: Context) -> Claim:
    scheduling, vcpus, topology = (
        context.scheduling,
        context.scheduling.vcpus,
        context.index.topology,
    )
    parts = parts[vcpus.is_held_up(parts.vcpu)]
    throttles, keys = scheduling.read(_Throttles, "_throttles"), key_of(vcpus.machine, vcpus.vcpu)
    throttled = throttles.timeline(key_of(throttles.machine, throttles.vcpu))
    parts, _ = parts.cut(throttled, keys[parts.vcpu])
    threads = topology.threads_of_vcpus(vcpus.machine[parts.vcpu], vcpus.vcpu[parts.vcpu])
    parts, queues = context.with_queues(parts, threads, parts.vcpu, vcpus)

    def contested() -> Int64s:
        """Whoever used the CPU that a limit freed is not to blame."""
        cpus = scheduling.physical_cpu(vcpus.machine[parts.vcpu], queues)
        return np.where(throttled.at(keys[parts.vcpu], parts.start) == NONE, cpus, NONE)

    parts, _, queues = parts.cut_with(queues, scheduling.holders_by_cpu, contested())
    holders = _holders(parts, contested(), scheduling)
    may_be_limited = (vcpus.prev_state[parts.vcpu] == State.BLOCKED) & (holders != NONE)
    limited = np.where(may_be_limited, contested(), NONE)
    parts, limits, runs = parts.cut_with(np.arange(len(parts)), scheduling.rate_limits, limited)
    vcpu, queues, holders = vcpus[parts.vcpu], queues[runs], holders[runs]
    throttle, is_queued = throttled.at(keys[parts.vcpu], parts.start), vcpu.state == State.RUNNABLE
    is_idle = (holders == NONE) & scheduling.was_traced(contested(), parts.start, parts.end)
    # A KVM host's recording may leave out the thread that held the CPU.
    is_idle &= ~topology.is_on_kvm[vcpu.machine]
    kind = first_true(
        KIND["vcpu_offline"],
        (throttle != NONE, KIND["throttled"]),
        (is_queued, KIND["vcpu_runnable"]),
    )
    reason = first_true(
        NONE,
        (throttle != NONE, np.where(is_queued, REASON["vcpu_quota"], REASON["cap"])),
        (~is_queued, NONE),
        (limits != NONE, REASON["rate_limit"]),
        (is_idle, REASON["idle_cpu"]),
        (vcpu.prev_state == State.RUNNING, REASON["preempted"]),
        (vcpu.prev_state == State.BLOCKED, REASON["woken"]),
        (vcpu.prev_state == State.OFFLINE, REASON["resumed"]),
    )
    held = context.holder_labels(holders)
    held["_holder"] = np.where(throttle == NONE, held["_holder"], throttles.name[throttle])
    is_own = vcpu.machine == context.segments.machine[parts.segment]
    thread = scheduling.threads[np.where(is_own, parts.thread, NONE)]
    return Claim(
        parts,
        {
            "kind": kind,
            "reason": reason,
            "machine": vcpu.machine,
            "vcpu": vcpu.vcpu,
            "tid": thread.tid,
            "_comm": np.where(throttle == NONE, thread.comm, NONE),
            "cpu": queues,
            "_error_ns": context.clock_error(parts, vcpu.source),
            **held,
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
