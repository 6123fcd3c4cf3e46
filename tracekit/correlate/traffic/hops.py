"""Laying hops end to end: along an exchange's critical path, and along the other journeys."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import running_max
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.rows import NONE, Rows, changes, ranges
from tracekit.correlate.traffic.journeys import JourneyBatch
from tracekit.correlate.traffic.pairing.candidates import Candidates

KIND_NAMES = ("request_rest", "request", "turn", "reply_rest", "reply")
_REQUEST_REST, _REQUEST, TURN, _REPLY_REST, _REPLY = range(len(KIND_NAMES))


@dataclass(frozen=True)
class Hops(Rows):
    ts: Int64s
    end: Int64s
    from_stop: Int64s
    to_stop: Int64s
    number: Int64s
    journey: Int64s
    exchange: Int64s
    kind: Array
    # Of a hop that ends as the client or the server sends: the connection in the nearest pcap.
    connection: Int64s
    protocol: Array


def exchange_hops(pool: JourneyBatch, exchanges: Candidates, ids: Int64s, ends: Int64s) -> Hops:
    """Tile answered exchanges. A time that clock error puts out of order moves to the last one.

    The path has four parts: the first segment's start, the way of the request's last segment, the
    start of the reply's first segment, and the way of its last. A single segment needs no start.
    """
    journeys, stops = pool.journeys, pool.stops
    opening, request = exchanges.first_request, exchanges.last_request
    answer, reply = exchanges.first_reply, exchanges.last_reply
    first_stop, entry = journeys.first_stop, journeys.entry
    request_entry, long_reply = entry[request], answer != reply
    part_starts = np.column_stack(
        [
            first_stop[opening] + entry[opening],
            first_stop[request] + request_entry,
            first_stop[answer],
            first_stop[reply],
        ]
    ).ravel()
    part_counts = np.column_stack(
        [
            opening != request,
            journeys.stop_count[request] - request_entry,
            long_reply,
            journeys.exit[reply] + 1,
        ]
    ).ravel()
    path, parts = ranges(part_starts, part_counts)
    owner, opens_part = parts >> 2, changes(parts)
    is_first = changes(owner)
    times = np.where(opens_part, stops.first_ts[path], stops.last_ts[path])
    times[np.roll(is_first, -1)] = ends
    times = running_max(owner, np.minimum(times, ends[owner]))

    to = np.flatnonzero(~is_first)
    owner, part, between = owner[to], parts[to] & 3, opens_part[to]
    inward = part == 1
    waiting = np.where(inward, _REQUEST_REST, TURN + ((part == 3) & long_reply[owner]))
    sent = np.where(inward, opening[owner], answer[owner])
    return Hops(
        times[to - 1],
        times[to],
        path[to - 1],
        path[to],
        to - 1 - np.flatnonzero(is_first)[owner],
        np.where(between, NONE, journeys.id[np.where(inward, request[owner], reply[owner])]),
        ids[owner],
        np.where(between, waiting, np.where(inward, _REQUEST, _REPLY)).astype(np.int8),
        np.where(between, journeys.connection[sent], NONE),
        exchanges.protocol[owner],
    )


def journey_hops(pool: JourneyBatch, wanted: Mask, taken: Hops) -> Hops:
    """Return the steps of the `wanted` journeys, apart from those that exchanges have `taken`."""
    journeys = pool.journeys
    owner = np.repeat(np.arange(len(journeys)), journeys.stop_count)
    is_new = wanted[owner]
    is_new[journeys.first_stop] = False
    is_new[taken.to_stop[taken.journey != NONE]] = False
    to = np.flatnonzero(is_new)
    times = pool.passing_times() if len(to) else to
    owner = owner[to]
    return Hops(
        times[to - 1],
        times[to],
        to - 1,
        to,
        to - 1 - journeys.first_stop[owner],
        journeys.id[owner],
        np.full(len(to), NONE),
        np.full(len(to), NONE, np.int8),
        np.full(len(to), NONE),
        np.full(len(to), NONE, np.int8),
    )
