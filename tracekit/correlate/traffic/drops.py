"""Deciding how each journey ended.

A packet was dropped if a later point was recording, would have seen it, and did not. No pcap states
its capture filter, so what a capture point would have seen is judged by what else it saw.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import order_by, running_max
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash, find, hashed, highest
from tracekit.columns.intervals import MILLISECOND
from tracekit.columns.rows import NONE, Rows, changes, marked, ranges
from tracekit.correlate.traffic.journeys import Assembled, Journeys, Outcome
from tracekit.correlate.traffic.packets import (
    FIN,
    PROTOCOL_NAMES,
    RST,
    SYN,
    TCP,
    Content,
    Packets,
    has_mark,
)
from tracekit.correlate.traffic.points import Points
from tracekit.correlate.traffic.routes import Routes
from tracekit.correlate.traffic.tcp import segments
from tracekit.model.catalog.network import Mark

# A filter that names a port or a protocol lets none of these through.
_HOUSEKEEPING = {"ARP", "ICMPv6"}
# Traffic that is spread over two paths sends only half of its packets past each.
_USUAL_SHARE = 0.6


@dataclass(frozen=True)
class CaptureCoverage:
    """What the judge needs besides a window's journeys."""

    points: Points
    # The protocols that each source saw.
    protocols: list[set[str]]
    # For each address, whether packets to it stay on one link and go to all its hosts.
    is_link_wide: Mask
    # The packets from this time on are not in the window.
    window_end: int


@dataclass(frozen=True)
class _Steps(Rows):
    """A journey going, or expected to go, from the site of one point to that of the next."""

    journey: Int64s
    site: Int64s
    next_site: Int64s


class DropClassifier:
    def __init__(
        self, assembled: Assembled, packets: Packets, routes: Routes, coverage: CaptureCoverage
    ) -> None:
        self._journeys, self._stops = assembled.batch.journeys, assembled.batch.stops
        self._captured = captured = assembled.captured
        self._packets, self._routes, self._coverage = packets, routes, coverage
        self._site = routes.site[captured.packet]
        self._is_entry = changes(captured.journey)
        self._exits = np.flatnonzero(np.roll(self._is_entry, -1))
        onward = np.flatnonzero(~self._is_entry[1:])
        self._steps = _Steps(captured.journey[onward], self._site[onward], self._site[onward + 1])
        times = self._stops.last_ts[captured.stop]
        self._site_count = count = len(routes.capture_of_site)
        self._slowest_to = highest(self._steps.next_site, times[onward + 1] - times[onward], count)

    def judge(self) -> None:
        """Fill in the journeys' outcomes."""
        journeys, exit_site = self._journeys, self._site[self._exits]
        goes_on = marked(self._site_count, self._steps.site)[exit_site]
        came_far = marked(self._site_count, self._steps.next_site)[exit_site]
        arrived = ~goes_on & (came_far | (journeys.stop_count > 1))
        journeys.conclusions.outcome[arrived] = Outcome.DELIVERED
        journeys.conclusions.fell_short[:] = goes_on
        self._judge_freed(~goes_on)
        self._judge_short()
        suspects = np.flatnonzero(goes_on & ~journeys.doubtful_fate)
        suspects = suspects[~self._coverage.is_link_wide[journeys.content.dst[suspects]]]
        if len(suspects):
            self._judge_absent(suspects)
        _clear_acknowledged(journeys)

    def _drop(self, rows: Int64s, last_whole_stop: Int64s, missed_point: Array) -> None:
        conclusions = self._journeys.conclusions
        conclusions.outcome[rows] = Outcome.DROPPED
        conclusions.last_whole_stop[rows] = last_whole_stop - self._journeys.first_stop[rows]
        conclusions.missed_point[rows] = missed_point

    def _judge_freed(self, past_last_capture: Mask) -> None:
        """Beyond the last pcap, tracepoints get lost too easily: a drop needs its reason too."""
        journeys, stops = self._journeys, self._stops
        last = journeys.last_stop
        rows = np.flatnonzero(past_last_capture & (stops.handling.reason[last] != NONE))
        if not len(rows):
            return
        owner = np.repeat(np.arange(len(journeys)), journeys.stop_count)
        # Only steps beyond the last pcap are examples: between containers, eth0 comes twice.
        is_beyond = np.arange(len(stops)) >= (journeys.first_stop + journeys.exit)[owner]
        steps = np.flatnonzero(is_beyond & ~marked(len(stops), last))
        is_socket = np.array([point.interface is None for point in self._coverage.points.all])
        # The stack frees much that no program was going to read, such as a repeated ACK.
        flows = hashed(journeys.content.flow, _kinds(journeys.content))
        for classes, known in (
            (self._site[self._exits], steps[~is_socket[stops.point[steps + 1]]]),
            (flows, steps),
        ):
            like = hashed(classes[owner[known]], stops.point[known])
            example = find(hashed(classes[rows], stops.point[last[rows]]), like)
            dropped, example = rows[example != NONE], example[example != NONE]
            self._drop(dropped, last[dropped], stops.point[known[example] + 1])

    def _judge_short(self) -> None:
        """Find the journeys of which only some pieces reached the last capture point."""
        captured, exits = self._captured, self._exits
        for amounts in (captured.tcp_bytes, captured.fragments):
            if not amounts.any():
                continue
            most = running_max(captured.journey, amounts)
            rows = np.flatnonzero((amounts[exits] > 0) & (amounts[exits] < most[exits]))
            is_whole = np.where(amounts == most, np.arange(len(amounts)), NONE)
            whole = running_max(captured.journey, is_whole)[exits[rows]]
            self._journeys.conclusions.outcome[rows] = Outcome.UNKNOWN
            sure = self._was_watching(self._site[exits[rows]], captured.stop[whole])
            sure &= ~self._journeys.doubtful_fate[rows]
            missed = self._stops.point[captured.stop[whole[sure] + 1]]
            self._drop(rows[sure], captured.stop[whole[sure]], missed)

    def _judge_absent(self, suspects: Int64s) -> None:
        journeys, points = self._journeys, self._coverage.points
        missing = self._next_steps(suspects)
        exit_stop = self._captured.stop[self._exits[missing.journey]]
        point = points.point_of[self._routes.capture_of_site[missing.next_site]]
        absent = self._was_watching(missing.next_site, exit_stop)
        absent &= ~self._logged_at(missing.journey, point)
        missing, point = missing[absent], point[absent]
        if not len(missing):
            return
        sure = np.flatnonzero(self._would_have_seen(missing) & ~self._came_disguised(missing))
        sure = sure[order_by(self._routes.ranks()[missing.next_site[sure]])]
        nearest = sure[distinct_by_hash(missing.journey[sure])[1]]
        rows = missing.journey[nearest]
        self._drop(rows, journeys.last_stop[rows], point[nearest])

    def _next_steps(self, rows: Int64s) -> _Steps:
        """List for each journey every step that its host pair takes from its last point."""
        known = self._steps[
            distinct_by_hash(self._steps.site * self._site_count + self._steps.next_site)[1]
        ]
        known = known[order_by(known.site)]
        sites = self._site[self._exits[rows]]
        first = np.searchsorted(known.site, sites)
        steps, owners = ranges(first, np.searchsorted(known.site, sites, "right") - first)
        return _Steps(rows[owners], sites[owners], known.next_site[steps])

    def _awaited(self, sites: Int64s, stops: Int64s) -> tuple[Int64s, Int64s]:
        """Return the time during which what left each stop could have come to each site."""
        points = self._coverage.points
        source = points.source_of[self._routes.capture_of_site[sites]]
        slack = points.slack(self._stops.source[stops], source)
        slowest = np.maximum(self._slowest_to[sites], 0)
        return self._stops.first_ts[stops] - slack, self._stops.last_ts[stops] + slowest + slack

    def _was_watching(self, sites: Int64s, stops: Int64s) -> Mask:
        starts, ends = self._awaited(sites, stops)
        capture_points = self._routes.capture_of_site[sites]
        return self._coverage.points.was_recording(capture_points, starts, ends) & (
            ends < self._coverage.window_end
        )

    def _logged_at(self, rows: Int64s, at: Int64s) -> Mask:
        """Tell whether a tracepoint saw what the pcap of its point missed."""
        journeys = self._journeys
        beyond = journeys.first_stop[rows] + journeys.exit[rows] + 1
        stops, owners = ranges(beyond, journeys.last_stop[rows] + 1 - beyond)
        return marked(len(rows), owners[self._stops.point[stops] == at[owners]])

    def _would_have_seen(self, missing: _Steps) -> Mask:
        """The same kind of packet from the same flow settles it, and so does the kernel's word."""
        journeys = self._journeys
        in_flow, _ = self._count_like(missing, journeys.content.flow)
        has_reason = self._stops.handling.reason[journeys.last_stop[missing.journey]] != NONE
        seen: Mask = (in_flow > 0) | has_reason
        if not seen.all():
            seen[~seen] = self._seems_blocked(missing[~seen])
        return seen

    def _seems_blocked(self, missing: _Steps) -> Mask:
        """A flow that a point never saw may just be filtered out, but then it would be answered."""
        content = self._journeys.content
        in_service, missed = self._count_like(
            missing, np.minimum(content.src_port, content.dst_port)
        )
        is_usual = in_service >= _USUAL_SHARE * (in_service + missed)
        is_silent = find(content.flow[missing.journey] ^ 1, content.flow) == NONE
        blocked: Mask = is_silent & (
            is_usual | (self._seems_unfiltered(missing) & (in_service == 0))
        )
        return blocked

    def _count_like(self, missing: _Steps, classes: Array) -> tuple[Array, Array]:
        """Count the packets of each one's class and kind that took its step, and that missed it."""
        both = _Steps.joined([self._steps, missing])
        alike = hashed(classes, _kinds(self._journeys.content))[both.journey]
        groups, firsts = distinct_by_hash(alike, both.site * self._site_count + both.next_site)
        taken, wanted = groups[: len(self._steps)], groups[len(self._steps) :]
        return np.bincount(taken, minlength=len(firsts))[wanted], np.bincount(wanted)[wanted]

    def _seems_unfiltered(self, missing: _Steps) -> Mask:
        broad = np.array(
            [
                [name in seen and bool(seen & _HOUSEKEEPING - {name}) for name in PROTOCOL_NAMES]
                for seen in self._coverage.protocols
            ]
        )
        source = self._coverage.points.source_of[self._routes.capture_of_site[missing.next_site]]
        unfiltered: Mask = broad[source, self._journeys.content.protocol[missing.journey]]
        return unfiltered

    def _came_disguised(self, missing: _Steps) -> Mask:
        """Tell whether the site saw something of the flow, at the time, that nothing explains.

        That is a packet from nowhere or one that has grown, as rewriting and merging make them.
        """
        captured, content = self._captured, self._journeys.content
        lengths = self._packets.content.length[captured.packet]
        has_grown = (lengths > content.length[captured.journey]) & (captured.tcp_bytes == 0)
        is_awaiting = marked(self._site_count, missing.next_site)[self._site]
        odd = np.flatnonzero((self._is_entry | has_grown) & is_awaiting)
        starts, ends = self._awaited(missing.next_site, captured.stop[self._exits[missing.journey]])
        journey = np.concatenate([captured.journey[odd], missing.journey])
        groups, _ = distinct_by_hash(
            content.flow[journey], np.append(self._site[odd], missing.next_site)
        )
        times = np.append(self._stops.first_ts[captured.stop[odd]], ends + MILLISECOND)
        order = np.lexsort((times, groups))
        latest = np.empty(len(order), np.int64)
        latest[order] = running_max(groups[order], np.where(order < len(odd), times[order], NONE))
        return latest[len(odd) :] >= np.maximum(starts, 0)


def _kinds(content: Content) -> Array:
    """Tell apart the packets of a flow that common capture filters tell apart."""
    flags = content.flags & (SYN | FIN | RST)
    kinds: Array = (content.protocol * np.int32(256) + flags) * 2 + (content.length > 0)
    return kinds


def _clear_acknowledged(journeys: Journeys) -> None:
    """Data that was acknowledged without being sent again did arrive: the capture missed it."""
    outcome, content = journeys.conclusions.outcome, journeys.content
    is_tcp = (content.protocol == TCP) & ~journeys.doubtful_origin
    is_dropped = is_tcp & (outcome == Outcome.DROPPED) & (content.length > 0)
    if not is_dropped.any():
        return
    found = segments(content, np.flatnonzero(is_tcp))
    dropped = np.flatnonzero(is_dropped[found.rows])
    resent = has_mark(journeys.marks[found.rows], Mark.RESENT)
    acked = highest(found.stream ^ 1, found.acked, int(found.stream.max()) + 2)
    again = np.searchsorted(np.sort(found.start[resent]), found.end[dropped])
    again -= np.searchsorted(np.sort(found.end[resent]), found.start[dropped], "right")
    arrived = (acked[found.stream[dropped]] >= found.end[dropped]) & (again == 0)
    outcome[found.rows[dropped[arrived]]] = Outcome.UNKNOWN


def clear_answered(journeys: Journeys, requests: Int64s) -> None:
    """A datagram that was answered did arrive: the capture missed it."""
    outcome = journeys.conclusions.outcome
    outcome[requests[outcome[requests] == Outcome.DROPPED]] = Outcome.UNKNOWN
