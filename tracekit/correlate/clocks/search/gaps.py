"""Events on one clock, the gaps on another in which they cannot have happened, and a coarse scan.

An event in a gap is a miss. Its key, such as its vCPU or its length, says which gaps apply to it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.correlate.clocks.links import Floats, Line

# The key of an event that may belong to any other.
ANY_KEY = -1
# Budget: a scan has some bins for each gap, within limits that keep its FFT to milliseconds.
_BINS_PER_GAP, _FEWEST_BINS, _MOST_BINS = 12, 1 << 14, 1 << 20
# Chosen. With a smaller share of bins wholly inside a gap, each counts by how much of it is.
_ENOUGH_IN_GAPS = 0.1
# Chosen. A peak reaches to where it has fallen to this share, and some bins beyond.
_PEAK_SHARE, _PEAK_BINS = 0.75, 8
# Chosen. An offset with this share of the misses that chance would give separates two fits.
_POOR_RATIO = 0.3


@dataclass(frozen=True)
class Events:
    """Times, in order, and the key of each."""

    times: Floats
    keys: Int64s

    @classmethod
    def sorted(cls, times: Floats, keys: Array) -> "Events":
        order = np.argsort(times, kind="stable")
        return cls(times[order], keys[order].astype(np.int64))

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: Array | slice) -> "Events":
        return Events(self.times[rows], self.keys[rows])

    def between(self, start: float, end: float) -> "Events":
        return self[self.times.searchsorted(start) : self.times.searchsorted(end, "right")]

    def at_most(self, count: int) -> "Events":
        if len(self) <= count:
            return self
        return self[np.linspace(0, len(self) - 1, count).astype(np.int64)]


class Gaps:
    """Disjoint gaps for each key. Nothing is known before `first` or after `last`.

    The keys' gaps lie end to end on one axis, so that one search serves events of every key.
    """

    def __init__(self, by_key: Mapping[int, tuple[Floats, Floats]], first: float, last: float):
        self.first, self.last = first, last
        self.by_key = dict(sorted(by_key.items()))
        self._names = np.array(list(self.by_key), np.int64)
        totals = np.array([(ends - starts).sum() for starts, ends in self.by_key.values()])
        self._shares: Floats = totals / max(last - first, 1.0)
        self._stride = 3 * (last - first) + 1
        shifted = [
            np.array(gaps) + rank * self._stride for rank, gaps in enumerate(self.by_key.values())
        ]
        self.starts, self.ends = np.concatenate(
            [[[-np.inf], [-np.inf]], *shifted, [[np.inf], [np.inf]]], axis=1
        )

    @classmethod
    def joining(cls, stopped: Mapping[int, list[Floats]]) -> "Gaps":
        """Join each key's batches of starts and ends. `ANY_KEY` gets the gaps that all share."""
        whole = {key: np.concatenate(parts, axis=1) for key, parts in stopped.items()}
        first = min(float(starts.min()) for starts, _ in whole.values())
        last = max(float(ends.max()) for _, ends in whole.values())
        free = {key: complement(s, e, first, last) for key, (s, e) in whole.items()}
        starts, ends = np.concatenate(list(free.values()), axis=1)
        free[ANY_KEY] = starts, ends
        return cls({key: complement(*some, first, last) for key, some in free.items()}, first, last)

    def __len__(self) -> int:
        return len(self.starts) - 2

    def shrunk(self, slack: float) -> "Gaps":
        """Take `slack` off both ends of every gap."""
        if not slack:
            return self
        kept = {}
        for key, (starts, ends) in self.by_key.items():
            survives = ends - starts > 2 * slack
            kept[key] = starts[survives] + slack, ends[survives] - slack
        return Gaps(kept, self.first, self.last)

    def knows(self, keys: Int64s) -> Mask:
        return np.isin(keys, self._names)

    def covers(self, times: Floats) -> Mask:
        return (times >= self.first) & (times <= self.last)

    def positions(self, times: Floats, keys: Int64s) -> Floats:
        """Put times that are covered, of keys that are known, on the axis of `starts`."""
        positions: Floats = times + self._names.searchsorted(keys) * self._stride
        return positions

    def locate(self, times: Floats, keys: Int64s) -> tuple[Array, Floats]:
        """Find the nearest opening between gaps, as the index of the gap that follows it.

        Also return how far each time may move, back and forward, and be in that opening. A time
        that is in a gap must move: both numbers have the same sign.
        """
        positions = self.positions(times, keys)
        after = self.starts.searchsorted(positions)
        after -= positions - self.starts[after - 1] < self.ends[after - 1] - positions
        return after, np.array([self.ends[after - 1], self.starts[after]]) - positions

    def shares(self, keys: Int64s) -> Floats:
        """Tell which part of the covered time lies in the gaps of each key."""
        return self._shares[self._names.searchsorted(keys)]


def depths(room: Floats) -> Floats:
    """Given the room from `Gaps.locate`, tell how far inside a gap each time is, if at all."""
    deep: Floats = np.maximum(room[0], -room[1])
    return deep


def complement(starts: Floats, ends: Floats, first: float, last: float) -> tuple[Floats, Floats]:
    """Find the parts of the time from `first` to `last` that none of some intervals covers."""
    opens = np.r_[first, np.sort(ends, kind="stable")].clip(min=first)
    closes = np.r_[np.sort(starts, kind="stable"), last].clip(max=last)
    return opens[opens < closes], closes[opens < closes]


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
            low = scores < _PEAK_SHARE * scores[top]
            before = _first(low[top::-1]) + _PEAK_BINS
            scores[max(top - before, 0) : top + _first(low[top:]) + _PEAK_BINS] = 0
        return peaks


def _first(flags: Array) -> int:
    return int(flags.argmax()) if flags.any() else len(flags)


class Scanner:
    """A cross-correlation of events with the gaps of the one key that says most about them."""

    def __init__(self, events: Events, gaps: Gaps) -> None:
        names, counts = np.unique(events.keys, return_counts=True)
        names, counts = np.r_[ANY_KEY, names], np.r_[len(events), counts]
        key = int(names[np.argmax(counts * gaps.shares(names))])
        self.events = events if key == ANY_KEY else events[events.keys == key]
        starts, ends = gaps.by_key[key]
        bins = int(np.clip(_BINS_PER_GAP * len(starts), _FEWEST_BINS, _MOST_BINS))
        self._first = gaps.first
        self.bin = max((gaps.last - gaps.first) / bins, 1.0)
        self._in_gap = _in_gap(starts, ends, gaps.first + self.bin * np.arange(-1, bins + 2))
        self._chance = float(self._in_gap.mean())
        self._spectra: dict[int, Array] = {}

    def scan(self, events: Events, drift: float) -> Scan:
        """Try every offset for some of `self.events`, which span at most about `_MOST_BINS`."""
        pivot = float(events.times[0] + events.times[-1]) / 2
        times = Line(pivot, 0.0, drift)(events.times)
        counts = np.bincount(np.rint((times[-1] - times) / self.bin).astype(np.int64))
        length = len(counts) + len(self._in_gap) - 1
        size = _fast_size(length)
        if size not in self._spectra:
            self._spectra[size] = np.fft.rfft(self._in_gap, size)
        misses = np.fft.irfft(np.fft.rfft(counts, size) * self._spectra[size], size)[:length]
        entered = np.cumsum(np.r_[counts, np.zeros(length - len(counts))])
        entered[len(self._in_gap) :] -= entered[: length - len(self._in_gap)].copy()
        line = Line(pivot, self._first - float(times[-1]), drift)
        return Scan(line, self.bin, misses.round(3), self._chance * entered)


def _in_gap(starts: Floats, ends: Floats, edges: Floats) -> Floats:
    """Tell, for each edge, whether the bins on both sides of it lie wholly in a gap.

    Rounding moves an event by less than that, so at the true offset no event is counted.
    """
    if not len(starts):
        return np.zeros(len(edges) - 2)
    totals = np.r_[0.0, np.cumsum(ends - starts)].repeat(2)[1:-1]
    so_far = np.interp(edges, np.column_stack([starts, ends]).ravel(), totals)
    share: Floats = (so_far[2:] - so_far[:-2]) / (edges[2] - edges[0])
    dead = (share > 0.999).astype(np.float64)
    return dead if dead.mean() >= _ENOUGH_IN_GAPS else share


def _fast_size(length: int) -> int:
    power = 1 << (length - 1).bit_length()
    return next(size for size in (power * 5 // 8, power * 3 // 4, power) if size >= length)
