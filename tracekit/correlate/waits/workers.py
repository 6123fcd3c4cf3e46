"""Between a KVM guest and its tap, a packet is first with a host thread and then with a vCPU.

That worker is a vhost thread, or else QEMU's main loop. It copies a request into the guest and
interrupts one vCPU. The vCPU that replies wakes it, and it puts the reply on the tap. Only those
threads are on the packet's path, each for its own stretch.
"""

from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import rows_by_key
from tracekit.columns.intervals import History, key_of
from tracekit.columns.rows import NEVER, NONE
from tracekit.correlate.scheduling import PROMPT_NS, Intervals, Scheduling, State, ThreadRows
from tracekit.correlate.waits.hops import End, Hops
from tracekit.correlate.waits.segments import Certainty, Segments
from tracekit.model.topology import Topology


@dataclass(frozen=True)
class _Signals(Intervals):
    tid: Int64s
    target: Int64s


class _Next:
    """Looks up the value of a key's first row at or after a time, or else `NEVER`."""

    def __init__(self, keys: Int64s, times: Int64s, values: Int64s) -> None:
        self._rows = History(keys, -times, np.arange(len(keys)))
        self._values = np.append(values, NEVER)

    def since(self, keys: Int64s, times: Int64s) -> Int64s:
        return self._values[np.where(keys < 0, NONE, self._rows.at(keys, -times))]


def through_workers(
    segments: Segments, hops: Hops, topology: Topology, scheduling: Scheduling
) -> Segments:
    """Divide the segments that start or end at a tap."""
    if not topology.guest_threads:
        return segments
    hop = hops[segments.hop]
    # A guest's own capture does not say whether the server is there. Either way, a wait of its
    # vCPU that ends as the reply passes has held that reply.
    is_unowned = (
        segments.is_turn & (segments.machine == NONE) & _is_guest(hop.last.machine, topology)
    )
    segments = replace(
        segments,
        machine=np.where(is_unowned, hop.last.machine, segments.machine),
        certainty=np.where(is_unowned, Certainty.ARRIVING, segments.certainty),
    )
    is_local = segments.certainty != Certainty.ARRIVING
    enters = is_local & topology.is_on_kvm[hop.first.guest] & (segments.machine == hop.first.guest)
    enters &= hop.is_turn | ~hop.is_sending
    leaves = is_local & topology.is_on_kvm[hop.last.guest]
    leaves &= (segments.machine == hop.last.guest) | (hop.first.machine == hop.last.guest)
    if not (chosen := enters | leaves).any():
        return segments
    divided = _divide(
        segments[chosen], hop[chosen], enters[chosen], leaves[chosen], topology, scheduling
    )
    every = Segments.joined([segments[~chosen], *(part[part.start < part.end] for part in divided)])
    return every[np.lexsort((every.start, every.hop))]


def _is_guest(machines: Int64s, topology: Topology) -> Mask:
    is_guest: Mask = topology.is_on_kvm[machines] & (topology.domain[machines] != NONE)
    return is_guest


def _running_worker(tap: End, topology: Topology, scheduling: Scheduling) -> Int64s:
    """Return the row of `threads` in which a tap's worker ran, or last had, as a packet passed."""
    threads, found = scheduling.threads, np.full(len(tap), NONE)
    for rows, tid in _workers(tap, topology):
        runs = scheduling.runs_by_thread.latest(key_of(tap.machine[rows], tid), tap.ts[rows])
        is_known = np.isin(tap.tid[rows], (tid, NONE))
        is_better = is_known & (threads.end[runs] > threads.end[found[rows]])
        found[rows[is_better]] = runs[is_better]
    return found


def _divide(
    whole: Segments,
    hops: Hops,
    enters: Mask,
    leaves: Mask,
    topology: Topology,
    scheduling: Scheduling,
) -> list[Segments]:
    guests = np.where(enters, hops.first.guest, hops.last.guest)
    hosts, nobody = topology.host[guests], np.full(len(whole), NONE)
    reader, delivered, interrupted = _delivery(hops.first, whole.end, topology, scheduling)
    delivered = np.where(enters, delivered, whole.start)
    writer, kicked, kicker = _kick(hops.last, topology, scheduling)

    # A guest's own tracepoints know best which vCPU had the packet.
    named = np.where(enters, whole.cpu, np.where(hops.is_sending, NONE, hops.first.cpu))
    last = _first_known(named, np.where(leaves, kicker, NONE), np.where(enters, interrupted, NONE))
    first = _first_known(np.where(enters & leaves, interrupted, NONE), last)
    # A guest cannot answer before it has run, however long its worker had been waiting.
    runs = scheduling.vcpus[scheduling.vcpus.state == State.RUNNING]
    vcpus = key_of(guests, first)
    seen = _Next(key_of(runs.machine, runs.vcpu), runs.end, runs.start).since(vcpus, delivered + 1)
    seen = np.where(enters & (seen < whole.end), np.maximum(seen, delivered), delivered)
    kicked = np.where(leaves, np.clip(kicked, seen, whole.end), whole.end)
    handed = np.where(first == last, delivered, seen)

    no = np.zeros(len(whole), np.bool_)
    in_guest = replace(
        whole, machine=guests, certainty=np.full(len(whole), Certainty.SURE), other=nobody
    )
    passing = replace(in_guest, tid=nobody, reader=nobody, is_turn=no, is_unread=no)
    in_host = replace(passing, machine=hosts, observer=hosts, cpu=nobody)
    own_thread = np.where(whole.machine == guests, whole.tid, NONE)
    return [
        replace(in_host, end=delivered, tid=reader),
        replace(passing, start=delivered, end=handed, cpu=first),
        replace(in_guest, start=handed, end=kicked, cpu=last, tid=own_thread),
        replace(in_host, start=kicked, tid=writer),
    ]


def _delivery(
    tap: End, ends: Int64s, topology: Topology, scheduling: Scheduling
) -> tuple[Int64s, Int64s, Int64s]:
    """Return the worker that took each packet, when it did, and the vCPU that it interrupted.

    Without `skb_copy_datagram_iovec`, a worker takes a packet as soon as it runs.
    """
    threads = scheduling.threads
    runs = threads[threads.state == State.RUNNING]
    copies = scheduling.read(ThreadRows, "_net_events", kind=["copy"])
    next_run = _Next(key_of(runs.machine, runs.tid), runs.end, runs.start)
    next_copy = _Next(key_of(copies.machine, copies.tid), copies.start, copies.start)
    tids, times = np.full(len(tap), NONE), np.full(len(tap), NEVER)
    for rows, tid in _workers(tap, topology):
        keys, starts = key_of(tap.machine[rows], tid), tap.ts[rows]
        ran, copied = next_run.since(keys, starts), next_copy.since(keys, starts)
        took = np.maximum(np.where(copied <= ends[rows], copied, ran), starts)
        is_first = took < times[rows]
        tids[rows[is_first]], times[rows[is_first]] = tid, took[is_first]
    times = np.where(tids == NONE, tap.ts, np.minimum(times, ends))

    signals, keys = scheduling.read(_Signals, "_vcpu_signals"), key_of(tap.machine, tids)
    senders = key_of(signals.machine, signals.tid)
    is_prompt = _Next(senders, signals.start, signals.start).since(keys, times) <= times + PROMPT_NS
    targets = _Next(senders, signals.start, signals.target).since(keys, times)
    return tids, times, np.where(is_prompt, targets, NONE)


def _kick(tap: End, topology: Topology, scheduling: Scheduling) -> tuple[Int64s, Int64s, Int64s]:
    """Return the worker that sent each packet, since when it had waited to, and who woke it.

    A worker that had long been running was not what the packet waited for.
    """
    threads = scheduling.threads
    run = threads[_running_worker(tap, topology, scheduling)]
    wait = threads[scheduling.by_thread.at(key_of(run.machine, run.tid), run.start - 1)]
    waited = (wait.state == State.RUNNABLE) & (tap.ts - run.start <= PROMPT_NS)
    guests, vcpus = topology.guests_of_threads(run.machine, wait.waker_tid)
    kickers = np.where(waited & (guests == tap.guest), vcpus, NONE)
    return run.tid, np.where(waited, wait.start, tap.ts), kickers


def _workers(tap: End, topology: Topology) -> list[tuple[Int64s, int]]:
    """List each worker with the rows of its guest. A tap with several queues has several."""
    return [
        (rows, tid)
        for guest, rows in rows_by_key(tap.guest)
        for tid in topology.workers.get(guest, ())
    ]


def _first_known(*choices: Int64s) -> Int64s:
    return np.select([choice != NONE for choice in choices], choices, NONE)
