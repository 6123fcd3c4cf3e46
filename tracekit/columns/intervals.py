"""Stretches of time: those of many owners, such as threads, and plain sets of windows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.columns._groups import latest
from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.rows import NONE, changes, ranges

MICROSECOND, MILLISECOND, SECOND = 10**3, 10**6, 10**9


def key_of(machine: Array, number: Array | int) -> Int64s:
    """Name a machine's vCPU, CPU or thread. The key is negative if either part is unknown."""
    keys: Int64s = machine.astype(np.int64) << 32 | number
    return keys


@dataclass(frozen=True)
class Pieces:
    """Intervals cut up, in order. `whole` is the one each is from, and `row` what covers it."""

    whole: Int64s
    start: Int64s
    end: Int64s
    row: Int64s


class Timeline:
    """Answers are rows of the arrays that it was built from, or `NONE`.

    Rows with a negative key are left out. Where two of one key overlap, the later one wins.
    """

    def __init__(self, keys: Int64s, starts: Int64s, ends: Int64s) -> None:
        rows = np.flatnonzero((keys >= 0) & (ends > starts))
        rows = rows[np.lexsort((starts[rows], keys[rows]))]
        keys, starts, ends = keys[rows], starts[rows], ends[rows]
        is_first = changes(keys)
        self._keys = keys[is_first]

        # A step function: each interval is a step to its row, and then, if a gap follows, to NONE.
        is_step = np.ones((len(rows), 2), np.bool_)
        is_step[:-1, 1] = is_first[1:] | (ends[:-1] < starts[1:])
        times = np.stack([starts, ends], axis=1)[is_step]
        owners = np.repeat(np.cumsum(is_first, dtype=np.int64), 2).reshape(-1, 2)[is_step]
        values = np.stack([rows, np.full(len(rows), NONE)], axis=1)[is_step]
        # A time's rank, unlike the time, leaves room for its owner in one sortable integer.
        self._sorted_times = np.sort(times)
        self._places = np.append(0, self._place(owners, times))
        self._times, self._rows = np.append(0, times), np.append(NONE, values)

    def at(self, keys: Int64s, times: Int64s) -> Int64s:
        """Return the row of each key that holds at each time."""
        return self._rows[self._steps(self._owners(keys), times)]

    def latest(self, keys: Int64s, times: Int64s) -> Int64s:
        """Return the last row of each key that started by each time, even if it has ended."""
        owners = self._owners(keys)
        steps = self._steps(owners, times)
        is_own = (self._places[steps] // (len(self._sorted_times) + 1) == owners) & (owners > 0)
        return np.where(is_own, self._rows[steps - (self._rows[steps] == NONE)], NONE)

    def cut(self, keys: Int64s, starts: Int64s, ends: Int64s) -> Pieces:
        """Cut intervals wherever the row of their key changes. The pieces tile them exactly."""
        owners = self._owners(keys)
        first = self._steps(owners, starts)
        counts = np.maximum(self._steps(owners, ends - 1) - first, 0) + 1
        steps, whole = ranges(first, counts)
        lasts = np.cumsum(counts) - 1
        piece_starts = self._times[steps]
        piece_starts[lasts - counts + 1] = starts
        piece_ends = np.roll(piece_starts, -1)
        piece_ends[lasts] = ends
        return Pieces(whole, piece_starts, piece_ends, self._rows[steps])

    def covered(self, keys: Int64s, starts: Int64s, ends: Int64s) -> Int64s:
        """Return how much of each interval the rows of its key cover."""
        is_row = self._rows != NONE
        before = np.append(0, np.cumsum(np.diff(self._times) * is_row[:-1]))
        owners = self._owners(keys)

        def up_to(times: Int64s) -> Int64s:
            steps = self._steps(owners, times)
            total: Int64s = before[steps] + (times - self._times[steps]) * is_row[steps]
            return total

        return up_to(ends) - up_to(starts)

    def _owners(self, keys: Int64s) -> Int64s:
        """Number the keys from 1. One without rows is 0."""
        owners = np.searchsorted(self._keys, keys, "right")
        return np.where(np.append(NONE, self._keys)[owners] == keys, owners, 0)

    def _place(self, owners: Int64s, times: Int64s) -> Int64s:
        ranks = np.searchsorted(self._sorted_times, times, "right")
        places: Int64s = owners * (len(self._sorted_times) + 1) + ranks
        return places

    def _steps(self, owners: Int64s, times: Int64s) -> Int64s:
        """Before an owner's first step lies the last of the previous owner, which is to `NONE`."""
        steps, asked = np.zeros(len(owners), np.int64), np.flatnonzero(owners)
        places = self._place(owners[asked], times[asked])
        steps[asked] = np.searchsorted(self._places, places, "right") - 1
        return steps


class Stretches:
    """The union of some intervals: the times worth reading states for."""

    def __init__(self, starts: Int64s, ends: Int64s) -> None:
        self._starts, self._ends = np.sort(starts), np.sort(ends)

    def touch(self, starts: Int64s, ends: Int64s) -> Mask:
        begun = np.searchsorted(self._starts, ends, "right")
        touching: Mask = begun > np.searchsorted(self._ends, starts)
        return touching


FOREVER = 1 << 62
ALWAYS = Stretches(np.full(1, -FOREVER), np.full(1, FOREVER))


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


class History:
    """Values that each key took over time. Among equal times, the later entry wins."""

    def __init__(self, keys: Array, times: Array, values: Array) -> None:
        order = np.lexsort((times, keys))
        self._keys = keys[order].astype(np.int64)
        self._times = times[order].astype(np.int64)
        self._values = np.append(values[order], np.array(-1, values.dtype))

    def at(self, keys: Array, times: Int64s) -> Array:
        """Return each key's value at that time, or -1 if it had none yet."""
        keys = keys.astype(np.int64, copy=False)
        return self._values.take(latest(self._keys, self._times, keys, times))
