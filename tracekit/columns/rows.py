"""Rows held as NumPy columns. In a column of rows or codes, `NONE` means that there is none."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask

NONE = -1
NO_ROWS: Int64s = np.empty(0, np.int64)
NEVER = int(np.iinfo(np.int64).max)
# NumPy copies a mask's rows run by run, which from this length on beats taking them one by one.
_LONG_RUN = 32


class Rows:
    """Base of dataclasses whose fields are arrays with a value for each row, or more `Rows`."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Array | slice) -> Self:
        if not isinstance(rows, slice) and rows.dtype == np.bool_:
            left_out = len(rows) - np.count_nonzero(rows)
            if left_out * _LONG_RUN > len(rows):
                return self.take(np.flatnonzero(rows))
            rows = rows if left_out else slice(None)
        if isinstance(rows, slice) or rows.dtype == np.bool_:
            return type(self)(*(column[rows] for column in vars(self).values()))
        return self.take(rows)

    def take(self, rows: Array) -> Self:
        return type(self)(*(column.take(rows) for column in vars(self).values()))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """There must be a part, if only an empty one."""
        parts = [part for part in parts if len(part)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(
            *(c[0].joined(c) if isinstance(c[0], Rows) else np.concatenate(c) for c in columns)
        )


def changes(column: Array) -> Mask:
    """Mark the first row of each run of equal values."""
    marks = np.ones(len(column), np.bool_)
    np.not_equal(column[1:], column[:-1], out=marks[1:])
    return marks


def unique(values: Array) -> Array:
    """Return the distinct values, sorted. `np.unique` is slower, and first imports `numpy.ma`."""
    ordered = np.sort(values)
    return ordered.compress(changes(ordered))


def run_numbers(starts: Mask) -> Int64s:
    """Number the runs of rows from 0, given the first row of each."""
    numbers = np.cumsum(starts, dtype=np.int64)
    numbers -= 1
    return numbers


def ranges(starts: Int64s, counts: Int64s) -> tuple[Int64s, Int64s]:
    """Spell out ranges of rows. Return the rows, and the range that each is from."""
    return spread(starts, counts), np.repeat(np.arange(len(starts)), counts)


def in_time_order(times: Int64s) -> Int64s | slice:
    """Return what to index with to sort by time, stably. It is free if they are sorted already."""
    return np.argsort(times, kind="stable") if (times[1:] < times[:-1]).any() else slice(None)


def marked(count: int, rows: Array) -> Mask:
    """Turn a list of rows into a mask."""
    mask = np.zeros(count, np.bool_)
    mask[rows] = True
    return mask


def lookup(table: Array, indices: Array) -> Array:
    """Return `table[indices]`, in which -1 stays -1."""
    return np.append(table, np.array(-1, table.dtype)).take(indices)


# Rows whose columns are known only at run time.
Fields = dict[str, Array]


def take(rows: Fields, chosen: Array) -> Fields:
    """Pick rows by index or by mask."""
    indices = np.flatnonzero(chosen) if chosen.dtype == np.bool_ else chosen
    return {name: column.take(indices) for name, column in rows.items()}


def join(parts: Sequence[Fields]) -> Fields:
    """Concatenate rows that have the same columns."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def spread(starts: Array, counts: Array, step: int = 1) -> Int64s:
    """List `counts[i]` numbers from each `starts[i]` on, one range after another."""
    before = np.cumsum(counts) - counts
    listed: Int64s = np.repeat(starts - before * step, counts)
    listed += np.arange(0, len(listed) * step, step)
    return listed
