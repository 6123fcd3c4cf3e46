"""Derive `_calls`, `_pool_waits` and `exchanges.parent`, without trace ids.

A call lies inside the request that it was made for, and comes from that request's server. Where
several requests fit, threads tell them apart, and failing that their order.
"""

import numpy as np

from tracekit.columns._groups import connect, order_by, running_max
from tracekit.columns.arrow import Array, Int64s, Mask, labels, null_if_negative, to_numpy
from tracekit.columns.groups import distinct_by_hash, find, hashed, highest, rows_by_key
from tracekit.columns.intervals import History
from tracekit.columns.rows import NONE, lookup, marked
from tracekit.columns.strings import Names
from tracekit.correlate.calls._parents import choose_parents
from tracekit.correlate.calls.pools import pool_waits
from tracekit.correlate.calls.requests import (
    Requests,
    Threads,
    keeps_one_thread,
    processes,
    read_requests,
    read_threads,
)
from tracekit.correlate.scheduling import StateIndex
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import DerivedSink
from tracekit.text import format_endpoint

INFERRED = Problem(
    "callers_inferred",
    "info",
    "{count} calls to a backend fit several requests, so they have no `parent`, and are charged to "
    "the likeliest; recording net:* and skb:* tracepoints would tell, unless the server's requests "
    "change threads",
)

_GUESSED, _ONLY_FIT, _SAME_THREAD = range(3)
# Not all, since some calls belong to requests that the capture's edges cut off.
_NEARLY_ALL = 0.9
# A call is a stall if it takes this many times its service's median: far outside ordinary jitter.
_STALL_FACTOR = 5


def derive_calls(index: StateIndex, sink: DerivedSink) -> None:
    tables, addresses = index.tables, Names()
    has_threads = tables.has_rows("_net_events")
    requests = read_requests(tables, addresses, needs_all=has_threads)
    if not len(requests):
        return
    unknown = Threads(*np.full((4, len(requests)), NONE))
    threads = read_threads(index, requests) if has_threads else unknown
    services, _ = distinct_by_hash(requests.server, requests.port)
    parents, evidence = _parents(index, requests, services, threads)
    if not len(rows := np.flatnonzero(parents != NONE)):
        return
    calls, callers, is_guess = requests[rows], requests[parents[rows]], evidence[rows] == _GUESSED
    names, usual = _describe(index, requests, services, threads, addresses)
    durations = np.where(calls.is_answered, calls.end, callers.end) - calls.start
    sink.report(INFERRED, int(is_guess.sum()))
    sink.emit(
        "_calls",
        {
            "exchange": calls.exchange,
            "ts": calls.start,
            "dur": durations,
            "caller": callers.exchange,
            "root": requests.exchange[connect(len(requests), rows, parents[rows])[rows]],
            "callee": labels(services[rows], names),
            "is_inferred": is_guess,
            "is_stall": durations >= _STALL_FACTOR * usual[services[rows]],
        },
    )
    if len(waits := pool_waits(requests, services, parents)):
        sink.emit(
            "_pool_waits",
            {
                "exchange": requests.exchange[waits.call],
                "ts": waits.start,
                "dur": waits.end - waits.start,
                "caller": requests.exchange[waits.waiter],
                "callee": labels(services[waits.call], names),
                "is_inferred": True,
            },
        )
    by_id = np.flatnonzero(~is_guess)[np.argsort(calls.exchange[~is_guess])]
    ids, certain = calls.exchange[by_id], callers.exchange[by_id]
    for batch in tables.batches("exchanges", ["exchange"]):
        own = to_numpy(batch["exchange"])
        near = slice(*np.searchsorted(ids, [own.min(), own.max() + 1]))
        parent = lookup(certain[near], find(own, ids[near]))
        sink.fill("exchanges", {"parent": null_if_negative(parent)})


def _parents(
    index: StateIndex, requests: Requests, services: Int64s, threads: Threads
) -> tuple[Int64s, Int64s]:
    """Tie a call to a server by its address, or else, as behind NAT, by its process."""
    (servers, _), (clients, _) = (processes(index, t) for t in (threads.replier, threads.sender))
    keeps = keeps_one_thread(services, threads.reader, threads.replier)
    # A service that never answers takes one-way messages, such as metrics, and nobody waits for it.
    answers = (2 * np.bincount(services, requests.is_answered) > np.bincount(services))[services]

    def tie(server: Int64s, client: Int64s) -> tuple[Int64s, Int64s]:
        parents, evidence = choose_parents(
            *(requests.start, requests.end, services),
            *(np.where(requests.is_answered, server, NONE), np.where(answers, client, NONE)),
            np.where(threads.read == NONE, requests.start, threads.read),
            *(np.where(keeps, threads.replier, NONE), threads.sender, servers, clients),
        )
        is_own = (parents != NONE) & (clients >= 0) & (clients == servers[parents])
        is_real = _beats_chance(requests, services, client, parents, is_own)
        return np.where(is_real | (evidence == _SAME_THREAD), parents, NONE), evidence

    parents, evidence = tie(requests.server, requests.client)
    if (clients[parents == NONE] >= 0).any():
        keys = np.concatenate([servers, clients])
        server, client = np.where(keys < 0, NONE, distinct_by_hash(keys)[0]).reshape(2, -1)
        others = tie(server, np.where(parents == NONE, client, NONE))
        parents, evidence = np.where(parents == NONE, others, (parents, evidence))
    return parents, evidence


def _beats_chance(
    requests: Requests, services: Int64s, clients: Int64s, parents: Int64s, is_own: Mask
) -> Mask:
    """Tell whether a client's calls to a service are made for its own requests.

    On a busy server, a background job's calls lie inside requests too. So each call is also moved
    to an unrelated time. The share that is enclosed must be halfway from what that gives to all, by
    count or by time. If nearly all fit anywhere, the callers must be the sender's own process.
    """
    links, _ = distinct_by_hash(clients, services)
    is_enclosed, durations = parents != NONE, requests.end - requests.start
    callers = highest(links[is_enclosed], services[parents[is_enclosed]], len(links))[links]
    rows = np.flatnonzero(callers != NONE)
    served = order_by(services)
    reach = running_max(services[served], requests.end[served])
    ends = History(services[served], requests.start[served], reach)
    # A capture of one request says nothing of how busy its server is, so look a request further.
    spans = (
        requests.end.max() - requests.start[0] + durations[parents[rows]] * is_enclosed[rows] + 1
    )
    moved = requests.start[0] + (hashed(rows) >> np.uint64(1)).astype(np.int64) % spans
    by_chance = marked(len(links), rows[ends.at(callers[rows], moved) >= moved + durations[rows]])

    def share(chosen: Mask, weights: Array) -> Array:
        return np.bincount(links, chosen * weights) / np.bincount(links, weights)

    beats = share(is_own, np.ones(len(links))) >= _NEARLY_ALL
    for weights in (np.ones(len(links)), durations + 1):
        chance = share(by_chance, weights)
        beats |= (share(is_enclosed, weights) >= (1 + chance) / 2) & (chance < _NEARLY_ALL)
    return beats[links]


def _describe(
    index: StateIndex, requests: Requests, services: Int64s, threads: Threads, addresses: Names
) -> tuple[list[str], Int64s]:
    """Return each service's name, with its process if that is known, and its median time."""
    _, comms = processes(index, threads.replier)
    names, medians = [], []
    for _, rows in rows_by_key(services):
        port, known = int(requests.port[rows[0]]), comms[rows][comms[rows] != NONE]
        name = format_endpoint(addresses[requests.server[rows[0]]], None if port == NONE else port)
        names.append(
            f"{name} ({index.names[int(np.bincount(known).argmax())]})" if len(known) else name
        )
        medians.append(np.median(requests.end[rows] - requests.start[rows]))
    return names, np.array(medians, np.int64)
