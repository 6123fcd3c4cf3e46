"""Trying every offset at once, coarsely: a cross-correlation of events with gaps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.correlate.clocks.gaps import ANY_LANE, Events, Gaps
from tracekit.correlate.clocks.links import Floats, Line

_BINS_PER_GAP = 12
_FEWEST_BINS = 1 << 14
_MOST_BINS = 1 << 20
# With fewer bins than this wholly inside a gap, each bin counts by how much of it is.
_ENOUGH_DEAD_SHARE = 0.1
# Peaks that are closer together are one.
_PEAK_BINS = 8
# An offset with this share of the misses that chance would give separates two fits.
_POOR_RATIO = 0.3


@dataclass(frozen=True)
class Scan:
    """For offset `line.offset + i * bin`: how many events fall in gaps, and would by chance."""

    line: Line
    bin: float
    misses: Floats
    expected: Floats

    def most_telling(self, count: int) -> list[tuple[float, Line]]:
        """List the offsets that avoid the most misses, with how many."""
        return self._peaks(self.expected - self.misses, count)

    def cleanest(self, count: int) -> list[tuple[float, Line]]:
        """List the offsets with the smallest share of misses, however short the overlap."""
        return self._peaks(self.expected / (self.misses + 2), count)

    def neighbours(self, line: Line) -> Iterator[Line]:
        """Yield the nearest offset on each side of `line` that is a clean fit of its own."""
        ratios = (self.misses + 1) / (self.expected + 1)
        own = round((line.at(self.line.pivot) - self.line.at(self.line.pivot)) / self.bin)
        own = int(np.clip(own, 0, len(ratios) - 1))
        for way in (-1, 1):
            side = ratios[own::way]
            left = _first(side > _POOR_RATIO)
            entered = left + _first(side[left:] < _POOR_RATIO / 2)
            if entered < len(side):
                valley = side[entered : entered + _first(side[entered:] > _POOR_RATIO)]
                yield self._line_at(own + way * (entered + int(valley.argmin())))

    def _line_at(self, index: int) -> Line:
        return replace(self.line, offset=self.line.offset + index * self.bin)

    def _peaks(self, scores: Floats, count: int) -> list[tuple[float, Line]]:
        peaks = []
        for _ in range(count):
            top = int(scores.argmax())
            if scores[top] <= 0:
                break
            peaks.append((float(scores[top]), self._line_at(top)))
            # A broad peak would otherwise fill the list with its own slopes.
            low = scores < 0.75 * scores[top]
            before = _first(low[top::-1]) + _PEAK_BINS
            scores[max(top - before, 0) : top + _first(low[top:]) + _PEAK_BINS] = 0
        return peaks


def _first(flags: Array) -> int:
    return int(flags.argmax()) if flags.any() else len(flags)


class Scanner:
    """Holds the gaps of the one lane that says most about `events`, in bins."""

    def __init__(self, events: Events, gaps: Gaps) -> None:
        names, counts = np.unique(events.lanes, return_counts=True)
        names, counts = np.r_[ANY_LANE, names], np.r_[len(events), counts]
        lane = int(names[np.argmax(counts * gaps.shares(names))])
        self.events = events if lane == ANY_LANE else events[events.lanes == lane]
        starts, ends = gaps.lanes[lane]
        bins = int(np.clip(_BINS_PER_GAP * len(starts), _FEWEST_BINS, _MOST_BINS))
        self._first = gaps.first
        self.bin = max((gaps.last - gaps.first) / bins, 1.0)
        self._dead = _deadness(starts, ends, gaps.first + self.bin * np.arange(-1, bins + 2))
        self._chance = float(self._dead.mean())
        self._spectra: dict[int, Array] = {}

    def scan(self, events: Events, drift: float) -> Scan:
        """`events` are some of `self.events`, and must span no more than `_MOST_BINS` or so."""
        pivot = float(events.times[0] + events.times[-1]) / 2
        times = Line(pivot, 0.0, drift)(events.times)
        counts = np.bincount(np.rint((times[-1] - times) / self.bin).astype(np.int64))
        length = len(counts) + len(self._dead) - 1
        size = _fast_size(length)
        if size not in self._spectra:
            self._spectra[size] = np.fft.rfft(self._dead, size)
        misses = np.fft.irfft(np.fft.rfft(counts, size) * self._spectra[size], size)[:length]
        entered = np.cumsum(np.r_[counts, np.zeros(length - len(counts))])
        entered[len(self._dead) :] -= entered[: length - len(self._dead)].copy()
        line = Line(pivot, self._first - float(times[-1]), drift)
        return Scan(line, self.bin, misses.round(3), self._chance * entered)


def _deadness(starts: Floats, ends: Floats, edges: Floats) -> Floats:
    """Tell, for each edge, whether the bins on both sides of it lie wholly in a gap.

    Rounding moves an event by less than that, so at the true offset no event is counted.
    """
    if not len(starts):
        return np.zeros(len(edges) - 2)
    totals = np.r_[0.0, np.cumsum(ends - starts)].repeat(2)[1:-1]
    so_far = np.interp(edges, np.column_stack([starts, ends]).ravel(), totals)
    share: Floats = (so_far[2:] - so_far[:-2]) / (edges[2] - edges[0])
    dead = (share > 0.999).astype(np.float64)
    return dead if dead.mean() >= _ENOUGH_DEAD_SHARE else share


def _fast_size(length: int) -> int:
    power = 1 << (length - 1).bit_length()
    return next(size for size in (power * 5 // 8, power * 3 // 4, power) if size >= length)
