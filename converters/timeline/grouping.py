"""Finding the distinct values of columns, so that slow work is done once for each.

Everything here is numbered in order of first use. The order of a dictionary must never reach
the output, because a store and its captures have different dictionaries.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.converters.timeline._grouping import split
from tracekit.model.arrays import Array, Int64s, as_text, labels, nullable, numbers


def distinct(*columns: Array | pa.Array) -> tuple[Array, Int64s]:
    """Return the number of each row's combination of values, and the first row of each."""
    groups = np.zeros(len(columns[0]), np.int32)
    firsts = np.zeros(min(1, len(groups)), np.int64)
    for column in columns:
        if isinstance(column, np.ndarray):
            firsts = split(groups, _widened(column))
        elif not _plainly_constant(column):
            keys = column.indices if pa.types.is_dictionary(column.type) else column
            firsts = split(groups, _widened(unmasked(keys)), _validity_bytes(keys))
    return groups, firsts


def _plainly_constant(column: pa.Array) -> bool:
    if pa.types.is_dictionary(column.type) and not column.null_count:
        return len(column.dictionary) <= 1
    return bool(column.null_count == len(column))


def _widened(values: Array) -> Array:
    return np.ascontiguousarray(values, np.int32 if values.itemsize <= 4 else np.int64)


def _validity_bytes(column: pa.Array) -> Array | None:
    if not column.null_count:
        return None
    bits = np.frombuffer(column.buffers()[0], np.uint8)
    count = column.offset + len(column)
    return np.unpackbits(bits, count=count, bitorder="little")[column.offset :]


def unmasked(column: pa.Array) -> Array:
    """Return a numeric column without filling in its nulls, whose rows may hold anything."""
    buffers = [None, column.buffers()[1]]
    return numbers(pa.Array.from_buffers(column.type, len(column), buffers, offset=column.offset))


def used_text(column: pa.Array) -> tuple[Array, pa.Array]:
    """Return a code for each row, and the strings that the codes stand for. Null reads as ''."""
    text = as_text(column)
    codes, firsts = distinct(text)
    used = text.dictionary.take(text.indices.take(nullable(firsts)))
    merged = (used.fill_null("") if used.null_count else used).dictionary_encode()
    if len(merged.dictionary) < len(used):
        codes = numbers(merged.indices)[codes]
    return codes, merged.dictionary


def _for_each_distinct(
    function: Callable[..., Any], columns: Sequence[pa.Array]
) -> tuple[Array, list[Any]]:
    groups, firsts = distinct(*columns)
    values = [_python_values(column.take(nullable(firsts))) for column in columns]
    return groups, [function(*row) for row in zip(*values, strict=True)]


def _python_values(column: pa.Array) -> list[Any]:
    """Convert to Python. Empty text counts as unknown, and bytes that are not UTF-8 are escaped."""
    values: list[Any]
    if pa.types.is_dictionary(column.type):
        values = column.dictionary_decode().cast(pa.binary()).to_pylist()
        return [value.decode(errors="backslashreplace") if value else None for value in values]
    values = column.to_pylist()
    return values


def map_to_ids(function: Callable[..., int], *columns: pa.Array) -> Array:
    """Return `function(*row)` for each row as int32, calling it once for each distinct row."""
    groups, results = _for_each_distinct(function, columns)
    return np.array(results, np.int32).take(groups)


def map_to_text(function: Callable[..., str], *columns: pa.Array) -> pa.Array:
    """Return `function(*row)` for each row as text, calling it once for each distinct row."""
    return labels(*_for_each_distinct(function, columns))
