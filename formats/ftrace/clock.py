"""ftrace's clocks, and the corrections that a trace.dat asks its reader to make."""

from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.formats.ftrace import layouts, problems
from tracekit.formats.ftrace.header import Header
from tracekit.formats.ftrace.layouts import Option
from tracekit.formats.linux.recording import MAX_TIME
from tracekit.model.clocks import StatedClock
from tracekit.model.reading import Sink

_CLOCKS = {
    # perf's default clock is the scheduler's too. `global` only keeps it from running backwards.
    **dict.fromkeys(("local", "global", "perf"), StatedClock("perf")),
    "mono": StatedClock("monotonic"),
    "mono_raw": StatedClock("monotonic_raw"),
    "boot": StatedClock("boottime"),
    "tai": StatedClock("tai"),
    # Old files, and those of `trace-cmd split`, name no clock.
    "unstated": StatedClock("unknown"),
    # Jiffies, in the hundredths of a second that user space sees.
    "uptime": StatedClock("unknown", 1e7),
    # The time base of every POWER processor since POWER6 runs at 512 MHz.
    "ppc-tb": StatedClock("unknown", 1e9 / 512e6),
}
# `--date` writes a marker between two readings of the wall clock in µs, and keeps the closest pair.
_DATE_ERROR_NS = 50_000


def counter_clock(name: str, hz: float | None, sink: Sink) -> StatedClock:
    """Describe a clock whose rate only the user can know."""
    if hz and name != "counter":
        return StatedClock("tsc" if name == "x86-tsc" else "unknown", 1e9 / hz)
    sink.report(problems.RATE_UNKNOWN, clock=name)
    return StatedClock("unknown", rate_error_ppm=None)


class Corrections:
    """Makes times what `trace-cmd report` prints, but for `--date`, which the clock states."""

    def __init__(self, header: Header) -> None:
        self._date_us = header.number(Option.DATE)
        self._offset = max(-MAX_TIME, min(header.number(Option.OFFSET) or 0, MAX_TIME))
        scale = header.option(Option.TSC_TO_NS, layouts.TSC_TO_NS)
        self._scale = scale if scale and scale.multiplier and scale.shift <= 32 else None
        shift = header.option(Option.TIME_SHIFT, layouts.TIME_SHIFT)
        self._interpolates = bool(shift and shift.flags & layouts.TIME_SHIFT_INTERPOLATES)
        # For each CPU: the times of its readings, their offsets, and their scales.
        self._readings = {}
        fractions = iter(shift.fractions if shift else ())
        for cpu, own in enumerate(shift.cpus if shift else ()):
            scales = np.array([scale / 2 ** (next(fractions, 0) % 64) for scale in own.scales])
            times, first = np.unique(np.array(own.times, np.int64), return_index=True)
            if len(times):
                self._readings[cpu] = times, np.array(own.offsets, np.int64)[first], scales[first]

    def stated_clock(self, name: str, hz: float | None, sink: Sink) -> StatedClock:
        clock = StatedClock("unknown") if self._scale else _CLOCKS.get(name)
        clock = clock or counter_clock(name, hz, sink)
        if self._offset or self._readings:
            clock = replace(clock, kind="unknown")
        is_ns = clock.ns_per_tick == 1 and clock.rate_error_ppm is not None
        if self._date_us is not None and is_ns and abs(date := self._date_us * 1000) < MAX_TIME:
            clock = replace(clock, wall_minus_raw_ns=date, wall_error_ns=_DATE_ERROR_NS)
        return clock

    def apply(self, times: Int64s, cpu: int) -> Int64s:
        if not (self._readings or self._scale or self._offset):
            return times
        if cpu in self._readings:
            times = self._on_host(times, cpu)
        if self._scale:
            multiplier, shift = self._scale.multiplier, self._scale.shift
            # The product needs 96 bits, so each half of a time is multiplied alone.
            high, low = np.divmod(times.view(np.uint64), np.uint64(1 << 32))
            scaled = (high * multiplier << 32 - shift) + (low * multiplier >> shift)
            times = scaled.view(np.int64)
        return np.clip(times + self._offset, 0, MAX_TIME)

    def _on_host(self, times: Int64s, cpu: int) -> Int64s:
        """Move a guest's times by the two readings around each. The outer pairs reach on."""
        at, offsets, scales = self._readings[cpu]
        if len(at) == 1:
            return times + int(offsets[0])
        pair = np.clip(np.searchsorted(at, times, "right") - 1, 0, len(at) - 2)
        drift = times * (scales[pair] - 1)
        if self._interpolates:
            slopes = np.diff(offsets) / np.diff(at)
            drift += (times - at[pair]) * slopes[pair]
        moved: Int64s = np.rint(np.clip(drift, -MAX_TIME, MAX_TIME)).astype(np.int64)
        moved += times + offsets[pair]
        return moved
