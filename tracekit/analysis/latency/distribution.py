"""How round trips are spread, and which of them count as slow."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, pairwise

import numpy as np

from tracekit.model.arrays import Int64s

_MOST_BINS = 9
# A tail is worth explaining by itself if it holds this much of all the time.
_WEIGHTY_TAIL = 0.05


@dataclass(frozen=True)
class Percentiles:
    """In ns. Each is a time that really occurred, by nearest rank."""

    p10: int
    p50: int
    p90: int
    p99: int
    max: int

    @classmethod
    def of(cls, times: Int64s) -> "Percentiles":
        ranks = [-(-len(times) * percent // 100) - 1 for percent in (10, 50, 90, 99, 100)]
        return cls(*np.sort(times)[ranks].tolist())


@dataclass(frozen=True)
class Bin:
    """The round trips of more than `low` ns, and up to `high`."""

    low: int
    high: int
    count: int


def slow_threshold(times: Int64s, spread: Percentiles) -> int:
    """Choose a round time above which an exchange is slow.

    That is ten times the usual round trip, or twice if that would leave next to nothing. The
    usual one is the median, unless so many are slow that the median is too.
    """
    usual = min(spread.p50, spread.p10 * 3 // 2)
    far, near = _round_up(10 * usual), _round_up(2 * usual)
    return far if times[times > far].sum() > _WEIGHTY_TAIL * times.sum() else near


def histogram(times: Int64s) -> list[Bin]:
    """Count in a few bins whose edges are round and grow geometrically."""
    low, high = int(times.min()), int(times.max())
    for digits in ((1, 2, 5), (1, 3), (1,)):
        edges = [0]
        for edge in _round_times(digits):
            edges = [edge] if edge < low else [*edges, edge]
            if edge >= high:
                break
        if len(edges) <= _MOST_BINS + 1:
            break
    counts = np.bincount(np.searchsorted(edges[1:], times), minlength=len(edges) - 1)
    return [Bin(*ends, int(n)) for ends, n in zip(pairwise(edges), counts, strict=True)]


def _round_up(ns: int) -> int:
    return next(time for time in _round_times((1, 2, 5)) if time >= ns)


def _round_times(digits: tuple[int, ...]) -> Iterator[int]:
    """Yield round times from 1 µs upwards."""
    return (digit * 10**power for power in count(3) for digit in digits)
