"""What Xen's scheduler was doing during each delay of a vCPU."""

from functools import cached_property

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.intervals import (
    ALWAYS,
    FOREVER,
    MILLISECOND,
    SECOND,
    Stretches,
    Timeline,
    key_of,
)
from tracekit.columns.rows import NONE
from tracekit.correlate.findings.cases import Delays
from tracekit.correlate.scheduling import DECISION_NS, Marks, Scheduling, State, StateIndex

# The longest slice that Xen grants: the upper limit of `sched_credit_tslice_ms`.
_LOOK_BACK_NS = SECOND
# A holder that ran for this much of its slice used it up. The rest allows for timers and switches.
_FULL_SLICE = 0.9
# A vCPU that has not slept for a whole accounting period of the credit scheduler is CPU-bound.
_CPU_BOUND_NS = 30 * MILLISECOND
_GRANT_KINDS = ("slice", "rate_limit")


class Evidence:
    """Each array has a value for each delay. `waiter` and `holder` are the two vCPUs' states."""

    def __init__(self, delays: Delays, index: StateIndex) -> None:
        self.delays, self._index = delays, index
        ends, middles = delays.ts + delays.dur, delays.ts + delays.dur // 2
        self._scheduling = scheduling = Scheduling(
            index, Stretches(delays.ts - _LOOK_BACK_NS, ends + DECISION_NS)
        )
        vcpus = scheduling.vcpus
        self._by_cpu = vcpus.runs_by_cpu(scheduling.physical_cpu(vcpus.machine, vcpus.cpu))
        self._waiters = key_of(delays.machine, delays.vcpu)
        self.waiter = scheduling.vcpus[scheduling.by_vcpu.at(self._waiters, middles)]
        self._cpus = scheduling.physical_cpu(delays.machine, delays.cpu)
        self.holder = scheduling.vcpus[self._by_cpu.at(self._cpus, middles)]
        self._holders = key_of(self.holder.machine, self.holder.vcpu)

        # A priority can last for any time, and its marks are few.
        self._boosts = Scheduling(index, ALWAYS).marks("boost", "unboost")
        self._boost = index.names.code("boost")
        self._priorities = self._boosts.by_vcpu()

    @cached_property
    def logs_boosts(self) -> Mask:
        """Only the credit scheduler has BOOST, and only Xen 4.7 and later log it."""
        hosts, number = self._index.topology.host, self._index.topology.number
        other_pools = [
            self._scheduling.physical_cpu(np.array([number(row["machine"])]), row["cpu"])
            for row in self._index.tables.rows("_physical_cpus")
            if row["scheduler"] not in ("credit", None)
        ]
        host_logs = np.isin(hosts[self.delays.machine], hosts[self._boosts.machine[:-1]])
        return host_logs & ~np.isin(self._cpus, other_pools)

    @cached_property
    def was_woken(self) -> Mask:
        was_woken: Mask = self.waiter.prev_state == State.BLOCKED
        return was_woken

    @cached_property
    def slice_used(self) -> tuple[Mask, Int64s]:
        """Tell whether the holder ran until its time was up, and how long its slice was.

        Where no slice is logged, a holder that had to be preempted used up whatever it had.
        """
        holder, scheduling = self.holder, self._scheduling
        last, was_chosen = self._last_slices(holder.end - DECISION_NS)
        is_logged = (last.value > 0) & (last.start >= holder.start - DECISION_NS)
        next_state = scheduling.vcpus.state[scheduling.by_vcpu.at(self._holders, holder.end)]
        is_full = np.where(
            is_logged,
            holder.end - last.start >= _FULL_SLICE * last.value,
            next_state == State.RUNNABLE,
        )
        # Credit2 ends a long slice with a short one, so the length is that of the slice waited in.
        waited, _ = self._last_slices(self.delays.ts + self.delays.dur // 2)
        length = np.where(
            is_logged, np.maximum(last.value, waited.value), holder.end - holder.start
        )
        return is_full & (was_chosen | ~is_logged), length

    @cached_property
    def lacked_boost(self) -> Mask:
        """A vCPU that still has BOOST gets no mark as it wakes, and queues only behind BOOST."""
        mark = self._boosts[self._priorities.at(self._waiters, self.waiter.start + DECISION_NS)]
        kept_it = (mark.kind == self._boost) & self._holder_was_boosted
        lacked: Mask = self.logs_boosts & self.was_woken & ~self._was_boosted & ~kept_it
        return lacked

    @cached_property
    def lost_boost(self) -> Mask:
        """Accounting demotes a queued vCPU without a record.

        That shows when the scheduler then prefers a vCPU without BOOST. Merely waiting behind one
        proves nothing, since the CPU may have been stuck in a long hypercall.
        """
        mark = self._boosts[self._priorities.at(self._waiters, self.waiter.end - 1)]
        last, was_chosen = self._last_slices(self.delays.ts + self.delays.dur // 2)
        was_preferred = was_chosen & (last.start >= self.waiter.start)
        is_demoted: Mask = (mark.kind == self._index.names.code("unboost")) | (
            was_preferred & ~self._holder_was_boosted
        )
        return self.was_woken & self._was_boosted & is_demoted

    @cached_property
    def holder_was_migrated(self) -> Mask:
        """Tell whether the holder owed its BOOST to changing CPU, and not to any wake-up."""
        scheduling, vcpus = self._scheduling, self._scheduling.vcpus
        boosted_at = self._boosts.start[self._holder_priority]
        before = vcpus[scheduling.runs_by_vcpu.latest(self._holders, boosted_at - 1)]
        has_moved: Mask = (before.cpu != NONE) & (before.cpu != self.holder.cpu)
        is_recent: Mask = self.holder.start - boosted_at < _CPU_BOUND_NS
        is_busy: Mask = self._holder_woke(boosted_at + DECISION_NS) < boosted_at - _CPU_BOUND_NS
        return is_busy & has_moved & is_recent & self._holder_was_boosted

    @cached_property
    def idlest_cpu(self) -> tuple[Int64s, Int64s]:
        """Return the host's physical CPU that idled longest during the delay, and for how long."""
        delays, scheduling = self.delays, self._scheduling
        ends = delays.ts + delays.dur
        best, longest = np.full(len(delays), NONE), np.zeros(len(delays), np.int64)
        for cpu in sorted({row["cpu"] for row in self._index.tables.rows("_physical_cpus")}):
            keys = scheduling.physical_cpu(delays.machine, np.full(len(delays), cpu))
            idle = delays.dur - self._by_cpu.covered(keys, delays.ts, ends)
            is_better = (idle > longest) & scheduling.was_traced(keys, delays.ts, ends)
            best[is_better], longest[is_better] = cpu, idle[is_better]
        return best, longest

    def _last_slices(self, times: Int64s) -> tuple[Marks, Mask]:
        """Return the holder's last slice by each time, and whether it was won, not rate-limited."""
        last, kept = (marks[index.at(self._holders, times)] for marks, index in self._grants)
        is_limited = (kept.machine != NONE) & (kept.start >= last.start - DECISION_NS)
        return last, (last.machine != NONE) & ~is_limited

    @cached_property
    def _grants(self) -> list[tuple[Marks, Timeline]]:
        return [(marks, marks.by_vcpu()) for marks in map(self._scheduling.marks, _GRANT_KINDS)]

    @cached_property
    def _was_boosted(self) -> Mask:
        """Tell whether the waiter had BOOST as it woke.

        One that kept it from an earlier wake-up gets no mark. It shows if only the rate limit
        saved the holder, since a wake-up without BOOST does not call the scheduler.
        """
        woke, (limits, by_holder) = self.waiter.start, self._grants[-1]
        mark = self._boosts[self._priorities.at(self._waiters, woke + DECISION_NS)]
        limit = limits[by_holder.at(self._holders, woke + DECISION_NS)]
        outranked = (limit.scheduler == self._scheduling.names.code("credit")) & (
            limit.start >= woke
        )
        was_boosted: Mask = (mark.kind == self._boost) & (
            outranked | (mark.start >= woke - DECISION_NS)
        )
        return was_boosted

    @cached_property
    def _holder_priority(self) -> Int64s:
        """The holder's priority when the scheduler chose between the two."""
        return self._priorities.at(self._holders, np.maximum(self.waiter.start, self.holder.start))

    @cached_property
    def _holder_was_boosted(self) -> Mask:
        """Accounting ends a busy vCPU's BOOST without a record, so an old mark proves nothing."""
        mark = self._boosts[self._holder_priority]
        chosen_at = np.maximum(self.waiter.start, self.holder.start)
        is_recent = (
            np.maximum(mark.start, self._holder_woke(chosen_at)) >= chosen_at - _CPU_BOUND_NS
        )
        was_boosted: Mask = (mark.kind == self._boost) & is_recent
        return was_boosted

    def _holder_woke(self, times: Int64s) -> Int64s:
        """Return when the holder last woke by each time, or long ago."""
        vcpus = self._scheduling.vcpus
        wakes = vcpus.timeline(key_of(vcpus.machine, vcpus.vcpu), vcpus.prev_state == State.BLOCKED)
        wake = wakes.latest(self._holders, times)
        return np.where(wake == NONE, -FOREVER, vcpus.start[wake])
