"""What captures say about their own clocks. It counts only where nothing was measured."""

from collections.abc import Iterator

import numpy as np

from tracekit.correlate.clocks.links import ROUNDING_NS, Line, Link
from tracekit.correlate.clocks.state import Clock, SyncState

# These are slewed along with the wall clock, so one reading of both holds until it is stepped.
_SLEWED_WITH_WALL = ("wall", "monotonic", "boottime", "tai")
# NTP's largest slew, over the second or so from a reading to the first record.
_UNSLEWED_ERROR_NS = 500e3
# Chosen. The kernel rounds its scale for the TSC, and Xen calibrates the rate by itself.
_TSC_ERROR_NS = 10e3
# As many as a clock may have knots, so that a statement holds along all of it.
_POINTS = 256


def tie_to_wall_clocks(state: SyncState) -> None:
    """Tie each clock that states its machine's wall time to that machine's best wall clock."""
    dated = [c for c in state.clocks.values() if c.wall_start is not None and c.name == c.source]
    dated.sort(key=lambda c: (c.stated.kind != "wall", c.stated.kind not in _SLEWED_WITH_WALL))
    for wall, clock in _untied_pairs(state, dated, dated):
        line = Line(0.0, (clock.wall_start or 0) - (wall.wall_start or 0))
        error = (wall.stated.wall_error_ns or 0) + (clock.stated.wall_error_ns or 0)
        if wall.stated.kind in _SLEWED_WITH_WALL and clock.stated.kind in _SLEWED_WITH_WALL:
            # Only the wall clock is set back. Half the time until then keeps clear of its step.
            until = wall.set_back.last - (clock.wall_start or 0) if wall.set_back else np.inf
            _tie(state, wall, clock, line, error, np.clip(until / 2, 0, clock.duration))
        else:
            _tie(state, wall, clock, line, error + _UNSLEWED_ERROR_NS, 0.0)


def tie_to_tsc(state: SyncState) -> None:
    """Tie a perf.data to its own machine's xentrace. A guest's TSC has an offset of its own."""
    counters = [clock for clock in state.clocks.values() if clock.stated.kind == "tsc"]
    scaled = [clock for clock in state.clocks.values() if clock.stated.tsc_ns_per_cycle]
    for counter, clock in _untied_pairs(state, counters, scaled):
        ns_per_cycle, zero = clock.stated.tsc_ns_per_cycle or 1, clock.stated.raw_at_tsc_zero or 0
        cycles = (clock.raw_first - zero) / ns_per_cycle - counter.raw_first
        tick = counter.stated.ns_per_tick
        line = Line(0.0, cycles * tick, tick / ns_per_cycle - 1)
        _tie(state, counter, clock, line, _TSC_ERROR_NS, clock.duration)


def _untied_pairs(
    state: SyncState, anchors: list[Clock], clocks: list[Clock]
) -> Iterator[tuple[Clock, Clock]]:
    """Pair each clock with the first anchor on its machine, unless they are tied already."""
    first = {state.machine_of(anchor): anchor for anchor in reversed(anchors)}
    for clock in clocks:
        if (anchor := first.get(state.machine_of(clock), clock)) is clock:
            continue
        # Tracepoints across a step give no straight estimate, but still know better than the files.
        if not (clock.name in state.tracers.get(anchor.name, ()) or state.estimate(clock, anchor)):
            yield anchor, clock


def _tie(state: SyncState, a: Clock, b: Clock, line: Line, error: float, duration: float) -> None:
    times, error = np.linspace(0, duration, _POINTS), max(error, ROUNDING_NS)
    state.links.append(Link.along("stated", a.name, b.name, line, error, times))
    state.as_stated.add(b.name)
