"""Putting each packet's time on the trace's own clock, by snapshots that read several at once."""

from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace import perfetto_trace_pb2 as proto

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.groups import RunningSums
from tracekit.columns.intervals import FOREVER, History
from tracekit.columns.rows import NONE
from tracekit.formats.perfetto.state import Entries, Places
from tracekit.model.clocks import WALL_CLOCK, ClockKind, StatedClock
from tracekit.text import EARLIEST_UNIX_NS

# These ids mean something only on the sequence that defines them.
_OF_SEQUENCE = range(64, 128)
_KINDS: dict[int, ClockKind] = {
    proto.BUILTIN_CLOCK_MONOTONIC: "monotonic",
    proto.BUILTIN_CLOCK_MONOTONIC_RAW: "monotonic_raw",
    proto.BUILTIN_CLOCK_BOOTTIME: "boottime",
}
# A snapshot reads its clocks one after the other, in about this long.
_SNAPSHOT_NS = 1000


class Clocks:
    """Give `convert` every packet that has a time, in order: an incremental clock sums them."""

    def __init__(self, snapshots: list[tuple[Places, Any]]) -> None:
        self._scoped, self._sums = Entries(), RunningSums()
        # For each entry: its unit in ns, whether it is incremental, its reading, and the shared
        # clock that it leads to, with the difference. The last row is for no entry.
        scoped: list[tuple[int, ...]] = []
        readings: list[dict[int, int]] = []
        for place, snapshot in snapshots:
            ns = {c.clock_id: c.timestamp * (c.unit_multiplier_ns or 1) for c in snapshot.clocks}
            if max(ns.values(), default=FOREVER) >= FOREVER:
                continue
            shared = {clock: time for clock, time in ns.items() if clock not in _OF_SEQUENCE}
            readings.append(shared)
            for clock in snapshot.clocks:
                if clock.clock_id in _OF_SEQUENCE and shared:
                    target, unit = next(iter(shared)), min(clock.unit_multiplier_ns or 1, FOREVER)
                    difference = shared[target] - ns[clock.clock_id]
                    scoped.append((unit, clock.is_incremental, clock.timestamp, target, difference))
                    self._scoped.add(place, clock.clock_id)
        self._entries = np.array([*scoped, (1, False, 0, NONE, 0)], np.int64).T

        named = [s.primary_trace_clock for _, s in snapshots if s.primary_trace_clock]
        read = [clock for reading in readings for clock in reading]
        usual = [proto.BUILTIN_CLOCK_BOOTTIME] if proto.BUILTIN_CLOCK_BOOTTIME in read else read
        # With no snapshot, the first packet that names a clock decides.
        self._own: int = next(iter([*named, *usual]), 0)
        offsets = _offsets(readings, self._own)
        self._wall = next((o[2] for o in offsets if o[0] == proto.BUILTIN_CLOCK_REALTIME), None)
        clocks, times, differences = np.array(offsets, np.int64).reshape(-1, 3).T
        self._differences = np.append(differences, 0)
        self._offsets = History(clocks, times, np.arange(len(offsets)))
        self._latest = 0

    def convert(self, places: Places, clocks: Int64s, times: Int64s) -> tuple[Int64s, Mask]:
        """Return the times, and which of them are known. Clock 0 is the trace's own."""
        is_scoped = (clocks >= _OF_SEQUENCE.start) & (clocks < _OF_SEQUENCE.stop)
        if is_scoped.any():
            entries = np.where(is_scoped, self._scoped.at(places, clocks), NONE)
            unit, is_incremental, reading, target, difference = self._entries[:, entries]
            summed = reading + self._sums.add(entries, times * is_incremental)
            times = np.where(is_incremental, summed, times) * unit + difference
            clocks = np.where(is_scoped, target, clocks)
        self._own = self._own or next(iter(clocks[clocks > 0][:1].tolist()), 0)
        is_own = (clocks == 0) | (clocks == self._own)
        offsets = np.where(is_own, NONE, self._offsets.at(clocks, times))
        times, known = times + self._differences[offsets], is_own | (offsets != NONE)
        self._latest = max(self._latest, int(times[known].max(initial=0)))
        return times, known

    def stated(self) -> StatedClock:
        if self._latest > EARLIEST_UNIX_NS:
            return WALL_CLOCK
        if self._wall is None:
            # Writers name BOOTTIME, or nothing, whatever they count from.
            return StatedClock(
                "monotonic" if self._own == proto.BUILTIN_CLOCK_MONOTONIC else "unknown"
            )
        kind = _KINDS.get(self._own, "unknown")
        return StatedClock(kind, wall_minus_raw_ns=-self._wall, wall_error_ns=_SNAPSHOT_NS)


def _offsets(readings: list[dict[int, int]], own: int) -> list[tuple[int, int, int]]:
    """List each clock, a time on it, and what to add from then on to get the trace's own.

    A snapshot without that clock counts if it has another that an earlier round has tied to it.
    """
    first, offsets = {own: 0}, []
    while tied := [reading for reading in readings if reading.keys() & first.keys()]:
        readings = [reading for reading in readings if not reading.keys() & first.keys()]
        for reading in tied:
            through = own if own in reading else next(iter(reading.keys() & first.keys()))
            now = max(-FOREVER, min(reading[through] + first[through], FOREVER))
            for clock, time in reading.items():
                if clock not in first:
                    first[clock] = now - time
                    offsets.append((clock, -FOREVER, now - time))
                elif clock != through:
                    offsets.append((clock, time, now - time))
    return offsets
