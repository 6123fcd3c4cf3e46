"""How times are spread, and which of them count as slow."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, pairwise, takewhile

import numpy as np

from tracekit.columns.arrow import Int64s

_MOST_BINS = 9
# The slow requests must hold most of the tail's time, or a verdict would miss its cause.
_MOST_OF_TAIL = 2 / 3
# Screens show three digits. Four leave at most 9,000 values for each power of ten.
_MOST_EXACT, _DIGITS = 1 << 16, 4


@dataclass(frozen=True)
class Percentiles:
    """In ns, by nearest rank."""

    p10: int
    p50: int
    p90: int
    p99: int
    max: int


class Distribution:
    """Times in ns, counted in bounded memory: the sorted `values`, and the `counts` of each.

    Once there are many, values are rounded up to four digits. That moves none past a round time.
    """

    def __init__(self, times: Int64s | None = None) -> None:
        self.values = self.counts = np.zeros(0, np.int64)
        self.count = self.total = self.min = self.max = 0
        if times is not None:
            self.add(times)

    def add(self, times: Int64s) -> None:
        if not len(times):
            return
        low, high = int(times.min()), int(times.max())
        self.min, self.max = min(self.min if self.count else low, low), max(self.max, high)
        self.count += len(times)
        self.total += int(times.sum())
        values = np.append(self.values, times)
        if self.count > _MOST_EXACT:
            step = 10 ** (np.log10(values.clip(min=1)).astype(np.int64) + 1 - _DIGITS).clip(min=0)
            values = -(-values // step) * step
        self.values, places = np.unique(values, return_inverse=True)
        weights = np.append(self.counts, np.ones(len(times), np.int64))
        self.counts = np.bincount(places, weights).astype(np.int64)

    def percentiles(self) -> Percentiles:
        ranks = [-(-self.count * percent // 100) for percent in (10, 50, 90, 99, 100)]
        found = self.values[np.searchsorted(np.cumsum(self.counts), ranks)]
        return Percentiles(*found.clip(max=self.max).tolist())

    def count_above(self, ns: int) -> int:
        return int(self.counts[self.values > ns].sum())

    def total_above(self, ns: int) -> int:
        return int((self.values * self.counts)[self.values > ns].sum())


@dataclass(frozen=True)
class Bin:
    """The round trips of more than `low` ns, and up to `high`."""

    low: int
    high: int
    count: int


def slow_threshold(times: Distribution) -> int:
    """Choose a round time above which an exchange is slow.

    It lies between twice the usual time and ten times that, as high as it can while the exchanges
    above it keep most of the tail's time. The usual time is the median, unless so many are slow
    that the median is too.
    """
    spread = times.percentiles()
    # The median of unhindered requests is rarely over half as much again as their 10th percentile.
    usual = min(spread.p50, spread.p10 * 3 // 2)
    near, far = _round_up(2 * usual), _round_up(10 * usual)
    rounds = takewhile(lambda time: time <= far, _round_times((1, 2, 5)))
    least = max(_MOST_OF_TAIL * times.total_above(near), 1)
    return max(
        (time for time in rounds if times.total_above(time) >= least and time > near), default=near
    )


def histogram(times: Distribution) -> list[Bin]:
    """Count in a few bins whose edges are round and grow geometrically."""
    low, high = times.min, times.max
    for digits in ((1, 2, 5), (1, 3), (1,)):
        edges = [0]
        for edge in _round_times(digits):
            edges = [edge] if edge < low else [*edges, edge]
            if edge >= high:
                break
        if len(edges) <= _MOST_BINS + 1:
            break
    counts = np.bincount(np.searchsorted(edges[1:], times.values), times.counts, len(edges) - 1)
    return [Bin(*ends, int(n)) for ends, n in zip(pairwise(edges), counts, strict=True)]


def _round_up(ns: int) -> int:
    return next(time for time in _round_times((1, 2, 5)) if time >= ns)


def _round_times(digits: tuple[int, ...]) -> Iterator[int]:
    """Yield round times from 1 µs upwards."""
    return (digit * 10**power for power in count(3) for digit in digits)
