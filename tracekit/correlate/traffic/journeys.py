"""From sightings to journeys, each with its stops in order."""

from dataclasses import dataclass, fields, replace
from enum import IntEnum

import numpy as np

from tracekit.columns._groups import order_by, running_max
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import lowest
from tracekit.columns.rows import NONE, Rows, changes, in_time_order, marked, ranges, run_numbers
from tracekit.correlate.traffic.matching import Matches
from tracekit.correlate.traffic.packets import TCP, Content, Packets
from tracekit.correlate.traffic.points import Points
from tracekit.correlate.traffic.sightings import Handling, Sightings, Traced


class Outcome(IntEnum):
    UNKNOWN = 0
    DELIVERED = 1
    DROPPED = 2


@dataclass(frozen=True)
class Stops(Rows):
    """A journey at one point, from its first piece to its last."""

    first_ts: Int64s
    last_ts: Int64s
    point: Array
    source: Array
    handling: Handling


@dataclass(frozen=True)
class Conclusions(Rows):
    """What is concluded about a journey. Later stages fill these in, in place."""

    outcome: Array
    # Others like it went on to a later capture point, whether or not that proves a drop.
    fell_short: Mask
    # Of a drop: the last stop that saw all of it, counted from its first, and the point after.
    last_whole_stop: Array
    missed_point: Array
    exchange: Int64s


@dataclass(frozen=True)
class Journeys(Rows):
    ts: Int64s
    id: Int64s
    first_stop: Int64s
    stop_count: Int64s
    # The first and last stops that a pcap saw, counted from `first_stop`.
    entry: Array
    exit: Array
    doubtful_origin: Mask
    doubtful_fate: Mask
    # As the pcap of `entry` has them.
    connection: Int64s
    marks: Array
    # In some pcap it belongs to a connection whose requests were parsed.
    is_parsed: Mask
    # As at `entry`, but with the length of all its pieces there.
    content: Content
    conclusions: Conclusions

    @property
    def last_stop(self) -> Int64s:
        return self.first_stop + self.stop_count - 1


@dataclass(frozen=True)
class JourneyBatch:
    """Journeys in time order, and their stops, in the same order."""

    journeys: Journeys
    stops: Stops

    def passing_times(self) -> Int64s:
        """Return when each journey set out, and when all of it had passed each later stop.

        A time that clock error puts before the previous one is moved up to it.
        """
        if len(self.stops) == len(self.journeys):
            return self.journeys.ts
        journeys, times = self.journeys, self.stops.last_ts.copy()
        times[journeys.first_stop] = journeys.ts
        return running_max(np.repeat(journeys.id, journeys.stop_count), times)

    def start_no_earlier_than(self, time: int) -> None:
        """Move up, in place, the journeys that were matched otherwise in the previous window."""
        early = slice(np.searchsorted(self.journeys.ts, time))
        self.journeys.ts[early] = time
        self.stops.first_ts[self.journeys.first_stop[early]] = time

    def only(self, rows: Int64s) -> "JourneyBatch":
        journeys = self.journeys[rows]
        counts = journeys.stop_count
        stops, _ = ranges(journeys.first_stop, counts)
        return JourneyBatch(
            replace(journeys, first_stop=np.cumsum(counts) - counts), self.stops[stops]
        )

    def first(self, count: int) -> "JourneyBatch":
        stop_count = int(self.journeys.stop_count[:count].sum())
        return JourneyBatch(self.journeys[:count], self.stops[:stop_count])

    def then(self, later: "JourneyBatch") -> "JourneyBatch":
        moved = replace(later.journeys, first_stop=later.journeys.first_stop + len(self.stops))
        return JourneyBatch(
            Journeys.joined([self.journeys, moved]), Stops.joined([self.stops, later.stops])
        )


@dataclass(frozen=True)
class Captured(Rows):
    """The stops that a pcap saw, in order."""

    stop: Int64s
    journey: Int64s
    # The row of its first piece among the packets.
    packet: Int64s
    # How much of the journey was there: bytes of TCP, and fragments. 0 where that does not apply.
    tcp_bytes: Int64s
    fragments: Int64s


@dataclass(frozen=True)
class Assembled:
    batch: JourneyBatch
    # In order of journey, and then of stop.
    sightings: Sightings
    captured: Captured
    # For each journey as `Traced` numbers them, its row in `batch`.
    row_of: Int64s


def assemble(
    packets: Packets, matches: Matches, traced: Traced, first_id: int, points: Points
) -> Assembled:
    sightings, handling, row_of = _in_order(traced)
    count = len(row_of)
    starts = changes(sightings.journey) | changes(sightings.position) | changes(sightings.point)
    firsts = np.flatnonzero(starts)
    heads = sightings[starts]
    stops = Stops(
        heads.ts.copy(),
        sightings.ts[np.append(firsts[1:], len(starts)) - 1],
        heads.point,
        heads.source,
        _unhandled(len(heads)) if handling is None else _per_stop(handling, firsts),
    )
    amounts = _amounts(packets, sightings, firsts, points)
    captured = Captured(np.arange(len(heads)), heads.journey, heads.packet, *amounts)
    captured = captured[heads.packet != NONE]
    if handling is not None:
        stops = _before_captures(stops, heads)
    first_stop = np.flatnonzero(changes(heads.journey))
    is_entry = changes(captured.journey)
    entries, exits = captured[is_entry], captured.stop[np.roll(is_entry, -1)]
    entry_packets = _compact(entries.packet)
    content = packets.content[entry_packets]
    journey_of_packet = row_of[traced.sightings.journey[: len(packets)]]
    journeys = Journeys(
        stops.first_ts[first_stop],
        np.arange(first_id, first_id + count),
        first_stop,
        np.diff(first_stop, append=len(stops)),
        (entries.stop - first_stop).astype(np.int32),
        (exits - first_stop).astype(np.int32),
        marked(count, journey_of_packet[matches.doubtful_origin]),
        marked(count, journey_of_packet[matches.doubtful_fate]),
        packets.connection[entry_packets],
        packets.marks[entry_packets],
        marked(count, journey_of_packet[packets.is_parsed]),
        replace(content, length=np.maximum(content.length, entries.tcp_bytes)),
        _no_conclusions(count),
    )
    return Assembled(JourneyBatch(journeys, stops), sightings, captured, row_of)


def assemble_at_one_point(
    packets: Packets, roots: Int64s, first_id: int, points: Points
) -> tuple[JourneyBatch, Sightings]:
    """Do as `assemble` does where each journey has one stop, and so nearly each has one packet."""
    rows = np.arange(len(packets))
    is_root = roots == rows
    others = np.flatnonzero(~is_root)
    ts, content = packets.ts[is_root], packets.content[is_root]
    count, journey = len(ts), run_numbers(is_root) if len(others) else rows
    journey[others] = owners = journey[roots[others]]
    last_ts, is_parsed = ts.copy(), packets.is_parsed[is_root]
    np.maximum.at(last_ts, owners, packets.ts[others])
    is_parsed[owners[packets.is_parsed[others]]] = True
    capture_point = packets.capture_point[0]
    order = order_by(journey) if len(others) else slice(None)
    point = np.full(len(packets), points.point_of[capture_point])
    source = np.full(len(packets), points.source_of[capture_point])
    first, no = np.zeros(count, np.int32), np.zeros(count, np.bool_)
    journeys = Journeys(
        ts,
        np.arange(first_id, first_id + count),
        np.arange(count),
        np.ones(count, np.int64),
        first,
        first,
        no,
        no,
        packets.connection[is_root],
        packets.marks[is_root],
        is_parsed,
        replace(content, length=np.maximum(content.length, 0)),
        _no_conclusions(count),
    )
    stops = Stops(ts.copy(), last_ts, point[:count], source[:count], _unhandled(count))
    places = np.zeros(len(packets), np.int64)
    sightings = Sightings(packets.ts[order], journey[order], places, point, source, rows[order])
    return JourneyBatch(journeys, stops), sightings


def _in_order(traced: Traced) -> tuple[Sightings, Handling | None, Int64s]:
    """Renumber journeys by the time at their first point, and sort the sightings to match."""
    sightings, handling = traced.sightings, traced.handling
    count = int(sightings.journey.max()) + 1
    row_of = np.arange(count)
    if count == len(sightings):
        return sightings, handling, row_of
    journey, position = sightings.journey, sightings.position
    at_start = np.flatnonzero(position == lowest(journey, position, count)[journey])
    starts = lowest(journey[at_start], sightings.ts[at_start], count)
    row_of[in_time_order(starts)] = np.arange(count)
    journey = row_of[journey]
    order = order_by(position)
    order = order[order_by(journey[order])]
    sorted_sightings = replace(sightings, journey=journey)[order]
    return sorted_sightings, None if handling is None else handling[order], row_of


def _before_captures(stops: Stops, heads: Sightings) -> Stops:
    """Keep clock error from putting a tracepoint after a pcap's later sighting."""
    is_captured = heads.packet != NONE
    runs = run_numbers(changes(heads.journey) | np.roll(is_captured, 1))[::-1].copy()

    def capped(times: Int64s) -> Int64s:
        return -running_max(runs, -times[::-1])[::-1]

    return replace(stops, first_ts=capped(stops.first_ts), last_ts=capped(stops.last_ts))


def _amounts(
    packets: Packets, sightings: Sightings, firsts: Int64s, points: Points
) -> tuple[Int64s, Int64s]:
    """An undivided point can see a segment and also its pieces, so what it saw cannot be summed."""
    counted = ~points.is_undivided.take(packets.capture_point) & ~packets.is_mirrored
    is_fragment = packets.fragment_offset >= 0
    is_segment = counted & (packets.content.protocol == TCP) & ~is_fragment

    def per_stop(amounts: Array) -> Int64s:
        if not amounts.any():
            return np.zeros(len(firsts), np.int64)
        return np.add.reduceat(amounts[sightings.packet], firsts, dtype=np.int64)

    return (
        per_stop(np.maximum(packets.content.length, 0) * is_segment),
        per_stop(counted & is_fragment),
    )


def _compact(rows: Int64s) -> Int64s | slice:
    """Spare a copy where `rows` are simply the first ones."""
    return slice(len(rows)) if (rows == np.arange(len(rows))).all() else rows


def _per_stop(handling: Handling, firsts: Int64s) -> Handling:
    return Handling(
        handling.cpu[firsts],
        handling.tid[firsts],
        np.maximum.reduceat(handling.freed_ts, firsts),
        np.maximum.reduceat(handling.reason, firsts),
        handling.queued_ts[firsts],
    )


def _unhandled(count: int) -> Handling:
    nothing: Array = np.full(count, NONE, np.int8)
    return Handling(*[nothing] * len(fields(Handling)))


def _no_conclusions(count: int) -> Conclusions:
    return Conclusions(
        np.full(count, Outcome.UNKNOWN, np.int8),
        np.zeros(count, np.bool_),
        np.full(count, NONE, np.int32),
        np.full(count, NONE, np.int32),
        np.full(count, NONE),
    )
