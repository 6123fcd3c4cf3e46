"""Moving columns between NumPy and Arrow without a Python object per row."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tracekit.columns._packing import fill_nulls

# Text is dictionary-encoded on every bulk path. Users and Parquet files see plain strings.
TEXT = pa.dictionary(pa.int32(), pa.string())

Array = NDArray[Any]
Int64s = NDArray[np.int64]
Mask = NDArray[np.bool_]


def nullable(values: Array, valid: Mask | None = None) -> pa.Array:
    """Wrap `values` as an Arrow array that is null wherever `valid` is false."""
    values = np.ascontiguousarray(values)
    data = np.packbits(values, bitorder="little") if values.dtype == np.bool_ else values
    bitmap = None
    if valid is not None and not valid.all():
        bitmap = pa.py_buffer(np.packbits(valid, bitorder="little"))
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [bitmap, pa.py_buffer(data)])


def null_if_negative(values: Array) -> pa.Array:
    """Wrap `values` as an Arrow array in which a negative number means unknown."""
    return nullable(values, values >= 0 if values.min(initial=0) < 0 else None)


def labels(codes: Array, names: Sequence[str] | pa.Array) -> pa.DictionaryArray:
    """Make the text column `names[codes]`. A negative code is null."""
    dictionary = names if isinstance(names, pa.Array) else pa.array(names, pa.string())
    indices = null_if_negative(codes.astype(np.int32, copy=False))
    return pa.DictionaryArray.from_arrays(indices, dictionary, safe=False)


def to_numpy(column: pa.Array | pa.ChunkedArray, null: int | float = -1) -> Array:
    """Return a numeric column as a read-only NumPy array, with `null` in place of nulls."""
    array = contiguous(column)
    if array.null_count:
        return _filled(array, null)
    values: Array = array.to_numpy(zero_copy_only=False)
    return values


def _filled(array: pa.Array, null: int | float) -> Array:
    kind = _numpy_type(array.type)
    filler = np.array([null]).astype(kind)
    if array.null_count == len(array):
        return np.full(len(array), filler[0])
    if kind == np.bool_:
        return np.where(is_valid(array), _bits(array, 1), filler)
    # The kernel works on whole bytes of the bitmap.
    (skipped, offset), (bitmap, data) = divmod(array.offset, 8), array.buffers()
    rows, word = offset + len(array), f"u{kind.itemsize}"
    valid = np.frombuffer(bitmap, np.uint8, -(-rows // 8), skipped)
    values = np.empty(8 * len(valid), word)
    values[:rows] = np.frombuffer(data, word, rows, 8 * skipped * kind.itemsize)
    fill_nulls(values, valid, int(filler.view(word)[0]))
    return values[offset:rows].view(kind)


@cache
def _numpy_type(kind: pa.DataType) -> np.dtype[Any]:
    # `to_pandas_dtype` would need pandas before pyarrow 26.
    found: np.dtype[Any] = pa.nulls(0, kind).to_numpy(zero_copy_only=False).dtype
    return found


def is_valid(column: pa.Array | pa.ChunkedArray) -> Mask:
    """Tell which rows are not null."""
    if column.null_count in (0, len(column)):
        return np.full(len(column), column.null_count == 0)
    return _bits(contiguous(column), 0)


def _bits(array: pa.Array, buffer: int) -> Mask:
    bitmap = np.frombuffer(array.buffers()[buffer], np.uint8)[array.offset // 8 :]
    skipped = array.offset % 8
    return np.unpackbits(bitmap, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def codes_and_names(column: pa.Array | pa.ChunkedArray) -> tuple[Array, list[str]]:
    """Undo `labels`. Some of the names may be unused, and their order means nothing."""
    array = as_text(contiguous(column))
    return to_numpy(array.indices), array.dictionary.to_pylist()


def is_in(column: pa.Array | pa.ChunkedArray, *wanted: str) -> Mask:
    """Tell which rows of a text column hold one of `wanted`."""
    codes, names = codes_and_names(column)
    fits = [name in wanted for name in names]
    if not any(fits) or all(fits):
        return is_valid(column) & any(fits)
    if sum(fits) == 1:
        matches: Mask = codes == fits.index(True)
    else:
        matches = np.array([*fits, False]).take(codes)
    return matches


def filtered(rows: pa.RecordBatch, wanted: Mask) -> pa.RecordBatch:
    """Keep some rows. Arrow is slow to convert a NumPy mask itself, and copies even to keep all."""
    return rows if wanted.all() else rows.filter(nullable(wanted))


def as_text(array: pa.Array) -> pa.DictionaryArray:
    """Dictionary-encode any array as `TEXT`."""
    if array.type == TEXT:
        return array
    if pa.types.is_dictionary(array.type):
        return array.cast(TEXT)
    return array.cast(pa.string()).dictionary_encode()


def contiguous(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Join a column's chunks, copying only if there are several."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """Replace `TEXT` with the plain strings that users see."""
    return pa.schema([(f.name, pa.string() if f.type == TEXT else f.type) for f in schema])


def plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def known_or(column: pa.Array, others: pa.Array) -> pa.Array:
    """Fill in the nulls of a column from `others`. Text stays encoded if either has it all."""
    import pyarrow.compute as pc

    if column.null_count in (0, len(column)):
        return others if column.null_count else column
    return pc.coalesce(plain(column), plain(others))


def in_plain_text(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.cast(plain_schema(batch.schema))


def narrowed(schema: pa.Schema, columns: Sequence[str]) -> pa.Schema:
    """Keep the named columns, in that order, each once."""
    return pa.schema([schema.field(name) for name in dict.fromkeys(columns)])


# Rows of spans are wide, and several copies of a batch exist while it is worked on.
WIDE_BATCH_ROWS = 1 << 14


def small_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cut batches of wide rows. No result is empty."""
    for batch in batches:
        yield from (
            batch.slice(at, WIDE_BATCH_ROWS) for at in range(0, len(batch), WIDE_BATCH_ROWS)
        )


def whole_groups(batches: Iterable[pa.RecordBatch], key: str) -> Iterator[pa.RecordBatch]:
    """Cut batches small, but never inside a run of one value of `key`. No result is empty."""
    import pyarrow.compute as pc

    held: list[pa.RecordBatch] = []
    for batch in small_batches(batches):
        others = np.flatnonzero(to_numpy(pc.not_equal(batch[key], batch[key][-1])))
        last_run = int(others[-1]) + 1 if len(others) else 0
        if last_run:
            yield pa.concat_batches([*held, batch.slice(0, last_run)])
            held = []
        held.append(batch.slice(last_run))
    if held:
        yield pa.concat_batches(held)


def with_columns(batch: pa.RecordBatch, /, **columns: pa.Array) -> pa.RecordBatch:
    """Replace those of `columns` that the batch has."""
    arrays = [columns.get(name, batch[name]) for name in batch.schema.names]
    return pa.RecordBatch.from_arrays(arrays, schema=batch.schema)
