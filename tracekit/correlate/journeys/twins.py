"""Finding each captured packet among the tracepoints, which hold no addresses.

A packet and its twin, the event for the same moment on the same device, agree in length and come
in the same order. The twin is logged second: usually by microseconds, sometimes by milliseconds.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.correlate.journeys.columns import MICROSECOND, NO_ROWS, NONE, SECOND, Rows, grouped
from tracekit.correlate.journeys.names import Names
from tracekit.correlate.journeys.packets import Packets
from tracekit.correlate.journeys.places import Places
from tracekit.correlate.journeys.queues import pair_in_order
from tracekit.correlate.journeys.tracepoints import Kind, Passages
from tracekit.model.arrays import Array, Int64s, Mask

_LONGEST_LAG = SECOND
# Covers a pcap's rounding to microseconds, and clocks that are stated to agree.
_LEAST_SLACK = 20 * MICROSECOND
_USUAL_LAG = 200 * MICROSECOND
# A pcap whose name is no device's is tried against this many devices, with this many packets.
_TRIED_DEVICES, _TRIED_PACKETS = 32, 2000


@dataclass(frozen=True)
class _Side(Rows):
    """The packets of a tap, or the sightings of a device."""

    row: Int64s
    ts: Int64s
    size: Array
    is_sent: Mask


class TwinFinder:
    """`device_of` maps a tap and a source of tracepoints to the tap's device there."""

    def __init__(self, places: Places, devices: Names) -> None:
        self._places, self._devices = places, devices
        self.device_of: dict[tuple[int, int], int] = {}

    def find(self, packets: Packets, lanes: Int64s, passages: Passages) -> tuple[Int64s, Int64s]:
        """Return rows of `packets`, and the row of each one's twin in `passages`."""
        events = passages.events
        found = [(NO_ROWS, NO_ROWS)]
        for source in np.unique(events.source).tolist():
            rows = np.flatnonzero(
                passages.is_sighting & (events.source == source) & (events.device != NONE)
            )
            logged = _Side(
                rows, events.ts[rows], events.size[rows], events.kind[rows] == Kind.TRANSMIT
            )
            for tap in self._taps_beside(source):
                captured = self._captured(packets, tap, source)
                if len(captured) and len(logged):
                    found.append(
                        self._find_at(tap, source, captured, lanes, logged, events.device[rows])
                    )
        packet_rows, twin_rows = zip(*found, strict=True)
        return np.concatenate(packet_rows), np.concatenate(twin_rows)

    def _taps_beside(self, source: int) -> list[int]:
        sources = self._places.sources
        place = sources[source].machine, sources[source].island
        return [
            code
            for code, tap in enumerate(self._places.taps)
            if (sources[tap.source].machine, sources[tap.source].island) == place
        ]

    def _slack(self, tap: int, source: int) -> int:
        return int(self._places.slack(self._places.taps[tap].source, source)) + _LEAST_SLACK

    def _captured(self, packets: Packets, tap: int, source: int) -> _Side:
        """Select the tap's packets from while the source recorded, dated early by the slack."""
        span, slack = self._places.sources[source], self._slack(tap, source)
        rows = np.flatnonzero(packets.tap == tap)
        times = packets.ts[rows] - slack
        is_sent = np.full(len(rows), self._places.taps[tap].direction == "out")
        captured = _Side(rows, times, packets.size[rows], is_sent)
        return captured[(times >= span.first_ts - 2 * slack) & (times <= span.last_ts)]

    def _find_at(
        self, tap: int, source: int, captured: _Side, lanes: Int64s, logged: _Side, devices: Array
    ) -> tuple[Int64s, Int64s]:
        interface, names = self._places.taps[tap].interface, self._devices.all
        directed = self._places.taps[tap].direction is not None
        if (tap, source) not in self.device_of:
            if interface in names and names.index(interface) in devices:
                self.device_of[tap, source] = names.index(interface)
            else:
                tried, slack = captured[:_TRIED_PACKETS], self._slack(tap, source)
                device = _likeliest_device(tried, directed, logged, devices, slack)
                if device is None:
                    return NO_ROWS, NO_ROWS
                self.device_of[tap, source] = device
        device = self.device_of[tap, source]
        logged = logged[devices == device]
        # Loopback logs each packet both ways, and is captured on receipt.
        if not directed and names[device] != "lo":
            captured.is_sent[:] = _mostly_sent(captured, lanes[captured.row], logged)
        ours, theirs = _pair(captured, logged, directed=True)
        return captured.row[ours], logged.row[theirs]


def _pair(captured: _Side, logged: _Side, directed: bool) -> tuple[Int64s, Int64s]:
    both = _Side.joined([captured, logged])
    groups, _ = grouped(both.size, both.is_sent & directed)
    pairs = pair_in_order(groups, both.ts, np.arange(len(both)) >= len(captured), _LONGEST_LAG)
    return pairs.earlier, pairs.later - len(captured)


def _mostly_sent(captured: _Side, lanes: Int64s, logged: _Side) -> Mask:
    """A plain pcap gives no direction, but a first pairing shows that of each lane."""
    ours, theirs = _pair(captured, logged, directed=False)
    votes = np.bincount(lanes[ours], logged.is_sent[theirs] - 0.5, int(lanes.max()) + 1)
    return votes[lanes] > 0


def _likeliest_device(
    captured: _Side, directed: bool, logged: _Side, devices: Array, slack: int
) -> int | None:
    """Neighbouring devices see the same packets, but only the right one keeps a steady lag."""
    near = (logged.ts >= captured.ts[0]) & (logged.ts <= captured.ts[-1] + slack + _USUAL_LAG)
    logged, devices = logged[near], devices[near]
    spreads = {}
    for device in np.argsort(-np.bincount(devices), kind="stable")[:_TRIED_DEVICES].tolist():
        candidate = logged[devices == device]
        ours, theirs = _pair(captured, candidate, directed)
        lags = candidate.ts[theirs] - captured.ts[ours]
        if 2 * np.count_nonzero(lags <= 2 * slack + _USUAL_LAG) > len(captured):
            spreads[device] = np.ptp(np.percentile(lags, (20, 80)))
    return min(spreads, key=lambda device: spreads[device], default=None)
