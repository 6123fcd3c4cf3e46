"""Rows held as NumPy columns, and the ways in which they are grouped."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tracekit.correlate.journeys._grouping import mix, number
from tracekit.model.arrays import Array, Int64s, Mask

NONE = -1
NO_ROWS: Int64s = np.empty(0, np.int64)
MICROSECOND, MILLISECOND, SECOND = 10**3, 10**6, 10**9
NEVER = int(np.iinfo(np.int64).max)


@dataclass(frozen=True)
class Rows:
    """Every field is an array with one value for each row, or more `Rows` of the same length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def __getitem__(self, rows: Array | slice) -> Self:
        if not isinstance(rows, slice) and rows.dtype == np.bool_:
            rows = slice(None) if rows.all() else np.flatnonzero(rows)
        if isinstance(rows, slice):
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


def hashed(*columns: Array) -> Array:
    """Combine columns of integers into one uint64 key. A chance collision is too rare to mind."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        mix(hashes, column.view(np.int8) if column.dtype == np.bool_ else column)
    return hashes


def grouped(*columns: Array) -> tuple[Int64s, Int64s]:
    """Number the distinct rows by first appearance. Return each row's, and each group's first."""
    is_key = len(columns) == 1 and columns[0].itemsize == 8
    return number(columns[0].view(np.uint64) if is_key else hashed(*columns))


def find(keys: Array, among: Array) -> Int64s:
    """Return the first row of `among` that holds each key, or `NONE`."""
    groups, firsts = grouped(np.concatenate([among, keys]))
    rows = firsts[groups[len(among) :]]
    return np.where(rows < len(among), rows, NONE)


def changes(column: Array) -> Mask:
    """Mark the first row of each run of equal values."""
    marks = np.ones(len(column), np.bool_)
    np.not_equal(column[1:], column[:-1], out=marks[1:])
    return marks


def run_numbers(starts: Mask) -> Int64s:
    """Number the runs of rows from 0, given the first row of each."""
    numbers = np.cumsum(starts, dtype=np.int64)
    numbers -= 1
    return numbers


def ranges(starts: Int64s, counts: Int64s) -> tuple[Int64s, Int64s]:
    """Spell out ranges of rows. Return the rows, and the range that each is from."""
    owners = np.repeat(np.arange(len(starts)), counts)
    return (starts - np.cumsum(counts) + counts)[owners] + np.arange(len(owners)), owners


def in_time_order(times: Int64s) -> Int64s | slice:
    """Return what to index with to sort by time, stably. It is free if they are sorted already."""
    return np.argsort(times, kind="stable") if (times[1:] < times[:-1]).any() else slice(None)


def highest(groups: Int64s, values: Array, count: int, default: int = NONE) -> Int64s:
    """Return the highest value in each of `count` groups, and at least `default`."""
    result = np.full(count, default, np.int64)
    np.maximum.at(result, groups, values.astype(np.int64, copy=False))
    return result


def lowest(groups: Int64s, values: Array, count: int) -> Int64s:
    """Return the lowest value in each of `count` groups; `NEVER` for an empty one."""
    return -highest(groups, -values, count, -NEVER)


def marked(count: int, rows: Array) -> Mask:
    """Turn a list of rows into a mask."""
    mask = np.zeros(count, np.bool_)
    mask[rows] = True
    return mask
