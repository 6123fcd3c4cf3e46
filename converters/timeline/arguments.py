"""The kinds of argument that a writer must tell apart."""

from enum import Enum, auto

import numpy as np
import pyarrow as pa

from tracekit.model.arrays import Int64s, is_valid, numbers

_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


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
    lengths = numbers(column.value_lengths(), 0)
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), column.flatten()


def in_hex(column: pa.Array) -> pa.Array:
    """Spell out bytes as text, with two digits for each."""
    column = column.cast(pa.large_binary())
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
    digits = _HEX_PAIRS[np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]]
    valid = np.packbits(is_valid(column), bitorder="little")
    buffers = [pa.py_buffer(part) for part in (valid, 2 * (bounds - bounds[0]), digits)]
    return pa.Array.from_buffers(pa.large_string(), len(column), buffers).cast(pa.string())
