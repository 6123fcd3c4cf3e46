"""Finding each captured packet among the tracepoints, which hold no addresses.

A packet and the tracepoint for the same moment on the same device agree in length and come in
the same order. The tracepoint is logged second: usually by microseconds, at times by milliseconds.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import distinct_by_hash
from tracekit.columns.intervals import MICROSECOND, SECOND
from tracekit.columns.rows import NO_ROWS, NONE, Rows
from tracekit.columns.strings import Names
from tracekit.correlate.traffic.kernel_path import EventKind, Events, Passages
from tracekit.correlate.traffic.packets import Packets
from tracekit.correlate.traffic.points import Points
from tracekit.correlate.traffic.queues import pair_in_order

# A vCPU that loses its CPU between the two can be away for many time slices.
_LONGEST_LAG = SECOND
# Covers a pcap's rounding to microseconds, and clocks that are stated to agree.
_LEAST_SLACK = 20 * MICROSECOND
# Most lags in the Xen recordings are shorter.
_USUAL_LAG = 200 * MICROSECOND
# How long a packet may wait in the backlog before it is captured: a softirq's budget of 2 ms.
_LONGEST_LEAD = 2000 * MICROSECOND
# A packet this long before the first tracepoint may still have a tracepoint.
_EDGE_LAG = 5000 * MICROSECOND
# A pcap whose name is no device's is tried against this many devices, with this many packets.
_TRIED_DEVICES, _TRIED_PACKETS = 32, 2000
# Devices on one path have the same packets, but for the few at the edges of the captures.
_LEAST_SHARE_OF_BEST = 0.9


@dataclass(frozen=True)
class TracepointMatches(Rows):
    """Rows of the packets, and of the passages.

    `side` is 0 on the captured device. In a guest, it is 1 after the capture and -1 before it.
    """

    packet: Int64s
    event: Int64s
    side: Int64s


@dataclass(frozen=True)
class _Side(Rows):
    """The packets of a capture point, or the sightings of a kernel."""

    row: Int64s
    ts: Int64s
    size: Array
    is_sent: Mask
    # A packet's host pair, or an event's device.
    group: Array


class TracepointMatcher:
    """`device_of` maps a point and a source of tracepoints to the point's device there."""

    def __init__(self, points: Points, devices: Names) -> None:
        self._points, self._devices = points, devices
        self.device_of: dict[tuple[int, int], int] = {}

    def find(self, packets: Packets, host_pairs: Int64s, passages: Passages) -> TracepointMatches:
        events, found = passages.events, [TracepointMatches(NO_ROWS, NO_ROWS, NO_ROWS)]
        is_sent = events.kind == EventKind.TRANSMIT
        every = _Side(np.arange(len(events)), events.ts, events.size, is_sent, events.device)
        every = every[passages.is_sighting & (events.device != NONE) & ~_left_backlog(events)]
        for source in np.unique(events.source[every.row]).tolist():
            logged, own = (
                every[events.source[every.row] == source],
                self._points.captures_in(source),
            )
            find_at = self._find_at if own else self._find_in_guest
            for capture_point in own or self._points.backend_captures_of(source):
                if len(captured := self._captured(packets, host_pairs, capture_point, source)):
                    found.extend(find_at(capture_point, source, captured, logged))
        return TracepointMatches.joined(found)

    def _slack(self, capture_point: int, source: int) -> int:
        return (
            int(self._points.slack(self._points.capture_points[capture_point].source, source))
            + _LEAST_SLACK
        )

    def _captured(
        self, packets: Packets, host_pairs: Int64s, capture_point: int, source: int
    ) -> _Side:
        """Select the capture point's packets from while the source recorded."""
        span, margin = self._points.sources[source], self._slack(capture_point, source) + _EDGE_LAG
        during = (packets.ts >= span.first_ts - margin) & (packets.ts <= span.last_ts + margin)
        rows = np.flatnonzero(during & (packets.capture_point == capture_point))
        is_sent = np.full(len(rows), self._points.capture_points[capture_point].direction == "out")
        return _Side(rows, packets.ts[rows], packets.size[rows], is_sent, host_pairs[rows])

    def _find_at(
        self, capture_point: int, source: int, captured: _Side, logged: _Side
    ) -> Iterator[TracepointMatches]:
        interface, names = self._points.capture_points[capture_point].interface, self._devices.all
        directed, slack = (
            self._points.capture_points[capture_point].direction is not None,
            self._slack(capture_point, source),
        )
        device = self.device_of.get((capture_point, source))
        if device is None and interface in names and names.index(interface) in logged.group:
            device = names.index(interface)
        if device is None:
            device = _likeliest_device(captured[:_TRIED_PACKETS], logged, slack, directed)
        if device is None:
            return
        self.device_of[capture_point, source] = device
        point = self._points.all[self._points.point_of[capture_point]]
        self._points.devices[point.point] = names[device]
        logged = logged[logged.group == device]
        # A plain pcap gives no direction, but a first pairing shows that of each host pair.
        # Loopback logs each packet both ways, and is captured on receipt.
        if not directed and names[device] != "lo":
            ours, theirs = _pair(captured, logged, slack, directed=False)
            captured = _directed(captured, ours, logged.is_sent[theirs])
        ours, theirs = _pair_on_device(captured, logged, slack, directed=True)
        yield TracepointMatches(captured.row[ours], logged.row[theirs], np.zeros_like(ours))

    def _find_in_guest(
        self, capture_point: int, source: int, captured: _Side, logged: _Side
    ) -> Iterator[TracepointMatches]:
        """A guest without a pcap receives what its backend sends, in order, and the reverse."""
        number = self._points.capture_points[capture_point].interface.rpartition(".")[2]
        frontends = f"eth{number}", f"enX{number}"
        wanted = [code for code, name in enumerate(self._devices.all) if name in frontends]
        logged, slack = logged[np.isin(logged.group, wanted)], self._slack(capture_point, source)
        received, sent = logged[~logged.is_sent], logged[logged.is_sent]
        if self._points.capture_points[capture_point].direction is None:
            into = _pair(captured, received, slack, directed=False)[0]
            out_of = _pair(sent, captured, slack, directed=False)[1]
            votes = np.arange(len(into) + len(out_of)) < len(into)
            captured = _directed(captured, np.append(into, out_of), votes)
        inward, outward = captured[captured.is_sent], captured[~captured.is_sent]
        ours, theirs = _pair(inward, received, slack, directed=False)
        yield TracepointMatches(inward.row[ours], received.row[theirs], np.ones_like(ours))
        theirs, ours = _pair(sent, outward, slack, directed=False)
        yield TracepointMatches(outward.row[ours], sent.row[theirs], -np.ones_like(ours))


def _left_backlog(events: Events) -> Mask:
    """On a device with a backlog, entering the stack comes too late to stand in for the capture."""
    device, _ = distinct_by_hash(events.source, events.device)
    is_receive = events.kind == EventKind.RECEIVE
    queued = np.bincount(device, events.kind == EventKind.BACKLOG)
    has_backlog = 2 * queued > np.bincount(device, is_receive)
    late: Mask = is_receive & has_backlog[device]
    return late


def _pair(first: _Side, then: _Side, slack: int, directed: bool) -> tuple[Int64s, Int64s]:
    """Return the rows of `first`, and those of `then`, that are one packet."""
    both = _Side.joined([replace(first, ts=first.ts - slack), then])
    groups, _ = distinct_by_hash(both.size, both.is_sent & directed)
    pairs = pair_in_order(groups, both.ts, np.arange(len(both)) >= len(first), _LONGEST_LAG)
    return pairs.earlier, pairs.later - len(first)


def _pair_on_device(
    captured: _Side, logged: _Side, slack: int, directed: bool
) -> tuple[Int64s, Int64s]:
    """Pair with the tracepoints logged second or, if that fits more packets, also a little before.

    A kernel that does not stamp packets as they arrive does so in the capture, after `netif_rx`.
    One tracepoint that is too early would then shift all later pairs of its size.
    """

    def prompt(pairs: tuple[Int64s, Int64s]) -> int:
        lags = logged.ts[pairs[1]] - captured.ts[pairs[0]]
        return int(np.count_nonzero(abs(lags) <= slack + _USUAL_LAG))

    pairs = _pair(captured, logged, slack, directed)
    if prompt(pairs) == len(pairs[0]):
        return pairs
    return max(pairs, _pair(captured, logged, slack + _LONGEST_LEAD, directed), key=prompt)


def _directed(captured: _Side, rows: Int64s, seems_sent: Mask) -> _Side:
    """Give each host pair the direction that most of its packets in `rows` seem to have."""
    votes = np.bincount(captured.group[rows], seems_sent - 0.5, int(captured.group.max()) + 1)
    return replace(captured, is_sent=votes[captured.group] > 0)


def _likeliest_device(captured: _Side, logged: _Side, slack: int, directed: bool) -> int | None:
    """Neighbouring devices see the same packets, but only the right one keeps a steady lag."""
    longest = slack + _USUAL_LAG
    logged = logged[
        (logged.ts >= captured.ts[0] - slack) & (logged.ts <= captured.ts[-1] + longest)
    ]
    spreads, shares = {}, {}
    for device in np.argsort(-np.bincount(logged.group), kind="stable")[:_TRIED_DEVICES].tolist():
        candidate = logged[logged.group == device]
        ours, theirs = _pair_on_device(captured, candidate, slack, directed)
        lags = candidate.ts[theirs] - captured.ts[ours]
        if 2 * np.count_nonzero(lags <= longest) > len(captured):
            spreads[device] = np.ptp(np.percentile(lags, (20, 80))), abs(np.median(lags))
            is_alike = candidate.is_sent == captured.is_sent[0]
            shares[device] = len(ours) / np.count_nonzero(is_alike) if directed else 1
    # Every container's device is called eth0, so that name has these packets among many others.
    least = _LEAST_SHARE_OF_BEST * max(shares.values(), default=0)
    return min((d for d in spreads if shares[d] >= least), key=spreads.__getitem__, default=None)
