"""Which machine and thread had a request in the server's turn, or during a long message.

A capture does not say whether the program that answers is in its own machine or far behind the
interface. Charging a remote server's turn to local states would blame bystanders, so such a hop
is laid over a machine only on evidence.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, Mask, codes_and_names
from tracekit.columns.groups import distinct_by_hash, distinct_rows, highest
from tracekit.columns.intervals import Timeline, key_of
from tracekit.columns.rows import NONE, Rows, marked, ranges, unique
from tracekit.correlate.scheduling import DECISION_NS, PROMPT_NS, Scheduling, State, ThreadRows
from tracekit.correlate.waits.hops import Hops, Layer
from tracekit.model.queries import exchanges_by_id
from tracekit.model.tables import Tables

# How many of the wake-ups that follow a request may be the server's. It bounds the work.
_WAKES_TRIED = 8


@dataclass(frozen=True)
class Owners(Rows):
    """For each hop; `NONE` where unknown, and for hops that no program ends."""

    machine: Int64s
    tid: Int64s
    is_inferred: Mask


def find_owners(hops: Hops, tables: Tables, scheduling: Scheduling) -> Owners:
    last = hops.last
    sending = hops.is_sending & (hops.first.machine == last.machine)
    # Of a turn: whether the request's previous hop, if any, came from another machine.
    follows = hops.is_turn & (hops.number > 0) & ~np.roll(hops.is_sending, 1)
    entered = np.roll(hops.first.machine != last.machine, 1)

    at_backend = hops.is_turn & (last.guest != NONE)
    in_guest = at_backend & follows & ~entered
    in_guest |= _guest_answers(hops, at_backend & ~follows, tables, scheduling)
    is_here = (follows & entered & ~at_backend) | (last.layer > Layer.OTHER)
    is_here |= _program_sends(hops, sending & ~is_here & ~at_backend, tables, scheduling)

    machine = np.select([in_guest, sending & is_here], [last.guest, last.machine], NONE)
    tid = np.where(sending & is_here, last.tid, NONE)
    unknown = hops.is_turn & sending & (in_guest | (last.tid == NONE))
    suspected = np.where(in_guest, last.guest, np.where(at_backend, NONE, last.machine))
    woken = _woken_threads(hops, np.where(unknown, suspected, NONE), scheduling)
    woken = _with_usual_program(hops, np.where(unknown, suspected, NONE), woken, tables, scheduling)
    is_inferred = woken != NONE
    machine, tid = np.where(is_inferred, suspected, machine), np.where(is_inferred, woken, tid)

    # The rest of a long reply comes from where its first segment did. Acknowledgements release
    # segments in whichever thread they interrupt, so only the server's own thread counts.
    rest = np.flatnonzero(hops.is_sending & ~hops.is_turn)
    after_turn = rest[hops.is_turn[rest - 1] & (hops.number[rest] > 0)]
    tid[rest] = NONE
    machine[after_turn] = machine[after_turn - 1]
    own = after_turn[last.tid[after_turn] == tid[after_turn - 1]]
    tid[own] = tid[own - 1]
    return Owners(machine, tid, is_inferred)


def _program_sends(hops: Hops, asked: Mask, tables: Tables, scheduling: Scheduling) -> Mask:
    """Tell whether the thread at a hop's end sent of its own accord.

    A thread that was only interrupted sends too, when the kernel forwards or acknowledges what it
    has just received.
    """
    if not len(rows := np.flatnonzero(asked & (hops.last.tid != NONE))):
        return np.zeros(len(hops), np.bool_)
    sends, receipts = (
        scheduling.read(ThreadRows, "_net_events", kind=kinds)
        for kinds in (("queue", "transmit"), ("receive",))
    )
    threads = key_of(sends.machine, sends.tid)
    busy = Timeline(
        key_of(receipts.machine, receipts.tid), receipts.start, receipts.end + DECISION_NS
    )
    senders = np.where(busy.at(threads, sends.start) == NONE, threads, NONE)
    sent = Timeline(senders, sends.start - DECISION_NS, sends.end + DECISION_NS)
    ends = hops.last[rows]
    has_sent = sent.at(key_of(ends.machine, ends.tid), ends.ts) != NONE
    return _by_majority(hops, rows, np.where(has_sent, 1, -1), tables)


def _guest_answers(hops: Hops, asked: Mask, tables: Tables, scheduling: Scheduling) -> Mask:
    """Tell whether the guest behind a backend is the server, rather than the client.

    A guest has just run whenever it sends, and under KVM so has its worker. So compare how often
    they had before replies and before requests.
    """
    if not len(rows := np.flatnonzero(asked)):
        return np.zeros(len(hops), np.bool_)
    turns, vcpus = hops[rows], scheduling.vcpus
    runs = vcpus.timeline(vcpus.machine, vcpus.state == State.RUNNING)
    holders = scheduling.holders
    workers = holders.timeline(holders.machine, (holders.vcpu == NONE) & (holders.domain != NONE))
    before_request, before_reply = (
        sum(
            each.covered(turns.last.guest, times - DECISION_NS, times) > 0
            for each in (runs, workers)
        )
        for times in (turns.first.ts, turns.last.ts)
    )
    return _by_majority(hops, rows, np.subtract(before_reply, before_request), tables)


def _by_majority(hops: Hops, rows: Int64s, votes: Int64s, tables: Tables) -> Mask:
    """One exchange can mislead, so give a single verdict to all with the same server and step."""
    servers, _ = codes_and_names(exchanges_by_id(tables, hops.exchange[rows], ["dst"])["dst"])
    groups, _ = distinct_by_hash(hops.step[rows], hops.is_turn[rows], servers)
    return marked(len(hops), rows[np.bincount(groups, votes)[groups] > 0])


def _woken_threads(hops: Hops, machines: Int64s, scheduling: Scheduling) -> Int64s:
    """Find the one thread that a request promptly woke, and that ran as the reply left."""
    found = np.full(len(hops), NONE)
    for machine in unique(machines[machines != NONE]).tolist():
        threads, turns = scheduling.threads, np.flatnonzero(machines == machine)
        # Where wake-ups were not recorded, whatever follows a sleep stands in.
        was_woken = marked(len(threads), scheduling.following[threads.state >= State.BLOCKED])
        was_woken |= threads.waker_tid != NONE
        wakes = np.flatnonzero((threads.machine == machine) & was_woken)
        wakes = wakes[np.argsort(threads.start[wakes], kind="stable")]
        starts, ends = hops.first.ts[turns], hops.last.ts[turns]
        first = np.searchsorted(threads.start[wakes], starts)
        beyond = np.searchsorted(threads.start[wakes], np.minimum(starts + PROMPT_NS, ends))
        tried, turn = ranges(first, np.clip(beyond - first, 0, _WAKES_TRIED))
        tids = threads.tid[wakes[tried]]
        at_end = scheduling.by_thread.at(key_of(np.full(len(tids), machine), tids), ends[turn])
        ran = threads.state[at_end] == State.RUNNING
        turn, tids = turns[turn[ran]], tids[ran]
        found[turn] = tids
        found[turn[found[turn] != tids]] = NONE
    return found


def _with_usual_program(
    hops: Hops, machines: Int64s, woken: Int64s, tables: Tables, scheduling: Scheduling
) -> Int64s:
    """Add the thread of a service's usual program that ran as the reply left.

    A starved server is just the one that no request wakes promptly. Its other requests show which
    process it is, or which name its processes have.
    """
    turns = np.flatnonzero(machines != NONE)
    if (woken[turns] != NONE).all() or (woken == NONE).all():
        return woken
    threads, holders, found = scheduling.threads, scheduling.holders, woken.copy()
    ends, machines = hops.last.ts[turns], machines[turns]
    served = exchanges_by_id(tables, hops.exchange[turns], ["dst", "dst_port"])
    services, _ = distinct_rows(served.select(["dst", "dst_port"]))
    known = scheduling.by_thread.at(key_of(machines, woken[turns]), ends)
    for programs in (threads.process, threads.comm):
        pairs, _ = distinct_by_hash(services, programs[known])
        is_usual = (2 * np.bincount(pairs)[pairs] > np.bincount(services)[services]) & (
            known != NONE
        )
        usual = highest(services[is_usual], programs[known[is_usual]], len(turns))[services]
        rows = np.flatnonzero((found[turns] == NONE) & (usual != NONE))
        for cpu in unique(threads.cpu[threads.cpu != NONE]).tolist():
            tids = holders.tid[
                scheduling.holders_by_cpu.at(key_of(machines[rows], cpu), ends[rows])
            ]
            ran = scheduling.by_thread.at(key_of(machines[rows], tids), ends[rows])
            is_its = programs[ran] == usual[rows]
            found[turns[rows[is_its]]] = tids[is_its]
    return found
