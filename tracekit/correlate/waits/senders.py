"""Who had a packet while it stayed at one point: in the server's turn, or in a long message.

A capture does not say whether the program that answers is in its own machine or far behind the
interface. Charging a remote server's turn to local states would blame bystanders, so a stay is
laid over a machine only on evidence.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.correlate.journeys.columns import MICROSECOND, NONE, Rows, grouped, ranges
from tracekit.correlate.waits.hops import Hops, Layer
from tracekit.correlate.waits.roster import Roster, translated
from tracekit.correlate.waits.states import DECISION_NS, Scheduling, State
from tracekit.correlate.waits.timeline import Timeline, key_of
from tracekit.model.arrays import Int64s, Mask, codes_and_names, is_in, is_valid, numbers
from tracekit.model.tables import Tables

# An effect within this time of a possible cause counts as prompt.
PROMPT_NS = 500 * MICROSECOND
# How many of the wake-ups that follow a request may be the server's.
_WAKES_TRIED = 8


@dataclass(frozen=True)
class Senders(Rows):
    """For each hop; `NONE` where unknown, and for hops that are no stay."""

    machine: Int64s
    tid: Int64s
    is_inferred: Mask


def find_senders(hops: Hops, tables: Tables, roster: Roster, scheduling: Scheduling) -> Senders:
    last = hops.last
    stays = hops.is_stay & (hops.first.machine == last.machine)
    # Of a turn: whether the request's previous hop, if any, came from another machine.
    follows = hops.is_turn & (hops.number > 0) & ~np.roll(hops.is_stay, 1)
    entered = np.roll(hops.first.machine != last.machine, 1)

    at_backend = hops.is_turn & (last.guest != NONE)
    in_guest = at_backend & follows & ~entered
    in_guest |= _guest_answers(hops, at_backend & ~follows, tables, scheduling)
    has_sent = _logged_a_send(hops, stays & (last.guest == NONE), tables, roster)
    is_here = has_sent | (follows & entered & ~at_backend) | (last.layer > Layer.OTHER)

    machine = np.select([in_guest, stays & is_here], [last.guest, last.machine], NONE)
    tid = np.where(stays & is_here, last.tid, NONE)
    unknown = hops.is_turn & stays & (in_guest | (last.tid == NONE))
    suspected = np.where(in_guest, last.guest, np.where(at_backend, NONE, last.machine))
    woken = _woken_threads(hops, np.where(unknown, suspected, NONE), scheduling)
    is_inferred = woken != NONE
    machine, tid = np.where(is_inferred, suspected, machine), np.where(is_inferred, woken, tid)

    # The rest of a long reply comes from where its first segment did. Acknowledgements release
    # segments in whichever thread they interrupt, so only the server's own thread counts.
    rest = np.flatnonzero(hops.is_stay & ~hops.is_turn)
    after_turn = rest[hops.is_turn[rest - 1] & (hops.number[rest] > 0)]
    tid[rest] = NONE
    machine[after_turn] = machine[after_turn - 1]
    own = after_turn[last.tid[after_turn] == tid[after_turn - 1]]
    tid[own] = tid[own - 1]
    return Senders(machine, tid, is_inferred)


def _logged_a_send(hops: Hops, asked: Mask, tables: Tables, roster: Roster) -> Mask:
    """Tell whether the thread at a hop's end was sending, rather than being interrupted."""
    keys = np.where(asked, key_of(hops.last.machine, hops.last.tid), NONE)
    has_sent = np.zeros(len(hops), np.bool_)
    if not (keys >= 0).any():
        return has_sent
    for batch in tables.batches("_net_events", ["ts", "kind", "machine", "tid"]):
        sends = batch.filter(is_in(batch["kind"], "queue", "transmit") & is_valid(batch["ts"]))
        times = numbers(sends["ts"])
        near = np.flatnonzero(
            (hops.last.ts >= times.min(initial=np.iinfo(np.int64).max) - DECISION_NS)
            & (hops.last.ts <= times.max(initial=0) + DECISION_NS)
        )
        senders = key_of(translated(sends["machine"], roster.number), numbers(sends["tid"]))
        moments = Timeline(senders, times - DECISION_NS, times + DECISION_NS)
        has_sent[near] |= moments.at(keys[near], hops.last.ts[near]) != NONE
    return has_sent


def _guest_answers(hops: Hops, asked: Mask, tables: Tables, scheduling: Scheduling) -> Mask:
    """Tell whether the guest behind a backend is the server, rather than the client.

    A guest has just run whenever it sends. For each server address, compare how often it had
    before the replies and before the requests.
    """
    answers = np.zeros(len(hops), np.bool_)
    if len(rows := np.flatnonzero(asked)):
        turns, vcpus = hops[rows], scheduling.vcpus
        runs = vcpus.timeline(vcpus.machine, vcpus.state == State.RUNNING)
        before_request, before_reply = (
            runs.covered(turns.last.guest, times - DECISION_NS, times) > 0
            for times in (turns.first.ts, turns.last.ts)
        )
        servers, _ = codes_and_names(tables.table("exchanges", ["dst"])["dst"])
        groups, _ = grouped(turns.last.guest, servers[turns.exchange - 1])
        votes = np.bincount(groups, before_reply.astype(np.int64) - before_request)
        answers[rows] = votes[groups] > 0
    return answers


def _woken_threads(hops: Hops, machines: Int64s, scheduling: Scheduling) -> Int64s:
    """Find the one thread that a request promptly woke, and that ran as the reply left."""
    found = np.full(len(hops), NONE)
    for machine in np.unique(machines[machines != NONE]).tolist():
        threads, turns = scheduling.threads, np.flatnonzero(machines == machine)
        wakes = np.flatnonzero((threads.machine == machine) & (threads.waker_tid != NONE))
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
