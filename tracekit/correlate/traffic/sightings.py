"""Every sighting of every journey: the captured packets, and the tracepoints around them."""

import re
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns._groups import running_max
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find, hashed, highest, lowest
from tracekit.columns.rows import (
    NEVER,
    NO_ROWS,
    NONE,
    Rows,
    changes,
    in_time_order,
    marked,
    ranges,
    run_numbers,
)
from tracekit.columns.strings import Names
from tracekit.correlate.traffic.kernel_path import EventKind, Events, Passages, trace_passages
from tracekit.correlate.traffic.packet_tracepoints import TracepointMatcher
from tracekit.correlate.traffic.packets import UDP, Packets
from tracekit.correlate.traffic.points import Points

# Tracepoints keep their order for this many devices before and after a tracepoint.
_REACH = 7
# A capture point's positions are for those of its own machine, and of a guest on either side.
_POSITIONS_PER_TAP = 3 * (2 * _REACH + 1)
_LOOPBACK = re.compile("lo$")


@dataclass(frozen=True)
class Sightings(Rows):
    ts: Int64s
    journey: Int64s
    # Orders the points of one journey.
    position: Int64s
    point: Array
    source: Array
    # The row of the captured packet, or `NONE`.
    packet: Int64s


@dataclass(frozen=True)
class Handling(Rows):
    """What tracepoints add to a sighting, or `NONE`."""

    cpu: Array
    tid: Array
    # When the kernel freed the buffer, if this was the last that it saw of the packet, and why.
    freed_ts: Int64s
    reason: Array
    # When it joined the queue of the device that sent it.
    queued_ts: Int64s


@dataclass(frozen=True)
class Traced:
    """`owner[i]` is the journey that the event `used[i]` belongs to."""

    sightings: Sightings
    handling: Handling | None
    used: Int64s
    owner: Int64s


def captured_sightings(packets: Packets, journeys: Int64s, ranks: Int64s, points: Points) -> Traced:
    """`journeys` and `ranks` are those of each packet."""
    sightings = Sightings(
        packets.ts,
        journeys,
        ranks * _POSITIONS_PER_TAP + _POSITIONS_PER_TAP // 2,
        points.point_of.take(packets.capture_point),
        points.source_of.take(packets.capture_point),
        np.arange(len(packets)),
    )
    return Traced(sightings, None, NO_ROWS, NO_ROWS)


class Tracer:
    """Adds the tracepoints that share a buffer with a captured packet's tracepoint."""

    def __init__(self, points: Points, devices: Names) -> None:
        self._points, self._devices = points, devices
        self._matcher = TracepointMatcher(points, devices)

    def extend(
        self, captured: Sightings, packets: Packets, host_pairs: Int64s, events: Events
    ) -> Traced:
        passages = trace_passages(events)
        matches = self._matcher.find(packets, host_pairs, passages)
        if not len(matches):
            return Traced(captured, None, NO_ROWS, NO_ROWS)
        packet_of, event_of = np.full(len(passages), NONE), np.full(len(packets), NONE)
        side_of = np.zeros(len(passages), np.int64)
        packet_of[matches.event], side_of[matches.event] = matches.packet, matches.side
        local = matches[matches.side == 0]
        event_of[local.packet] = local.event
        passages = _one_departure_each(_one_journey_each(passages, packet_of, captured.journey))
        anchors = _anchors(passages.passage, packet_of)
        used = np.flatnonzero(anchors != NONE)
        rows = used[passages.is_sighting[used] & ~marked(len(passages), local.event)[used]]
        rows = rows[~_is_other_read(passages.events, rows, packets, packet_of[anchors[rows]])]
        rows = rows[in_time_order(passages.events.ts[rows])]
        anchored = captured[packet_of[anchors[rows]]]
        steps = np.cumsum(passages.is_sighting)
        distances: Int64s = np.clip(steps[rows] - steps[anchors[rows]], -_REACH, _REACH)
        positions = anchored.position + distances + side_of[anchors[rows]] * (2 * _REACH + 1)
        logged = self._sightings(passages.events[rows], anchored.journey, positions)
        # A pcap speaks for its own point.
        keys = [hashed(each.journey, each.point) for each in (logged, captured)]
        new = find(*keys) == NONE
        return Traced(
            Sightings.joined([captured, logged[new]]),
            _handling(passages, np.concatenate([event_of, rows[new]])),
            passages.row[used],
            captured.journey[packet_of[anchors[used]]],
        )

    def _sightings(self, events: Events, journeys: Int64s, positions: Int64s) -> Sightings:
        at = self._event_points(events)
        # The pieces of a segment can reach one point from different anchors.
        # A packet between two containers leaves one eth0 and enters another. Loopback is one stop.
        is_sent = (events.kind == EventKind.TRANSMIT) & ~np.append(
            self._devices.matching(_LOOPBACK), False
        )[events.device]
        stop, firsts = distinct_by_hash(journeys, at, is_sent)
        positions = lowest(stop, positions, len(firsts))[stop]
        no_packets = np.full(len(events), NONE)
        return Sightings(events.ts, journeys, positions, at, events.source, no_packets)

    def _event_points(self, events: Events) -> Int64s:
        points, names = self._points, self._devices.all
        captured_at = {
            (source, device): capture_point
            for (capture_point, source), device in self._matcher.device_of.items()
        }

        def point(source: int, device: int) -> int:
            if (source, device) in captured_at:
                return int(points.point_of[captured_at[source, device]])
            return points.point(
                points.sources[source].machine, names[device] if device >= 0 else None
            )

        groups, firsts = distinct_by_hash(events.source, events.device)
        distinct = map(point, events.source[firsts].tolist(), events.device[firsts].tolist())
        return np.fromiter(distinct, np.int64)[groups]


def _is_other_read(events: Events, rows: Int64s, packets: Packets, own: Int64s) -> Mask:
    """Tell which of `rows` read something else than their packets, in a buffer that was reused.

    A Unix socket logs nothing but its read. A datagram is read whole, so its size gives that away.
    """
    content = packets.content
    is_other: Mask = (events.kind[rows] == EventKind.COPY) & (content.protocol[own] == UDP)
    is_other &= events.size[rows] < content.length[own]
    return is_other


def _one_journey_each(passages: Passages, packet_of: Int64s, journeys: Int64s) -> Passages:
    """Where a reused buffer ran two journeys together, part them at the longest pause."""
    passage, matches = passages.passage, np.flatnonzero(packet_of != NONE)
    clash = changes(journeys[packet_of[matches]]) & ~changes(passage[matches])
    ends, starts = matches[clash], matches[np.roll(clash, -1)] + 1
    rows, owners = ranges(starts, ends + 1 - starts)
    pauses = passages.events.ts[rows] - passages.events.ts[rows - 1]
    longest = rows[pauses == highest(owners, pauses, len(ends))[owners]]
    return replace(passages, passage=run_numbers(changes(passage) | marked(len(passage), longest)))


def _one_departure_each(passages: Passages) -> Passages:
    """A buffer that leaves by one device again holds another packet, perhaps unmatched."""
    sent = np.flatnonzero(passages.events.kind == EventKind.TRANSMIT)
    departures, firsts = distinct_by_hash(passages.passage[sent], passages.events.device[sent])
    again = marked(len(passages), sent[sent != sent[firsts[departures]]])
    return replace(passages, passage=run_numbers(changes(passages.passage) | again))


def _anchors(passage: Int64s, packet_of: Int64s) -> Int64s:
    """Return for each event the last match in its passage, else the next, or `NONE`."""
    matches = np.flatnonzero(packet_of != NONE)
    before = running_max(passage, np.where(packet_of == NONE, NONE, np.arange(len(passage))))
    after = lowest(passage[matches], matches, int(passage[-1]) + 1)[passage]
    return np.where(before != NONE, before, np.where(after == NEVER, NONE, after))


def _handling(passages: Passages, rows: Int64s) -> Handling:
    """Describe the events in `rows`, of which some may be `NONE`."""
    events, passage = passages.events, passages.passage
    count = int(passage[-1]) + 1
    seen = np.flatnonzero(passages.is_sighting)
    end = highest(passage, np.arange(len(passage)), count)[passage[rows]]
    is_last = marked(len(passage) + 1, highest(passage[seen], seen, count))[:-1]
    known = rows != NONE
    freed = known & is_last[rows] & (events.kind[end] >= EventKind.CONSUME)
    # A packet that had to queue leaves in whichever thread drains the queue.
    was_queued = (
        known & (events.kind[rows - 1] == EventKind.QUEUE) & (passage[rows - 1] == passage[rows])
    )
    return Handling(
        np.where(known, events.cpu[rows], NONE),
        np.where(known, events.tid[rows - was_queued], NONE),
        np.where(freed, events.ts[end], NONE),
        np.where(freed, events.reason[end], NONE),
        np.where(was_queued, events.ts[rows - 1], NONE),
    )
