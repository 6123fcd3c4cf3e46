"""Requests that waited for a connection to a backend, as all of their server's were in use.

No packet shows that wait. What shows is a ceiling: the number of calls in flight stays at its
highest until one ends. Without a pool, that number is reached only for a moment.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.columns.groups import distinct_by_hash, highest
from tracekit.columns.intervals import History
from tracekit.columns.rows import NONE, Rows, lookup, ranges
from tracekit.correlate.calls.requests import Requests
from tracekit.correlate.scheduling import STALL_NS

# One call at a time may as well be a quiet server.
_SMALLEST_POOL = 2


@dataclass(frozen=True)
class PoolWaits(Rows):
    """`waiter` and `call` are rows of the requests. That call's end freed a connection."""

    start: Int64s
    end: Int64s
    waiter: Int64s
    call: Int64s


def pool_waits(requests: Requests, services: Int64s, parents: Int64s) -> PoolWaits:
    """Pair each long stretch of a full pool with the requests that its server had as it ended."""
    links, _ = distinct_by_hash(requests.client, services)
    servers = highest(links, lookup(services, parents), len(links))[links]
    calls = np.flatnonzero((servers != NONE) & (requests.end > requests.start))
    times = np.concatenate([requests.end[calls], requests.start[calls]])
    order = np.lexsort((times, np.tile(links[calls], 2)))
    times, events = times[order], np.tile(calls, 2)[order]
    in_flight = np.cumsum(np.where(order < len(calls), -1, 1))
    ceiling = highest(links[events], in_flight, len(links), _SMALLEST_POOL)[links[events]]
    full = np.flatnonzero((in_flight == ceiling)[:-1] & (np.diff(times) >= STALL_NS))
    full = full[np.lexsort((times[full + 1], servers[events[full]]))]
    starts, ends, freeing = times[full], times[full + 1], events[full + 1]

    own = np.flatnonzero(np.isin(services, servers[freeing]))
    ended = History(servers[freeing], ends, np.arange(len(full)))
    least = np.searchsorted(servers[freeing], services[own])
    first, beyond = (
        np.maximum(ended.at(services[own], times[own]) + 1, least)
        for times in (requests.start, requests.end)
    )
    stretch, waiter = ranges(first, beyond - first)
    waiter = own[waiter]
    since = np.maximum(starts[stretch], requests.start[waiter])
    return PoolWaits(since, ends[stretch], waiter, freeing[stretch])
