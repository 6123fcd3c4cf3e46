"""Building journeys from all sources, one window of time after another."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.intervals import MILLISECOND
from tracekit.columns.parallel import made_ahead
from tracekit.columns.rows import NEVER, NONE, marked, run_numbers
from tracekit.correlate.identity import is_group, is_link_wide
from tracekit.correlate.traffic.drops import CaptureCoverage, DropClassifier
from tracekit.correlate.traffic.journeys import (
    Assembled,
    JourneyBatch,
    assemble,
    assemble_at_one_point,
)
from tracekit.correlate.traffic.kernel_path import EventReader, Events
from tracekit.correlate.traffic.lookalikes import LONGEST_HOP
from tracekit.correlate.traffic.matching import match, roots_at_one_point
from tracekit.correlate.traffic.nat import Translations
from tracekit.correlate.traffic.packets import PacketReader, Packets
from tracekit.correlate.traffic.points import Points, list_captures
from tracekit.correlate.traffic.routes import Routes
from tracekit.correlate.traffic.sightings import Sightings, Traced, Tracer, captured_sightings
from tracekit.correlate.traffic.windows import Stream, merged, window_ends
from tracekit.model.tables import Tables

# New packets and events in each window. Larger ones were no faster on a busy server's capture.
WINDOW_ROWS = 1 << 18
# At most this share of a window is left for the next, so that late sightings can join it.
_LOOKAHEAD_SHARE = 0.25
# At a lone point those are only fragments and copies, which follow at once.
_LONE_LOOKAHEAD_SHARE = 0.0625
# How long before its first sighting a packet may enter a kernel: a full queue of fq_codel's.
_EVENT_MARGIN = 100 * MILLISECOND


@dataclass(frozen=True)
class JourneyWindow:
    """The journeys that start before `end` and in no earlier window."""

    batch: JourneyBatch
    sightings: Sightings
    # Each sighting's `frame`, or `NONE`.
    frames: Int64s
    end: int


class JourneyBuilder:
    def __init__(self, tables: Tables) -> None:
        found = list_captures(tables)
        self._tables, self._protocols = tables, found.protocols
        self.points = Points(tables, found.sources, found.capture_points)
        self.packet_reader = PacketReader(tables, self.points)
        self.event_reader = EventReader(tables, self.points)
        self._translations = Translations(self.points)
        self._tracer = Tracer(self.points, self.event_reader.devices)
        self._next_id, self._latest_start = 1, -NEVER
        self._packets_left: list[Packets] = []
        self._events_left: list[Events] = []

    def windows(self) -> Iterator[JourneyWindow]:
        """Yield the windows that hold packets, in order."""
        for end, packets, events in made_ahead(self._read()):
            self._packets_left += packets
            self._events_left += events
            if any(map(len, self._packets_left)):
                yield self._follow(end)
            else:
                self._events_left.clear()

    def _read(self) -> Iterator[tuple[int, list[Packets], list[Events]]]:
        tables, sources = self._tables, list(enumerate(self.points.sources))
        packets = [
            Stream(tables, "packets", source.name, self.packet_reader.read(code))
            for code, source in sources
        ]
        events = [
            Stream(tables, "_net_events", source.name, self.event_reader.read(code))
            for code, source in sources
        ]
        samples = [stream.samples for stream in packets] + [stream.samples for stream in events]
        for end in window_ends(samples, WINDOW_ROWS) if self.points.capture_points else ():
            yield (
                end,
                [part for stream in packets for part in stream.until(end)],
                [part for stream in events for part in stream.until(end)],
            )

    def is_group(self) -> Mask:
        """Tell for each address whether it is a multicast or broadcast one."""
        return self.packet_reader.judge_addresses(is_group)

    def _follow(self, end: int) -> JourneyWindow:
        packets, events = merged(self._packets_left), None
        self._packets_left.clear()
        if any(map(len, self._events_left)):
            events = merged(self._events_left)
        self._events_left.clear()
        if len(self.points.capture_points) > 1:
            packets = self._translations.undo(packets)
        if is_lone := events is None and len(self.points.capture_points) == 1:
            roots = roots_at_one_point(packets, self.points)
            batch, seen = assemble_at_one_point(packets, roots, self._next_id, self.points)
        else:
            assembled, traced = self._assemble(packets, events, end)
            batch, seen = assembled.batch, assembled.sightings
        journeys = batch.journeys
        if journeys.ts[0] < self._latest_start:
            batch.start_no_earlier_than(self._latest_start)
        cut = _cut(packets, end, _LONE_LOOKAHEAD_SHARE if is_lone else _LOOKAHEAD_SHARE)
        count = int(np.searchsorted(journeys.ts, cut))
        self._next_id += count
        self._latest_start = int(journeys.ts[:count].max(initial=self._latest_start))
        sightings = seen[: np.searchsorted(seen.journey, count)]
        if end != NEVER:
            left = seen.packet[len(sightings) :]
            self._packets_left.append(packets[np.sort(left[left != NONE])])
            if events is not None:
                spent = marked(len(events), traced.used[assembled.row_of[traced.owner] < count])
                self._events_left.append(events[~spent & (events.ts >= cut - _EVENT_MARGIN)])
        frames = np.where(sightings.packet == NONE, NONE, packets.frame[sightings.packet])
        return JourneyWindow(batch.first(count), sightings, frames, cut)

    def _assemble(
        self, packets: Packets, events: Events | None, end: int
    ) -> tuple[Assembled, Traced]:
        points = self.points
        routes = Routes(packets, points)
        matches = match(packets, routes, points)
        journeys = run_numbers(matches.root == np.arange(len(packets)))[matches.root]
        traced = captured_sightings(packets, journeys, routes.ranks()[routes.site], points)
        if events is not None:
            traced = self._tracer.extend(traced.sightings, packets, routes.host_pair, events)
        assembled = assemble(packets, matches, traced, self._next_id, points)
        if len(assembled.batch.stops) > len(assembled.batch.journeys):
            link_wide = self.packet_reader.judge_addresses(is_link_wide)
            coverage = CaptureCoverage(points, self._protocols, link_wide, end)
            DropClassifier(assembled, packets, routes, coverage).judge()
        return assembled, traced


def _cut(packets: Packets, end: int, share: float) -> int:
    """Choose the time from which journeys wait for the next window."""
    if end == NEVER:
        return NEVER
    return max(end - LONGEST_HOP, int(packets.ts[int(len(packets) * (1 - share))]))
