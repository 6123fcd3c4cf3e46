"""What captures say about their own clocks. It counts only where nothing was measured."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracekit.correlate.clocks.case import Case, Clock
from tracekit.correlate.clocks.links import ROUNDING_NS, Line, Link

# These are slewed along with the wall clock, so one reading of both holds until it is stepped.
_SLEWED_WITH_WALL = ("wall", "monotonic", "boottime", "tai")
# NTP's largest slew, over the second or so from a reading to the first record.
_UNSLEWED_ERROR_NS = 500e3
# The kernel rounds its scale for the TSC, and Xen calibrates the rate by itself.
_TSC_ERROR_NS = 10e3
_POINTS = 256
_TRUST = 0.1


def tie_to_wall_clocks(case: Case) -> None:
    """Tie each clock that states its machine's wall time to that machine's best wall clock."""
    dated = [c for c in case.clocks.values() if c.wall_start is not None and c.name == c.source]
    dated.sort(key=lambda clock: (clock.stated.kind != "wall", not _is_slewed(clock)))
    for wall, clock in _untied_pairs(case, dated, dated):
        start = (clock.wall_start or 0) - (wall.wall_start or 0)
        error = (wall.stated.wall_error_ns or 0) + (clock.stated.wall_error_ns or 0)
        if _is_slewed(wall) and _is_slewed(clock):
            _tie(case, wall, clock, Line(0.0, start), error, clock.span)
        else:
            _tie(case, wall, clock, Line(0.0, start), error + _UNSLEWED_ERROR_NS, 0.0)


def tie_to_tsc(case: Case) -> None:
    """Tie a perf.data to its own machine's xentrace. A guest's TSC has an offset of its own."""
    counters = [clock for clock in case.clocks.values() if clock.stated.kind == "tsc"]
    scaled = [clock for clock in case.clocks.values() if clock.stated.tsc_ns_per_cycle]
    for counter, clock in _untied_pairs(case, counters, scaled):
        ns_per_cycle, zero = clock.stated.tsc_ns_per_cycle or 1, clock.stated.raw_at_tsc_zero or 0
        cycles = (clock.raw_first - zero) / ns_per_cycle - counter.raw_first
        tick = counter.stated.ns_per_tick
        line = Line(0.0, cycles * tick, tick / ns_per_cycle - 1)
        _tie(case, counter, clock, line, _TSC_ERROR_NS, clock.span)


def _is_slewed(clock: Clock) -> bool:
    return clock.stated.kind in _SLEWED_WITH_WALL


def _untied_pairs(
    case: Case, anchors: list[Clock], clocks: list[Clock]
) -> Iterator[tuple[Clock, Clock]]:
    """Pair each clock with the first anchor on its machine, unless they are tied already."""
    first = {case.machine_of(anchor): anchor for anchor in reversed(anchors)}
    for clock in clocks:
        anchor = first.get(case.machine_of(clock))
        if anchor and anchor is not clock and not _is_measured(case, clock, anchor):
            yield anchor, clock


def _is_measured(case: Case, clock: Clock, anchor: Clock) -> bool:
    """Twins across a step give no straight hint, but still know better than the files."""
    pair = {clock.name, anchor.name}
    has_twins = any({k.one, k.other} == pair for k in case.links if k.method == "twins")
    return has_twins or case.hint(clock, anchor) is not None


def _tie(case: Case, one: Clock, other: Clock, line: Line, error: float, span: float) -> None:
    times = np.linspace(0, span, _POINTS)
    error = max(error, ROUNDING_NS)
    starts, ends = line(times) - error, line(times) + error
    link = Link.within("stated", one.name, other.name, starts, ends, times)
    case.links.append(replace(link, trust=_TRUST))
