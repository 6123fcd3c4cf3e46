"""Sets of times, as sorted and disjoint windows."""

from collections.abc import Iterable, Sequence

import numpy as np

from tracekit.model.arrays import Int64s

# From its start up to its end.
Window = tuple[int, int]

ALL_TIME: Window = (-(1 << 63) + 1, (1 << 63) - 1)


def union(windows: Iterable[Window]) -> list[Window]:
    joined: list[Window] = []
    for start, end in sorted(windows):
        if joined and start <= joined[-1][1]:
            start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((start, end))
    return joined


def intersection(windows: Iterable[Window], others: Sequence[Window]) -> list[Window]:
    cut = ((max(a, c), min(b, d)) for a, b in windows for c, d in others)
    return [(start, end) for start, end in cut if start <= end]


def length(windows: Iterable[Window]) -> int:
    return sum(end - start for start, end in windows)


class Coverage:
    """Measures how much of other intervals lies in some disjoint ones."""

    def __init__(self, starts: Int64s, ends: Int64s) -> None:
        order = np.lexsort((ends, starts))
        self._starts = starts[order]
        # Entry 0 stands for the time before the first interval.
        self._ends = np.concatenate([[0], ends[order]])
        self._totals = np.concatenate([[0], np.cumsum((ends - starts)[order])])

    @classmethod
    def of(cls, windows: Sequence[Window]) -> "Coverage":
        return cls(*np.array(windows, np.int64).reshape(-1, 2).T)

    def within(self, starts: Int64s, ends: Int64s) -> Int64s:
        return self._until(ends) - self._until(starts)

    def _until(self, times: Int64s) -> Int64s:
        begun = np.searchsorted(self._starts, times, side="right")
        still_to_come = (self._ends[begun] - times).clip(min=0) * (begun > 0)
        covered: Int64s = self._totals[begun] - still_to_come
        return covered
