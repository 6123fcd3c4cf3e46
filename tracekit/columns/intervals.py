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

        # A step function: each interval is a step to its row, and then, if a gap follows, to NONE.
        is_step = np.ones((len(rows), 2), np.bool_)
        is_step[:-1, 1] = is_first[1:] | (ends[:-1] < starts[1:])
        times = np.stack([starts, ends], axis=1)[is_step]
        values = np.stack([rows, np.full(len(rows), NONE)], axis=1)[is_step]
        self._keys = np.repeat(keys.astype(np.int64), is_step.sum(axis=1))
        # Step 0 stands for the time before any.
        self._times, self._rows = np.append(0, times), np.append(NONE, values)

    def at(self, keys: Int64s, times: Int64s) -> Int64s:
        """Return the row of each key that holds at each time."""
        return self._rows[self._own_steps(keys, times)]

    def latest(self, keys: Int64s, times: Int64s) -> Int64s:
        """Return the last row of each key that started by each time, even if it has ended."""
        steps = self._own_steps(keys, times)
        rows: Int64s = self._rows[np.maximum(steps - (self._rows[steps] == NONE), 0)]
        return rows

    def cut(self, keys: Int64s, starts: Int64s, ends: Int64s) -> Pieces:
        """Cut intervals wherever the row of their key changes. The pieces tile them exactly."""
        first = self._steps(keys, starts)
        counts = np.maximum(self._steps(keys, ends - 1) - first, 0) + 1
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

        def up_to(times: Int64s) -> Int64s:
            steps = self._steps(keys, times)
            total: Int64s = before[steps] + (times - self._times[steps]) * is_row[steps]
            return total

        return up_to(ends) - up_to(starts)

    def _own_steps(self, keys: Int64s, times: Int64s) -> Int64s:
        keys, times = (np.ascontiguousarray(each, np.int64) for each in (keys, times))
        return latest(self._keys, self._times[1:], keys, times).astype(np.int64) + 1

    def _steps(self, keys: Int64s, times: Int64s) -> Int64s:
        """Before a key's first step lies the last of the previous key, which is to `NONE`."""
        steps = self._own_steps(keys, times)
        early = np.flatnonzero(steps == 0)
        steps[early] = np.searchsorted(self._keys, keys[early])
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
        self._timeline = Timeline(np.zeros(len(starts), np.int64), starts, ends)

    @classmethod
    def of(cls, windows: Sequence[Window]) -> "Coverage":
        return cls(*np.array(windows, np.int64).reshape(-1, 2).T)

    def within(self, starts: Int64s, ends: Int64s) -> Int64s:
        return self._timeline.covered(np.zeros(len(starts), np.int64), starts, ends)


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
