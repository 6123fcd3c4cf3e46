"""Following all packets, a window of time after another."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.intervals import MILLISECOND
from tracekit.columns.parallel import made_ahead
from tracekit.columns.rows import NEVER, NONE, marked, run_numbers
from tracekit.correlate.traffic.assembly import Assembled, Followed, assemble
from tracekit.correlate.traffic.clusters import LONGEST_HOP
from tracekit.correlate.traffic.drops import Judge, Knowledge
from tracekit.correlate.traffic.matching import match
from tracekit.correlate.traffic.packets import PacketReader, Packets
from tracekit.correlate.traffic.places import Places
from tracekit.correlate.traffic.retransmissions import Retransmissions
from tracekit.correlate.traffic.routes import Routes
from tracekit.correlate.traffic.sightings import Sightings, Traced, Tracer, captured_sightings
from tracekit.correlate.traffic.survey import survey
from tracekit.correlate.traffic.tracepoints import EventReader, Events
from tracekit.correlate.traffic.translation import Translations
from tracekit.correlate.traffic.windows import Stream, merged, window_ends
from tracekit.model.tables import Tables

# New packets and events in each window.
WINDOW_ROWS = 1 << 18
# At most this share of a window is left for the next, so that late sightings can join it.
_LOOKAHEAD_SHARE = 0.25
# A passage starts no longer than this before its first sighting, as a rule.
_EVENT_MARGIN = 100 * MILLISECOND

_LINK_WIDE = re.compile(r"ff.[12]:|224\.0\.0\.|.*\.255$")
_GROUP = re.compile(r"ff..:|2(2[4-9]|3\d|55)\.")


@dataclass(frozen=True)
class Window:
    """The journeys that start before `end` and in no earlier window."""

    followed: Followed
    sightings: Sightings
    # Each sighting's `frame`, or `NONE`.
    frames: Int64s
    end: int


class Follower:
    def __init__(self, tables: Tables) -> None:
        found = survey(tables)
        self._tables, self._protocols = tables, found.protocols
        self.places = Places(tables, found.sources, found.taps)
        self.packet_reader = PacketReader(tables, self.places)
        self.event_reader = EventReader(tables, self.places)
        self._translations = Translations(self.places)
        self._tracer = Tracer(self.places, self.event_reader.devices)
        self._retransmissions = Retransmissions()
        self._next_id, self._latest_start = 1, -NEVER
        self._packets_left: list[Packets] = []
        self._events_left: list[Events] = []

    def windows(self) -> Iterator[Window]:
        """Yield the windows that hold packets, in order."""
        for end, packets, events in made_ahead(self._read()):
            self._packets_left += packets
            self._events_left += events
            if any(map(len, self._packets_left)):
                yield self._follow(end)
            else:
                self._events_left.clear()

    def _read(self) -> Iterator[tuple[int, list[Packets], list[Events]]]:
        tables, sources = self._tables, list(enumerate(self.places.sources))
        packets = [
            Stream(tables, "packets", source.name, self.packet_reader.read(code))
            for code, source in sources
        ]
        events = [
            Stream(tables, "_net_events", source.name, self.event_reader.read(code))
            for code, source in sources
        ]
        samples = [stream.samples for stream in packets] + [stream.samples for stream in events]
        for end in window_ends(samples, WINDOW_ROWS) if self.places.taps else ():
            yield (
                end,
                [part for stream in packets for part in stream.until(end)],
                [part for stream in events for part in stream.until(end)],
            )

    def is_group(self) -> Mask:
        """Tell for each address whether it is a multicast or broadcast one."""
        return self.packet_reader.addresses.matching(_GROUP)

    def _follow(self, end: int) -> Window:
        packets, events = merged(self._packets_left), None
        self._packets_left.clear()
        if any(map(len, self._events_left)):
            events = merged(self._events_left)
        self._events_left.clear()
        if len(self.places.taps) > 1:
            packets = self._translations.undo(packets)
        assembled, traced = self._assemble(packets, events, end)
        journeys = assembled.followed.journeys
        if journeys.ts[0] < self._latest_start:
            assembled.followed.start_no_earlier_than(self._latest_start)
        cut = self._cut(packets, end)
        count = int(np.searchsorted(journeys.ts, cut))
        self._retransmissions.mark(journeys, count)
        self._next_id += count
        self._latest_start = int(journeys.ts[:count].max(initial=self._latest_start))
        sightings = assembled.sightings[: np.searchsorted(assembled.sightings.journey, count)]
        if end != NEVER:
            left = assembled.sightings.packet[len(sightings) :]
            self._packets_left.append(packets[np.sort(left[left != NONE])])
            if events is not None:
                spent = marked(len(events), traced.used[assembled.row_of[traced.owner] < count])
                self._events_left.append(events[~spent & (events.ts >= cut - _EVENT_MARGIN)])
        frames = np.where(sightings.packet == NONE, NONE, packets.frame[sightings.packet])
        return Window(assembled.followed.first(count), sightings, frames, cut)

    def _assemble(
        self, packets: Packets, events: Events | None, end: int
    ) -> tuple[Assembled, Traced]:
        places = self.places
        routes = Routes(packets, places)
        matches = match(packets, routes, places)
        journeys = run_numbers(matches.root == np.arange(len(packets)))[matches.root]
        traced = captured_sightings(packets, journeys, routes.ranks()[routes.site], places)
        if events is not None:
            traced = self._tracer.extend(traced.sightings, packets, routes.lane, events)
        assembled = assemble(packets, matches, traced, self._next_id, places)
        if len(assembled.followed.stops) > len(assembled.followed.journeys):
            link_wide = self.packet_reader.addresses.matching(_LINK_WIDE)
            knowledge = Knowledge(places, self._protocols, link_wide, end)
            Judge(assembled, packets, routes, knowledge).judge()
        return assembled, traced

    def _cut(self, packets: Packets, end: int) -> int:
        """Choose the time from which journeys wait for the next window."""
        if end == NEVER:
            return NEVER
        first_left = int(len(packets) * (1 - _LOOKAHEAD_SHARE))
        return max(end - LONGEST_HOP, int(packets.ts[first_left]))
