"""Hops cut into segments. In each, the packet is with one machine, one vCPU and one thread."""

import re
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, lowest
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE, Rows, unique
from tracekit.correlate.scheduling import PROMPT_NS, Scheduling
from tracekit.correlate.waits.hops import Hops, Layer
from tracekit.correlate.waits.owners import Owners
from tracekit.model.topology import Topology

# Kernel threads that carry packets. Any other thread that receives one was merely interrupted.
_CARRIERS = re.compile(r"ksoftirqd/|napi/|irq/|vif\d|vhost-")


class Certainty(IntEnum):
    """How well it is known that a segment's machine has the packet."""

    # It has.
    SURE = 0
    # It, or `other` on the same host.
    SHARED = 1
    # The packet is on its way from afar, so only a wait that ends as it arrives can have held it.
    ARRIVING = 2


@dataclass(frozen=True)
class Segments(Rows):
    """`observer` is the machine whose clock timed the segment.

    A request `is_unread` on its way to a socket. A server's turn has a `reader`, the thread that
    took the request from its socket, where a tracepoint tells.
    """

    hop: Int64s
    start: Int64s
    end: Int64s
    certainty: Int64s
    observer: Int64s
    machine: Int64s
    cpu: Int64s
    tid: Int64s
    other: Int64s
    other_cpu: Int64s
    reader: Int64s
    is_turn: Mask
    is_unread: Mask


def cut_into_segments(
    hops: Hops, owners: Owners, topology: Topology, scheduling: Scheduling
) -> Segments:
    """The segments of a hop are consecutive, and tile it."""
    first, last = hops.first, hops.last
    crosses = first.machine != last.machine
    hosts = topology.host[last.machine]
    is_local = (hosts != NONE) & (hosts == topology.host[first.machine]) & hops.is_bounded
    is_handed = crosses & is_local & (hops.handover != NONE)
    is_shared, is_remote = crosses & is_local & ~is_handed, crosses & ~is_local
    sending = hops.is_sending & ~crosses
    machine = np.where(sending, owners.machine, last.machine)
    in_guest = (machine != last.machine) & (machine != NONE)

    middle = np.select(
        [is_handed, is_remote], [hops.handover, first.ts + _quickest(hops)], first.ts
    )
    middle = np.maximum(np.minimum(middle, last.ts), first.ts)
    rows, nobody = np.arange(len(hops)), np.full(len(hops), NONE)
    leaving = Segments(
        rows,
        first.ts,
        middle,
        np.where(is_handed, Certainty.SURE, Certainty.ARRIVING),
        first.machine,
        np.where(is_handed, first.machine, NONE),
        *(nobody,) * 5,
        *(np.zeros(len(hops), np.bool_),) * 2,
    )
    arriving = Segments(
        rows,
        middle,
        last.ts,
        np.select([is_shared, is_remote], [Certainty.SHARED, Certainty.ARRIVING], Certainty.SURE),
        last.machine,
        machine,
        np.where(in_guest, NONE, last.cpu),
        np.where(sending, owners.tid, np.where(_carries(hops, scheduling), last.tid, NONE)),
        np.where(is_shared | in_guest, first.machine, NONE),
        np.where(in_guest, last.cpu, first.cpu),
        np.where(hops.is_turn & (first.layer == Layer.SOCKET), first.tid, NONE),
        hops.is_turn,
        (hops.exchange != NONE) & ~hops.is_sending & (last.layer == Layer.SOCKET),
    )
    segments = Segments.joined([leaving, arriving])
    in_order = np.stack([rows, rows + len(rows)], axis=1).ravel()
    return segments[in_order[(segments.start != segments.end)[in_order]]]


def with_vcpus(segments: Segments, scheduling: Scheduling) -> tuple[Segments, Mask]:
    """Fill in the vCPUs that no tracepoint named. Also mark where there was a choice."""
    cpu, is_inferred = _vcpus(segments.machine, segments.cpu, segments.end, scheduling)
    other_cpu, _ = _vcpus(segments.other, segments.other_cpu, segments.start, scheduling)
    return replace(segments, cpu=cpu, other_cpu=other_cpu), is_inferred


def _vcpus(
    machines: Int64s, named: Int64s, times: Int64s, scheduling: Scheduling
) -> tuple[Int64s, Mask]:
    """Choose among the vCPUs that ran at each time.

    One that had only just got its CPU is what the packet waited for. Failing that, take the one
    that had run longest, which puts the least blame on the scheduler.
    """
    chosen, was_choice = named.copy(), np.zeros(len(named), np.bool_)
    states = scheduling.vcpus
    for machine in unique(machines[(named == NONE) & (machines != NONE)]).tolist():
        rows = np.flatnonzero((machines == machine) & (named == NONE))
        vcpus = unique(states.vcpu[states.machine == machine]).tolist()
        if len(vcpus) == 1:
            chosen[rows] = vcpus[0]
            continue
        best = np.full(len(rows), NONE)
        for vcpu in vcpus:
            runs = scheduling.runs_by_vcpu.latest(key_of(machines[rows], vcpu), times[rows])
            ran_for = times[rows] - states.start[runs]
            score = np.where(ran_for < PROMPT_NS, np.iinfo(np.int64).max - ran_for, ran_for)
            score[(runs == NONE) | (states.end[runs] < times[rows] - PROMPT_NS)] = NONE
            was_choice[rows] |= (score != NONE) & (best != NONE)
            chosen[rows[score > best]] = vcpu
            best = np.maximum(best, score)
    return chosen, was_choice


def _quickest(hops: Hops) -> Int64s:
    """Return the least time that each hop's step ever took, which no wait can explain."""
    steps, firsts = distinct_by_hash(hops.step)
    return lowest(steps, hops.last.ts - hops.first.ts, len(firsts))[steps]


def _carries(hops: Hops, scheduling: Scheduling) -> Mask:
    """Tell whether the thread at each hop's end is one that the packet had to wait for."""
    first, last = hops.first, hops.last
    at_end = scheduling.by_thread.at(key_of(last.machine, last.tid), last.ts)
    is_carrier = np.append(scheduling.names.matching(_CARRIERS), False)
    carries: Mask = is_carrier[scheduling.threads.comm[at_end]] | (last.layer == Layer.SOCKET)
    carries |= (first.machine == last.machine) & (first.tid == last.tid)
    return carries
