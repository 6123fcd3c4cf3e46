"""Finding the distinct values of columns, so that slow work is done once for each.

Everything here is numbered in order of first use. The order of a dictionary must never reach
the output, because a store and its captures have different dictionaries.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.converters.timeline._grouping import split
from tracekit.model.arrays import Array, Int64s, as_text, labels, numbers


def distinct(*columns: Array | pa.Array) -> tuple[Array, Int64s]:
    """Return the number of each row's combination of values, and the first row of each."""
    groups = np.zeros(len(columns[0]), np.int32)
    firsts = np.zeros(min(1, len(groups)), np.int64)
    for column in columns:
        if (keys := _keys(column)) is not None:
            firsts = split(groups, keys)
    return groups, firsts


def _keys(column: Array | pa.Array) -> Array | None:
    """Return integers that are equal where the column is, or None if it plainly never varies."""
    if isinstance(column, pa.Array):
        if column.null_count == len(column):
            return None
        if pa.types.is_dictionary(column.type):
            if len(column.dictionary) == 1 and not column.null_count:
                return None
            column = column.indices
        column = numbers(column)
    return np.ascontiguousarray(column, np.int32 if column.itemsize <= 4 else np.int64)


def used_text(column: pa.Array) -> tuple[Array, pa.Array]:
    """Return a code for each row, and the strings that the codes stand for. Null reads as ''."""
    text = as_text(column)
    codes, firsts = distinct(text)
    used = text.dictionary.take(text.indices.take(firsts))
    merged = (used.fill_null("") if used.null_count else used).dictionary_encode()
    if len(merged.dictionary) < len(used):
        codes = numbers(merged.indices)[codes]
    return codes, merged.dictionary


def _for_each_distinct(
    function: Callable[..., Any], columns: Sequence[pa.Array]
) -> tuple[Array, list[Any]]:
    groups, firsts = distinct(*columns)
    values = [_python_values(column.take(firsts)) for column in columns]
    return groups, [function(*row) for row in zip(*values, strict=True)]


def _python_values(column: pa.Array) -> list[Any]:
    values: list[Any]
    if pa.types.is_dictionary(column.type):
        values = column.dictionary_decode().cast(pa.binary()).to_pylist()
        return [(value and value.decode(errors="backslashreplace")) or None for value in values]
    values = column.to_pylist()
    return values


def map_to_ids(function: Callable[..., int], *columns: pa.Array) -> Array:
    """Return `function(*row)` for each row as int32, calling it once for each distinct row."""
    groups, results = _for_each_distinct(function, columns)
    return np.array(results, np.int32).take(groups)


def map_to_text(function: Callable[..., str], *columns: pa.Array) -> pa.Array:
    """Return `function(*row)` for each row as text, calling it once for each distinct row."""
    return labels(*_for_each_distinct(function, columns))


def repeated_text(text: str, rows: int) -> pa.Array:
    return labels(np.zeros(rows, np.int32), [text])
