"""How fast the TSC counts. The file does not say, but its switch records give it away."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.groups import rows_by_key
from tracekit.formats.sidefiles.xl import HostInfo
from tracekit.formats.xentrace import problems
from tracekit.formats.xentrace.decoding import Event
from tracekit.model.clocks import StatedClock
from tracekit.model.reading import Sink

# xenalyze's default, so that both tools are wrong alike. It always comes with a warning.
ASSUMED_HZ = 2.4e9

# More switches than this add little to the estimate.
MAX_SWITCHES = 1 << 17
# A line through fewer runs leaves no residual to bound its error with.
_FEWEST_RUNS = 3
# From Arm's slowest timers to well past the fastest x86.
_PLAUSIBLE_HZ = (1e6, 2e10)
# Xen's nanoseconds are steered by another oscillator, so they follow the TSC only so closely.
_STEERING_PPM = 1.0
# Xen measures the rate that it reports in a few dozen ms at boot.
_CALIBRATION_PPM = 100.0
# A hot switch path takes about this long from reading the clock to writing the record.
_LEAST_JITTER_NS = 500.0


@dataclass(frozen=True)
class Rate:
    hz: float
    error_ppm: float


class RateEstimator:
    """On one CPU, the cycles between two `sched_switch_out` records span the later one's `ran_ns`.

    The delay from reading the clock to writing a record varies, but does not add up. So the fit
    is of a line through each unbroken chain of runs, and its error falls with the chain's length.
    Xen steers each CPU's nanoseconds apart, and some wander, so the steadiest CPU decides.
    """

    def __init__(self, gap_starts: Int64s) -> None:
        self._gap_starts = gap_starts
        self._parts: list[Array] = []
        self._room = MAX_SWITCHES

    def add(self, event: Event) -> None:
        if self._room:
            columns = (event.cpus, event.times, event.fields["ran_ns"])
            self._parts.append(np.stack([column[: self._room] for column in columns], dtype="i8"))
            self._room -= self._parts[-1].shape[1]

    def estimate(self) -> Rate | None:
        if not self._parts:
            return None
        cpus, times, ran = np.concatenate(self._parts, axis=1)
        by_cpu = [rows for _, rows in rows_by_key(cpus) if len(rows) > _FEWEST_RUNS]
        rates = [self._rate_of(times[rows], ran[rows]) for rows in by_cpu]
        return min(filter(None, rates), key=lambda rate: rate.error_ppm, default=None)

    def _rate_of(self, times: Int64s, ran: Int64s) -> Rate | None:
        cycles, ns = np.diff(times).astype(float), ran[1:].astype(float)
        unbroken = np.diff(np.searchsorted(self._gap_starts, times)) == 0
        usable = unbroken & (times[:-1] >= 0) & (cycles > 0) & (ns > 0)
        if usable.any():
            usable[usable.copy()] = _consistent(cycles[usable], ns[usable])
        if np.count_nonzero(usable) < _FEWEST_RUNS:
            return None
        rate = _fit(cycles, ns, usable)
        return rate if _PLAUSIBLE_HZ[0] <= rate.hz <= _PLAUSIBLE_HZ[1] else None


def _consistent(cycles: Array, ns: Array) -> Mask:
    """Reject runs whose `ran_ns` wrapped, or that span records which are silently missing."""
    long = ns >= np.quantile(ns, 0.75, method="lower") if len(ns) > 8 * _FEWEST_RUNS else ns > 0
    misfit = np.abs(cycles / np.median(cycles[long] / ns[long]) - ns)
    # A missing record or a wrap is off by a whole run, far beyond 20 times the usual jitter or
    # the 0.1% by which the median rate can be wrong.
    tolerance = 20 * max(float(np.median(misfit)), _LEAST_JITTER_NS) + 1e-3 * ns
    consistent: Mask = misfit <= tolerance
    return consistent


def _fit(cycles: Array, ns: Array, usable: Mask) -> Rate:
    """Fit one slope to all chains. The bound holds even if every residual pulls the same way."""
    chains = np.append(0, np.cumsum(~usable))

    def centred(steps: Array) -> Array:
        totals = np.append(0, np.cumsum(steps * usable))
        offsets: Array = totals - (np.bincount(chains, totals) / np.bincount(chains))[chains]
        return offsets

    x, y = centred(ns), centred(cycles)
    spread = float(np.sum(x * x))
    per_ns = float(np.sum(x * y)) / spread
    jitter = np.maximum(np.abs(y / per_ns - x), _LEAST_JITTER_NS)
    return Rate(per_ns * 1e9, 1e6 * float(np.sum(np.abs(x) * jitter)) / spread + _STEERING_PPM)


def choose_clock(
    given_hz: float | None, info: HostInfo, estimate: Rate | None, sink: Sink
) -> StatedClock:
    """Take the rate from the user, else from `xl info`, else from the file, else assume one."""
    if given_hz:
        _disagreement_ppm(Rate(given_hz, 0.0), "--tsc-hz", estimate, sink)
        return StatedClock("tsc", 1e9 / given_hz)
    if info.tsc_hz:
        stated = Rate(info.tsc_hz, 1e6 * info.tsc_step_hz / info.tsc_hz)
        error_ppm = _disagreement_ppm(stated, "`xl info`", estimate, sink) or stated.error_ppm
        return StatedClock("tsc", 1e9 / stated.hz, error_ppm)
    if estimate:
        is_close = estimate.error_ppm <= _CALIBRATION_PPM
        problem = problems.RATE_ESTIMATED if is_close else problems.RATE_ROUGH
        sink.report(problem, hz=estimate.hz, ppm=estimate.error_ppm)
        return StatedClock("tsc", 1e9 / estimate.hz, estimate.error_ppm)
    sink.report(problems.RATE_ASSUMED, hz=ASSUMED_HZ)
    return StatedClock("tsc", 1e9 / ASSUMED_HZ, None)


def _disagreement_ppm(stated: Rate, origin: str, estimate: Rate | None, sink: Sink) -> float:
    """Return how far off a stated rate may be if the file contradicts it, and otherwise 0."""
    if estimate is None:
        return 0.0
    apart = 1e6 * abs(estimate.hz / stated.hz - 1)
    if apart <= stated.error_ppm + estimate.error_ppm:
        return 0.0
    if apart > stated.error_ppm + estimate.error_ppm + _CALIBRATION_PPM:
        sink.report(problems.RATE_CONTRADICTED, hz=stated.hz, origin=origin, estimate=estimate.hz)
    return apart + estimate.error_ppm
