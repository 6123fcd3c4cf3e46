"""Finding where events fit between gaps, and whether they fit anywhere else as well.

Schedules and traffic are periodic, so a good fit proves little. A fit is believed only if every
other offset is clearly worse.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.correlate.clocks.case import Hint
from tracekit.correlate.clocks.fitting import Box, Fit, refine
from tracekit.correlate.clocks.gaps import Events, Gaps
from tracekit.correlate.clocks.links import Line
from tracekit.correlate.clocks.scanning import Scanner

# Over a probe, a drift of half a step moves its ends by half a bin.
_PROBE_BINS = 4096
_DRIFT_STEP = 2 / _PROBE_BINS
_DRIFT_ROUNDS = ((0,), (-1, 1, -2, 2))
_MOST_PROBES = 8
_SEEDS_PER_ROUND = 2
_RIVALS = 3
_REACH_BINS = 4
# A clock is taken to run straight for this long. Beyond, a fit is followed window by window.
_STRETCH_NS = 20e9
_STRETCH_EVENTS = 1 << 15
_HINT_SLACK_NS = 50e3
_HINT_TILT = 100e-6
# The independent misses that a fit must avoid, when searched for and when predicted.
_SEARCHED_WEIGHT = 12
_PREDICTED_WEIGHT = 3
# The edges of captures are idle, and all idle machines look alike.
_SMALLEST_OVERLAP = 0.2
_AMPLE_OVERLAP_NS = 3e9
_WHOLE_OVERLAP = 0.85
# A fit with only this many more misses than the best is as good.
_CHANCE_MISSES = 4


@dataclass(frozen=True)
class Standard:
    """A fit's miss ratio is at most `worst_ratio`.

    Every other fit's must exceed `lead` times its own, plus `clearance`, by more than chance.
    """

    worst_ratio: float
    lead: float
    clearance: float = 0.0


@dataclass(frozen=True)
class Verdict:
    """`fit` is None if nothing fits. `rivals` fit about as well."""

    fit: Fit | None = None
    rivals: Sequence[Fit] = ()
    # The share of the shorter capture that the fit covers.
    overlap: float = 1.0

    @property
    def is_partial(self) -> bool:
        return self.overlap < _WHOLE_OVERLAP

    def agrees_with(self, hint: Hint) -> bool:
        if self.fit is None or self.rivals:
            return False
        middle = float(np.median(self.fit.events.times))
        return bool(abs(self.fit.line.at(middle) - hint.line.at(middle)) <= _reach_of(hint))


def confirm(events: Events, gaps: Gaps, hint: Hint, standard: Standard) -> Fit | None:
    """Fit the events where other evidence says that they are."""
    fit = _fit_near(events, gaps, hint, standard.worst_ratio)
    is_good = fit and fit.miss_ratio <= standard.worst_ratio and fit.weight >= _PREDICTED_WEIGHT
    return fit if is_good else None


def _reach_of(hint: Hint) -> float:
    return 2 * hint.reach + _HINT_SLACK_NS


def _fit_near(events: Events, gaps: Gaps, hint: Hint, give_up: float) -> Fit | None:
    back = hint.line.inverse()
    events = events.between(back.at(gaps.first), back.at(gaps.last))
    if not len(events):
        return None
    pivot = float(events.times[len(events) // 2])
    events = _stretch(events, pivot)
    box = Box(hint.line.about(pivot), _reach_of(hint), _HINT_TILT)
    return refine(events, gaps, box, box.reach * 4 / _HINT_TILT, give_up)


def search(events: Events, gaps: Gaps, standard: Standard) -> Verdict:
    """Try every offset, and drifts of up to 1200 ppm."""
    if len(events) < _SEARCHED_WEIGHT or len(gaps) < _SEARCHED_WEIGHT:
        return Verdict()
    scanner, verdict = Scanner(events, gaps), Verdict()
    fits: list[Fit] = []
    for seed in _seeds(scanner, gaps):
        stretch = _stretch(events, seed.pivot)
        box = Box(seed, _REACH_BINS * scanner.bin, _DRIFT_STEP)
        rough = refine(stretch, gaps, box, _PROBE_BINS * scanner.bin / 2, standard.worst_ratio)
        # Even the wrong period of a schedule gives the right drift.
        is_promising = rough.miss_ratio < (1 + standard.worst_ratio) / 2
        known = (fit for fit in fits if fit.misses <= rough.misses)
        if is_promising and not any(_is_same_place(rough, fit) for fit in known):
            fits += [rough, *_alike(rough, stretch, gaps, scanner, standard)]
            verdict = _compare(fits, standard, stretch, gaps)
            if verdict.fit and not (verdict.rivals and verdict.fit.misses):
                break
    if verdict.fit and verdict.is_partial and not verdict.rivals:
        # A periodic schedule fits again one period on, with too little overlap to have been tried.
        stretch = _stretch(events, verdict.fit.line.pivot)
        fits += _alike(verdict.fit, stretch, gaps, scanner, standard, nearest=True)
        verdict = _compare(fits, standard, stretch, gaps)
    return verdict


def is_loose(hint: Hint, events: Events) -> bool:
    """Tell whether a hint is too loose to give the drift, as when every request had to wait."""
    return bool(hint.reach > _HINT_TILT * np.ptp(events.times))


def allows(events: Events, gaps: Gaps, hint: Hint) -> bool:
    """Tell whether the gaps leave room for the events near `hint`, however little that proves."""
    fit = _fit_near(events, gaps, hint, give_up=1.0)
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
    count = int(np.clip(2 * (events.times[-1] - events.times[0]) / covered, 3, 4 * _MOST_PROBES))
    count = min(count, max(3, int(_MOST_PROBES * 2**17 * width / (_PROBE_BINS * covered))))
    ranks = np.linspace(0.05, 0.95, count) * len(events)
    middles = np.unique(events.times[ranks.astype(np.int64)])
    return [events.between(middle - width / 2, middle + width / 2) for middle in middles]


def _alike(
    rough: Fit,
    stretch: Events,
    gaps: Gaps,
    scanner: Scanner,
    standard: Standard,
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
    tilt = min(rough.box.tilt + 2 * scanner.bin / max(end - start, 1.0), _DRIFT_STEP)
    tried = [rough.line.at(pivot)]
    best = (line for _, line in [*scan.most_telling(_RIVALS), *scan.cleanest(_RIVALS)])
    for line in scan.neighbours(rough.line) if nearest else best:
        if min(abs(line.at(pivot) - place) for place in tried) > reach:
            tried.append(line.at(pivot))
            yield refine(stretch, gaps, Box(line, reach, tilt), np.inf, standard.worst_ratio)


def _compare(fits: Sequence[Fit], standard: Standard, events: Events, gaps: Gaps) -> Verdict:
    longest = min(float(np.ptp(events.times)), gaps.last - gaps.first)
    enough = min(_SMALLEST_OVERLAP * longest, _AMPLE_OVERLAP_NS)
    weighty = [fit for fit in fits if fit.weight >= _SEARCHED_WEIGHT and fit.span >= enough]
    best = min(weighty, key=lambda fit: (fit.misses + 2) / fit.expected, default=None)
    if best is None or best.miss_ratio > standard.worst_ratio:
        return Verdict()
    rivals = [fit for fit in fits if _rivals(fit, best, standard)]
    return Verdict(best, rivals, max(best.span / longest, len(best.events) / len(events)))


def _is_same_place(one: Fit, other: Fit) -> bool:
    pivot = other.line.pivot
    apart = abs(one.line.at(pivot) - other.line.at(pivot))
    return apart <= one.box.reach + other.box.reach + one.box.tilt * abs(pivot - one.line.pivot)


def _rivals(fit: Fit, best: Fit, standard: Standard) -> bool:
    # Captures are meant to overlap, so one that only clips the other's edge is no rival.
    if fit.expected < best.expected / 2 or _is_same_place(fit, best):
        return False
    due = best.miss_ratio * fit.expected
    allowed = standard.lead * due + standard.clearance * fit.expected
    return bool(fit.misses <= allowed + 3 * np.sqrt(due) + _CHANCE_MISSES)
