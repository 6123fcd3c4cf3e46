"""Building text a column at a time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.model.arrays import Array, Int64s, is_valid

_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)


def joined(*parts: pa.Array | str) -> pa.Array:
    """Concatenate constants and columns of one type. A row is null if any of its parts is."""
    kind = next(part.type for part in parts if isinstance(part, pa.Array))
    texts = [pa.scalar(part, kind) if isinstance(part, str) else part for part in (*parts, "")]
    return pc.binary_join_element_wise(*texts)


def byte_ranges(column: pa.Array) -> tuple[Array, Int64s]:
    """Return bytes and bounds of text or binary: row `i` is `bytes[bounds[i]:bounds[i + 1]]`."""
    column = column.cast(pa.large_binary())
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
    return np.frombuffer(data or b"", np.uint8), bounds


def in_hex(column: pa.Array) -> pa.Array:
    """Spell out bytes as text, with two digits for each."""
    data, bounds = byte_ranges(column)
    digits = _HEX_PAIRS[data[bounds[0] : bounds[-1]]]
    valid = np.packbits(is_valid(column), bitorder="little")
    buffers = [pa.py_buffer(part) for part in (valid, 2 * (bounds - bounds[0]), digits)]
    return pa.Array.from_buffers(pa.large_string(), len(column), buffers).cast(pa.string())
