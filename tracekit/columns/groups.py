"""Grouping rows by their values.

Groups are numbered from 0 in order of first appearance. The order of a dictionary must never
reach the output, because a store and its captures have different dictionaries.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import first_rows, mix, number, order_by, renumber, split
from tracekit.columns.arrow import Array, Int64s, Mask, contiguous, is_valid, nullable, to_numpy
from tracekit.columns.rows import NEVER, NO_ROWS, NONE

_SMALL_SPAN = 1 << 12


def distinct(*columns: Array | pa.Array) -> tuple[Array, Int64s]:
    """Number the distinct rows of some columns, exactly. Return each row's, and the firsts."""
    groups, span = np.zeros(len(columns[0]), np.int32), 1
    if not len(groups):
        return groups, NO_ROWS
    firsts: Int64s | None = np.zeros(1, np.int64)
    for values in (part for column in columns for part in _as_integers(column)):
        low, high = int(values.min()), int(values.max())
        if low == high:
            continue
        if span * (width := high - low + 1) <= max(len(groups), _SMALL_SPAN):
            # Values that lie close together are a digit of one number, which needs no hashing.
            groups *= width
            groups += values - values.dtype.type(low) if low else values
            span, firsts = span * width, None
        else:
            firsts = split(groups, values)
            span = len(firsts)
    return groups, renumber(groups, span) if firsts is None else firsts


def _as_integers(column: Array | pa.Array) -> Iterator[Array]:
    if isinstance(column, np.ndarray):
        yield _widened(column)
    elif not _plainly_constant(column):
        if pa.types.is_integer(column.type):
            yield _widened(to_numpy(column, 0))
            if column.null_count:
                yield _widened(is_valid(column))
        else:
            yield _widened(to_numpy(column.dictionary_encode().indices))


def _plainly_constant(column: pa.Array) -> bool:
    if pa.types.is_dictionary(column.type) and not column.null_count:
        return len(column.dictionary) <= 1
    return bool(column.null_count == len(column))


def _widened(values: Array) -> Array:
    return np.ascontiguousarray(values, np.int32 if values.itemsize <= 4 else np.int64)


def unmasked(column: pa.Array) -> Array:
    """Return a numeric column without filling in its nulls, whose rows may hold anything."""
    buffers = [None, column.buffers()[1]]
    return to_numpy(pa.Array.from_buffers(column.type, len(column), buffers, offset=column.offset))


def hashed(*columns: Array) -> Array:
    """Combine columns of integers into one uint64 key. A chance collision is too rare to mind."""
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        mix(hashes, column.view(np.int8) if column.dtype == np.bool_ else column)
    return hashes


def distinct_by_hash(*columns: Array) -> tuple[Int64s, Int64s]:
    """Do as `distinct` does, in one pass for many groups, by trusting a 64-bit hash."""
    return number(_as_key(columns[0]) if len(columns) == 1 else hashed(*columns))


def _as_key(column: Array) -> Array:
    wide = column if column.itemsize == 8 else column.astype(np.int64)
    return np.ascontiguousarray(wide).view(np.uint64)


def find(keys: Array, among: Array) -> Int64s:
    """Return the first row of `among` that holds each key, or `NONE`."""
    return first_rows(_as_key(keys), _as_key(among))


def highest(groups: Int64s, values: Array, count: int, default: int = NONE) -> Int64s:
    """Return the highest value in each of `count` groups, and at least `default`."""
    result = np.full(count, default, np.int64)
    np.maximum.at(result, groups, values.astype(np.int64, copy=False))
    return result


def lowest(groups: Int64s, values: Array, count: int) -> Int64s:
    """Return the lowest value in each of `count` groups; `NEVER` for an empty one."""
    return -highest(groups, -values, count, -NEVER)


def distinct_rows(rows: pa.Table | pa.RecordBatch) -> tuple[Int64s, Int64s]:
    """Do as `distinct` does, on all the columns of a table, which may have none."""
    groups, firsts = distinct(*map(contiguous, rows.columns or [pa.nulls(len(rows))]))
    return groups.astype(np.int64), firsts


def distinct_values(
    rows: pa.RecordBatch, names: Sequence[str]
) -> tuple[Int64s, list[tuple[Any, ...]]]:
    """Number the distinct values of some columns. Return each row's number, and the values."""
    groups, firsts = distinct_rows(rows.select(names))
    columns = (rows[name].take(nullable(firsts)).to_pylist() for name in names)
    return groups, list(zip(*columns, strict=True))


def rows_by_group(rows: pa.RecordBatch, names: Sequence[str]) -> Iterator[tuple[Any, Int64s]]:
    """Yield each distinct value of some columns, with its rows."""
    groups, values = distinct_values(rows, names)
    return ((values[group], own) for group, own in rows_by_key(groups))


def rows_by_key(keys: Array) -> Iterator[tuple[int, Int64s]]:
    """Yield each distinct integer, lowest first, with its rows."""
    groups, firsts = distinct(keys)
    parts = np.split(order_by(groups), np.cumsum(np.bincount(groups)))
    return ((int(keys[firsts[group]]), parts[group]) for group in np.argsort(keys[firsts]))


class RunningSums:
    """Sums that go on from batch to batch, one for each key. Keys should be few in a batch."""

    def __init__(self) -> None:
        self._totals: dict[int, Any] = {}

    def add(self, keys: Array, values: Array) -> Array:
        """Return for each row the sum of its key's values so far, its own included."""
        (groups, firsts), sums = distinct(keys), np.empty_like(values)
        parts = np.split(order_by(groups), np.cumsum(np.bincount(groups))[:-1])
        for key, rows in zip(keys[firsts].tolist(), parts, strict=False):
            sums[rows] = np.cumsum(values[rows]) + self._totals.get(key, 0)
            self._totals[key] = sums[rows[-1]]
        return sums


class IdSet:
    """A bit for each id. A negative id is null, and in no set."""

    def __init__(self, batches: Iterable[Int64s] = ()) -> None:
        self._bits = np.zeros(1, np.uint8)
        for ids in batches:
            self.add(ids)

    def add(self, ids: Int64s) -> None:
        ids = ids[ids >= 0]
        # The last byte stays 0, for the ids that are null or beyond it.
        if (size := int(ids.max(initial=0)) // 8 + 2) > len(self._bits):
            self._bits = np.append(self._bits, np.zeros(size, np.uint8))
        np.bitwise_or.at(self._bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))

    def contains(self, ids: Int64s) -> Mask:
        found: Mask = self._bits[np.minimum(ids >> 3, len(self._bits) - 1)] >> (ids & 7) & 1 != 0
        return found
