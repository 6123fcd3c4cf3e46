"""The kinds of argument that a writer must tell apart."""

from enum import Enum, auto

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, to_numpy
from tracekit.columns.strings import in_hex


class Kind(Enum):
    BOOLEAN = auto()
    INTEGER = auto()
    ADDRESS = auto()
    REAL = auto()
    TEXT = auto()
    LIST = auto()


def classify(column: pa.Array) -> tuple[Kind, pa.Array]:
    """Return a column's kind, and the column itself, or its text if it holds bytes."""
    kind = column.type
    if pa.types.is_boolean(kind):
        return Kind.BOOLEAN, column
    if pa.types.is_integer(kind):
        return Kind.ADDRESS if kind == pa.uint64() else Kind.INTEGER, column
    if pa.types.is_floating(kind):
        return Kind.REAL, column
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return Kind.LIST, column
    if kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
        return Kind.TEXT, in_hex(column)
    return Kind.TEXT, column


def list_items(column: pa.Array) -> tuple[Int64s, pa.Array]:
    """Return bounds and items: row `i` holds `items[bounds[i]:bounds[i + 1]]`."""
    lengths = to_numpy(column.value_lengths(), 0)
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), column.flatten()
