"""What a file says about the clock of its times."""

from dataclasses import replace

from tracekit.formats.perf.metadata import Metadata
from tracekit.formats.perf.problems import MAX_TIME
from tracekit.model.clocks import WALL_CLOCK, ClockKind, StatedClock

_KINDS: dict[int, ClockKind] = {
    0: "wall",
    1: "monotonic",
    4: "monotonic_raw",
    7: "boottime",
    11: "tai",
}
# perf reads the wall clock in whole microseconds, and the other clock in a separate call.
_CLOCK_DATA_ERROR_NS = 10_000


def stated_clock(metadata: Metadata) -> StatedClock:
    first = metadata.events[0]
    if not first.flags["use_clockid"]:
        return _with_tsc(StatedClock("perf"), metadata)
    clock = StatedClock(_KINDS.get(first.clockid, "perf"))
    if clock.kind == "wall":
        return WALL_CLOCK
    pair = metadata.clock_data
    if pair and 0 < pair.wall_ns < MAX_TIME and 0 <= pair.clock_ns < MAX_TIME:
        offset = pair.wall_ns - pair.clock_ns
        return replace(clock, wall_minus_raw_ns=offset, wall_error_ns=_CLOCK_DATA_ERROR_NS)
    return clock


def _with_tsc(clock: StatedClock, metadata: Metadata) -> StatedClock:
    """The TIME_CONV record describes perf's own clock only, and is all zeros if it cannot."""
    relation = metadata.time_conv
    if not relation or not relation.multiplier or relation.shift >= 64:
        return clock
    if relation.extension and (not relation.extension.has_zero or relation.extension.wraps):
        return clock
    ns_per_cycle = relation.multiplier / (1 << relation.shift)
    return replace(clock, tsc_ns_per_cycle=ns_per_cycle, raw_at_tsc_zero=relation.zero)
