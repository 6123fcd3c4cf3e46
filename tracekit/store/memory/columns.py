"""Making a column of a declared type out of what was given."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import as_text, contiguous, nullable
from tracekit.model.reading import Values
from tracekit.model.schema import TEXT
from tracekit.model.tables import BATCH_ROWS

Constant = str | int | float | bool | None

_ZERO_CODES = nullable(np.zeros(BATCH_ROWS, np.int32))


def to_arrow(values: Values) -> pa.Array | Constant:
    """Turn what a sink was given into an Arrow array or a single Python value."""
    if isinstance(values, np.ndarray):
        return nullable(values)
    if isinstance(values, np.generic):
        return values.item()
    return contiguous(values) if isinstance(values, pa.ChunkedArray) else values


def natural_type(values: pa.Array | Constant) -> pa.DataType:
    """Choose the type of a column that no declaration covers."""
    given = values.type if isinstance(values, pa.Array) else pa.scalar(values).type
    return declarable(given)


def declarable(kind: pa.DataType) -> pa.DataType:
    """Map a type to one that comes back from Parquet unchanged."""
    if pa.types.is_dictionary(kind) or kind in (pa.string(), pa.large_string()):
        return TEXT
    if pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        item = declarable(kind.value_type)
        return pa.list_(pa.string() if item == TEXT else item)
    return pa.binary() if pa.types.is_fixed_size_binary(kind) else kind


def common_type(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Choose a type for a field that two kernels define differently. Text holds anything."""
    if first == second:
        return first
    kinds = (first, second)
    if pa.uint64() in kinds and any(map(pa.types.is_signed_integer, kinds)):
        return pa.decimal128(20)
    try:
        schemas = [pa.schema({"field": kind}) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return TEXT


def conform(values: pa.Array | Constant, kind: pa.DataType, rows: int) -> pa.Array:
    """Return `rows` values of type `kind`. `rows` is at most `BATCH_ROWS`."""
    if not isinstance(values, pa.Array):
        return _constant(values, kind, rows)
    if values.type == kind:
        return values
    if kind != TEXT:
        return values.cast(kind, safe=False)
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        values = pa.array([None if value is None else str(value) for value in values.to_pylist()])
    return as_text(values)


def _constant(value: Constant, kind: pa.DataType, rows: int) -> pa.Array:
    if value is None:
        return _nulls(kind).slice(0, rows)
    if kind == TEXT:
        return _repeated_text(str(value)).slice(0, rows)
    return pa.repeat(pa.scalar(value, kind), rows)


@lru_cache(maxsize=32)
def _nulls(kind: pa.DataType) -> pa.Array:
    return pa.nulls(BATCH_ROWS, kind)


@lru_cache(maxsize=1024)
def _repeated_text(value: str) -> pa.Array:
    return pa.DictionaryArray.from_arrays(_ZERO_CODES, pa.array([value]), safe=False)
