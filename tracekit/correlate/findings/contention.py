"""Findings about who held a CPU. Most are habits of Xen's credit scheduler: slices and BOOST."""

from collections.abc import Iterator, Sequence

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.correlate.findings.cases import (
    SHORTEST_DELAY_NS,
    Delays,
    Finding,
    commonest,
    split_by,
)
from tracekit.correlate.findings.evidence import Evidence
from tracekit.model.topology import Topology
from tracekit.text import and_others, format_latency, format_percent

# For findings that differ only in their names: the cause and the advice.
_PRIORITY_WORDING = {
    "woken_without_boost": (
        "{machine} was woken without BOOST, so it queued behind {holder}.",
        "Credit boosts only a vCPU that has credit left. Raise {machine}'s weight "
        "(`xl sched-credit -d {domain} -w 512`), lower its CPU use, or boot with sched=credit2.",
    ),
    "boost_lost": (
        "{machine} was woken with BOOST but lost it before it ran, so it queued behind {holder}.",
        "Credit's accounting resets the priority of a vCPU that is still queued. Keep {holder} off "
        "{machine}'s CPUs (`xl vcpu-pin`), or boot with sched=credit2.",
    ),
    "boosted_by_migration": (
        "{holder} had not slept, yet moving to another CPU gave it BOOST, and {machine} queued "
        "behind it.",
        "Pin {holder}'s vCPUs so that they stop moving (`xl vcpu-pin`), or upgrade Xen.",
    ),
    "rate_limit": (
        "{machine} was woken, but the rate limit let {holder} run on.",
        "Lower the limit (`xl sched-credit -s -r 100 -p {pool}`, or `xl sched-credit2`; in µs, and "
        "0 turns it off), at the price of more switches.",
    ),
}


class XenFindings:
    """Yields a finding for each guest, and each habit of Xen's scheduler that delayed it."""

    def __init__(self, evidence: Evidence, topology: Topology) -> None:
        self._evidence, self._delays = evidence, evidence.delays
        self._names, self._topology = topology.names, topology

    def __iter__(self) -> Iterator[Finding]:
        evidence, delays = self._evidence, self._delays
        by_priority = ~delays.is_rate_limit
        by_neighbour = by_priority & (delays.holder != delays.machine)
        for rows in self._split(by_neighbour & evidence.slice_used[0], delays.machine):
            yield self._slice_wait(rows)
        for code, chosen in {
            "woken_without_boost": by_priority & evidence.lacked_boost,
            "boost_lost": by_priority & evidence.lost_boost,
            "boosted_by_migration": by_priority & evidence.holder_was_migrated,
            "rate_limit": delays.is_rate_limit,
        }.items():
            blames_holder = code == "boosted_by_migration"
            for rows in self._split(chosen, delays.machine, delays.holder * blames_holder):
                yield self._finding(code, delays[rows], *_PRIORITY_WORDING[code])
        yield from self._idle_cpus()

    def _split(self, chosen: Mask, *columns: Int64s) -> Iterator[Int64s]:
        rows = np.flatnonzero(self._delays.matter(chosen))
        return (rows[own] for own in split_by(*(column[rows] for column in columns)))

    def _slice_wait(self, rows: Int64s) -> Finding:
        evidence, delays = self._evidence, self._delays[rows]
        slice_ns = np.median(evidence.slice_used[1][rows])
        length = f"{slice_ns / 1e6:.0f} ms" if slice_ns >= 5e6 else format_latency(slice_ns)
        are_many = (delays.holder != delays.holder[0]).any()
        advice = "Keep {holder} off {machine}'s CPUs (`xl vcpu-pin`), or "
        if evidence.logs_boosts[rows[0]]:
            advice += "shorten the slice (`xl sched-credit -s -t 5 -p {pool}`)."
        else:
            advice += "raise {machine}'s weight in the scheduler."
        if np.average(evidence.was_woken[rows], weights=delays.dur) > 0.5:
            cause = "{machine} was woken, but did not preempt {holder} and waited out "
            cause += f"their {length} slices." if are_many else f"its {length} slice."
        else:
            cause = "{machine} was preempted, not asleep, so packets brought no wake-up and waited "
            cause += (
                f"out the {length} slices of {{holder}}."
                if are_many
                else f"out {{holder}}'s {length} slice."
            )
            advice += " Less background work in {machine} would let packets wake it."
        return self._finding("slice_wait", delays, cause, advice)

    def _idle_cpus(self) -> Iterator[Finding]:
        cpus, idle = self._evidence.idlest_cpu
        was_idle = idle >= np.maximum(self._delays.dur // 2, SHORTEST_DELAY_NS)
        for own in self._split(was_idle, self._delays.machine):
            share, cpu = (
                format_percent(idle[own].sum(), self._delays.dur[own].sum()),
                commonest(cpus[own]),
            )
            others = " or another" if (cpus[own] != cpu).any() else ""
            yield self._finding(
                "idle_cpu",
                self._delays[own],
                f"pCPU {cpu}{others} was idle for {share} of the time that {{machine}} waited.",
                f"See whether pinning or a CPU pool keeps {{machine}} off pCPU {cpu} "
                "(`xl vcpu-list`), and widen it (`xl vcpu-pin {domain} all all`).",
            )

    def _finding(self, code: str, delays: Delays, cause: str, advice: str) -> Finding:
        machine, held = delays.machine[0], np.bincount(delays.holder, delays.dur)
        costliest = int(held.argmax())
        holder = "its other vCPU" if costliest == machine else self._names[costliest]
        facts = {
            "machine": self._names[machine],
            "holder": and_others(holder, int(np.count_nonzero(held)) - 1),
            "domain": self._topology.domain[machine],
            "pool": self._topology.pools.get(int(machine)) or "POOL",
        }
        cause, advice = cause.format(**facts), advice.format(**facts)
        return Finding(code, self._names[machine], delays, cause, delays.toll(), advice)


def thread_finding(own: Delays, machines: Sequence[str], comms: Sequence[str]) -> Finding:
    """Describe one program's waits, and name the holder that cost it most."""
    machine = machines[own.machine[0]]
    waiter = comms[own.comm[0]] if own.comm[0] >= 0 else "a thread"
    held = np.bincount(own.holder_comm, own.dur)
    holder = comms[int(held.argmax())]
    advice = (
        f"Raise {waiter}'s priority (`chrt`, `renice`), or keep {holder} off its CPUs (`taskset`)."
    )
    if holder == waiter:
        holder, advice = "its own threads", f"Give {waiter} more CPUs, or fewer threads."
    holders = and_others(holder, int(np.count_nonzero(held)) - 1)
    place = f" in {machine}" if len(machines) > 1 else ""
    cause = f"{waiter} was ready to run{place}, but queued behind {holders}."
    return Finding("thread_wait", machine, own, cause, own.toll(), advice)
