"""Finding where events fit between gaps, and whether they fit anywhere else as well.

Schedules and traffic are periodic, so a good fit proves little. A fit is believed only if every
other offset is clearly worse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracekit.correlate.clocks.links import Line
from tracekit.correlate.clocks.search.gaps import Events, Gaps, Scanner
from tracekit.correlate.clocks.search.grid import Fit, Region, refine
from tracekit.correlate.clocks.state import Estimate

# A probe is a short run of events. Over one, a drift of half a step moves its ends by half a bin,
# and two steps either way reach the largest drift.
_PROBE_BINS = 4096
_DRIFT_STEP, _DRIFT_ROUNDS = 2 / _PROBE_BINS, ((0,), (-1, 1, -2, 2))
# Budgets: probes, the bins that all their scans may have, and the peaks that are refined.
_FEWEST_PROBES, _MOST_PROBES, _SCANNED_BINS = 3, 32, 1 << 20
_SEEDS_PER_ROUND, _RIVALS = 2, 3
# Rounding the events and the gaps to bins moves a peak by less than this.
_REACH_BINS = 4
# Chosen. A clock is taken to run straight for this long, or for a budget of events.
_STRETCH_NS, _STRETCH_EVENTS = 20e9, 1 << 15
# Chosen: how far an estimate is off beyond its error. Quartz is commonly within 100 ppm.
_ESTIMATE_SLACK_NS, _USUAL_DRIFT = 50e3, 100e-6
# The independent misses that a fit must avoid. Luck avoids n with odds of about e**-n, and a search
# has thousands of tries where an estimate has one.
_SEARCHED_WEIGHT, _PREDICTED_WEIGHT = 12, 3
# Chosen. All idle machines look alike, as at a capture's edges, so a fit must cover a share of the
# shorter capture, or some seconds. One that covers less than the last share is partial.
_SMALLEST_OVERLAP, _AMPLE_OVERLAP_NS, _WHOLE_OVERLAP = 0.2, 3e9, 0.85
# Chosen. A fit with only this many more misses than the best, and three deviations, is as good.
_CHANCE_MISSES = 4


@dataclass(frozen=True)
class Acceptance:
    """What a fit must reach to be believed: a miss ratio of at most `worst_ratio`, and no rival.

    Every other fit's must exceed `lead` times its own, plus `clearance`, by more than chance.
    """

    worst_ratio: float
    lead: float
    clearance: float = 0.0


@dataclass(frozen=True)
class SearchResult:
    """The best fit, if there is one, and the `rivals` that fit about as well."""

    fit: Fit | None = None
    rivals: Sequence[Fit] = ()
    # The share of the shorter capture that the fit covers.
    overlap: float = 1.0

    @property
    def sole_fit(self) -> Fit | None:
        return None if self.rivals else self.fit

    @property
    def is_partial(self) -> bool:
        return self.overlap < _WHOLE_OVERLAP

    def agrees_with(self, estimate: Estimate) -> bool:
        if self.fit is None or self.rivals:
            return False
        middle = float(np.median(self.fit.events.times))
        return bool(abs(self.fit.line.at(middle) - estimate.line.at(middle)) <= _reach_of(estimate))


def confirm(events: Events, gaps: Gaps, estimate: Estimate, limits: Acceptance) -> Fit | None:
    """Fit the events where other evidence says that they are."""
    fit = _fit_near(events, gaps, estimate, limits.worst_ratio)
    is_good = fit and fit.miss_ratio <= limits.worst_ratio and fit.weight >= _PREDICTED_WEIGHT
    return fit if is_good else None


def _reach_of(estimate: Estimate) -> float:
    return 2 * estimate.error + _ESTIMATE_SLACK_NS


def _fit_near(events: Events, gaps: Gaps, estimate: Estimate, give_up: float) -> Fit | None:
    back = estimate.line.inverse()
    events = events.between(back.at(gaps.first), back.at(gaps.last))
    if not len(events):
        return None
    pivot = float(events.times[len(events) // 2])
    events = _stretch(events, pivot)
    region = Region(estimate.line.about(pivot), _reach_of(estimate), _USUAL_DRIFT)
    return refine(events, gaps, region, region.offset_range * 4 / _USUAL_DRIFT, give_up)


def search(events: Events, gaps: Gaps, limits: Acceptance) -> SearchResult:
    """Try every offset, and drifts of up to 1200 ppm."""
    if len(events) < _SEARCHED_WEIGHT or len(gaps) < _SEARCHED_WEIGHT:
        return SearchResult()
    scanner, result = Scanner(events, gaps), SearchResult()
    fits: list[Fit] = []
    for seed in _seeds(scanner, gaps):
        stretch = _stretch(events, seed.pivot)
        region = Region(seed, _REACH_BINS * scanner.bin, _DRIFT_STEP)
        rough = refine(stretch, gaps, region, _PROBE_BINS * scanner.bin / 2, limits.worst_ratio)
        # Even the wrong period of a schedule gives the right drift.
        is_promising = rough.miss_ratio < (1 + limits.worst_ratio) / 2
        known = (fit for fit in fits if fit.misses <= rough.misses)
        if is_promising and not any(_is_same_place(rough, fit) for fit in known):
            fits += [rough, *_alike(rough, stretch, gaps, scanner, limits)]
            result = _compare(fits, limits, stretch, gaps)
            if result.fit and not (result.rivals and result.fit.misses):
                break
    if result.fit and result.is_partial and not result.rivals:
        # A periodic schedule fits again one period on, with too little overlap to have been tried.
        stretch = _stretch(events, result.fit.line.pivot)
        fits += _alike(result.fit, stretch, gaps, scanner, limits, nearest=True)
        result = _compare(fits, limits, stretch, gaps)
    return result


def is_vague(estimate: Estimate, events: Events) -> bool:
    """Tell whether an estimate is too wide to give the drift, as when every request had to wait."""
    return bool(len(events) and estimate.error > _USUAL_DRIFT * np.ptp(events.times))


def allows(events: Events, gaps: Gaps, estimate: Estimate) -> bool:
    """Tell whether the events have room near `estimate`, however little that proves."""
    fit = _fit_near(events, gaps, estimate, give_up=1.0)
    return fit is not None and not fit.misses


def _stretch(events: Events, pivot: float) -> Events:
    events = events.between(pivot - _STRETCH_NS, pivot + _STRETCH_NS)
    middle = int(events.times.searchsorted(pivot))
    return events[max(middle - _STRETCH_EVENTS // 2, 0) : middle + _STRETCH_EVENTS // 2]


def _seeds(scanner: Scanner, gaps: Gaps) -> Iterator[Line]:
    """Yield the best places for short runs of events: first without drift, which is usual."""
    probes = _probes(scanner.events, _PROBE_BINS * scanner.bin, gaps.last - gaps.first)
    for steps in _DRIFT_ROUNDS:
        peaks = [
            (avoided / len(probe) ** 0.5, line)
            for probe in probes
            for step in steps
            for avoided, line in scanner.scan(probe, step * _DRIFT_STEP).most_telling(1)
        ]
        peaks.sort(key=lambda peak: -peak[0])
        yield from (line for _, line in peaks[:_SEEDS_PER_ROUND])


def _probes(events: Events, width: float, covered: float) -> list[Events]:
    """Take runs from both ends and between, so that one lies in whatever part is covered."""
    affordable = min(_MOST_PROBES, _SCANNED_BINS * width / (_PROBE_BINS * covered))
    count = int(max(_FEWEST_PROBES, min(2 * np.ptp(events.times) / covered, affordable)))
    ranks = np.linspace(0.05, 0.95, count) * len(events)
    middles = np.unique(events.times[ranks.astype(np.int64)])
    return [events.between(middle - width / 2, middle + width / 2) for middle in middles]


def _alike(
    rough: Fit,
    stretch: Events,
    gaps: Gaps,
    scanner: Scanner,
    limits: Acceptance,
    nearest: bool = False,
) -> Iterator[Fit]:
    """Fit the other offsets that look best at the drift of `rough`, or else the `nearest`."""
    pivot, limit = rough.line.pivot, gaps.last - gaps.first
    start, end = max(stretch.times[0], pivot - limit), min(stretch.times[-1], pivot + limit)
    events = scanner.events.between(start, end)
    if not len(events):
        return
    scan = scanner.scan(events, rough.line.drift)
    reach = _REACH_BINS * scanner.bin
    drift_range = min(
        rough.region.drift_range + 2 * scanner.bin / max(end - start, 1.0), _DRIFT_STEP
    )
    tried = [rough.line.at(pivot)]
    best = (line for _, line in [*scan.most_telling(_RIVALS), *scan.cleanest(_RIVALS)])
    for line in scan.neighbours(rough.line) if nearest else best:
        if min(abs(line.at(pivot) - place) for place in tried) > reach:
            tried.append(line.at(pivot))
            yield refine(
                stretch, gaps, Region(line, reach, drift_range), np.inf, limits.worst_ratio
            )


def _compare(fits: Sequence[Fit], limits: Acceptance, events: Events, gaps: Gaps) -> SearchResult:
    longest = min(float(np.ptp(events.times)), gaps.last - gaps.first)
    enough = min(_SMALLEST_OVERLAP * longest, _AMPLE_OVERLAP_NS)
    weighty = [fit for fit in fits if fit.weight >= _SEARCHED_WEIGHT and fit.duration >= enough]
    best = min(weighty, key=lambda fit: (fit.misses + 2) / fit.expected, default=None)
    if best is None or best.miss_ratio > limits.worst_ratio:
        return SearchResult()
    # A rival that leaves most events between the same gaps is no other fit: it widens the doubt.
    keys, placed, rivals = best.events.keys, best.line(best.events.times), []
    for fit in [fit for fit in fits if _rivals(fit, best, limits)]:
        moved = fit.line(best.events.times)
        if np.mean(gaps.locate(moved, keys)[0] == gaps.locate(placed, keys)[0]) <= 1 / 2:
            rivals.append(fit)
        else:
            doubt = max(best.region.offset_range, float(np.abs(moved - placed).max()))
            best = replace(best, region=replace(best.region, offset_range=doubt))
    return SearchResult(best, rivals, max(best.duration / longest, len(best.events) / len(events)))


def _is_same_place(one: Fit, other: Fit) -> bool:
    pivot = other.line.pivot
    apart = abs(one.line.at(pivot) - other.line.at(pivot))
    return (
        apart
        <= one.region.offset_range
        + other.region.offset_range
        + one.region.drift_range * abs(pivot - one.line.pivot)
    )


def _rivals(fit: Fit, best: Fit, limits: Acceptance) -> bool:
    # Captures are meant to overlap, so one that only clips the other's edge is no rival.
    if fit.expected < best.expected / 2 or _is_same_place(fit, best):
        return False
    due = best.miss_ratio * fit.expected
    allowed = limits.lead * due + limits.clearance * fit.expected
    return bool(fit.misses <= allowed + 3 * np.sqrt(due) + _CHANCE_MISSES)
