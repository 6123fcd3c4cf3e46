"""Grouping the rows of a batch by a few columns, without starting a SQL engine."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.model.arrays import Array, Int64s, nullable, numbers


def number_groups(
    rows: pa.RecordBatch, names: Sequence[str]
) -> tuple[Array, list[tuple[Any, ...]]]:
    """Number the distinct values of some columns. Return each row's number, and the values."""
    groups = np.zeros(len(rows), np.int64)
    for name in names:
        column = rows[name]
        codes = numbers(column.indices if pa.types.is_dictionary(column.type) else column)
        if len(codes) and (codes != codes[0]).any():
            keys = groups << 32 | codes.astype(np.uint32)
            groups = numbers(nullable(keys).dictionary_encode().indices).astype(np.int64)
    examples = np.zeros(groups.max(initial=-1) + 1, np.int64)
    examples[groups] = np.arange(len(groups))
    columns = (rows[name].take(examples).to_pylist() for name in names)
    return groups, list(zip(*columns, strict=True))


def rows_by_group(rows: pa.RecordBatch, names: Sequence[str]) -> Iterator[tuple[Any, Int64s]]:
    """Yield each distinct value of some columns, with its rows."""
    groups, values = number_groups(rows, names)
    # NumPy sorts short integers in linear time.
    order = np.argsort(groups.astype(np.min_scalar_type(len(values))), kind="stable")
    bounds = np.cumsum(np.bincount(groups))
    return zip(values, np.split(order, bounds[:-1]), strict=False)
