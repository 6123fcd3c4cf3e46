"""Rows as CSV, JSON or Parquet, a batch at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from tracekit.columns.arrow import in_plain_text, to_numpy
from tracekit.columns.parallel import ordered_map
from tracekit.store.disk.atomic import whole_file
from tracekit.store.sql.database import connect, quoted

# A spreadsheet runs a cell that starts with one of these, even in quotes.
_FORMULA_START = r"^([=+\-@\t\r])"


def save_rows(rows: pa.RecordBatchReader, path: Path, file_format: str) -> None:
    """Write `csv`, `json` or `parquet`. The file appears whole or not at all."""
    with whole_file(path) as file:
        if file_format == "parquet":
            import pyarrow.parquet as pq

            with pq.ParquetWriter(file, rows.schema, compression="zstd") as writer:
                for batch in rows:
                    writer.write_batch(batch)
        else:
            is_csv = file_format == "csv"
            file.writelines(csv_chunks(rows.schema, rows) if is_csv else json_chunks(rows))


def csv_chunks(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    yield b",".join(map(_header_cell, schema.names)) + b"\n"

    def lines(batch: pa.RecordBatch) -> bytes:
        columns = [_csv_column(column) for column in in_plain_text(batch).columns]
        buffer = pa.BufferOutputStream()
        pyarrow.csv.write_csv(
            pa.RecordBatch.from_arrays(columns, schema.names),
            buffer,
            pyarrow.csv.WriteOptions(include_header=False),
        )
        text: bytes = buffer.getvalue().to_pybytes()
        return text

    yield from ordered_map(lines, batches)


def json_chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[bytes]:
    """Yield one array of objects. NaN and infinity, which JSON lacks, become null."""
    opening = b"[\n"
    for batch in batches:
        if batch.num_rows:
            columns = [_finite(column) for column in in_plain_text(batch).columns]
            finite = pa.RecordBatch.from_arrays(columns, batch.schema.names)
            objects = _evaluate("to_json(_rows)", finite)
            lines = pa.ListArray.from_arrays([0, len(objects)], objects)
            yield opening + pc.binary_join(lines, ",\n")[0].as_buffer().to_pybytes()
            opening = b",\n"
    yield b"[]\n" if opening == b"[\n" else b"\n]\n"


def as_strings(column: pa.Array) -> pa.Array:
    return _evaluate("value", pa.record_batch({"value": column}))


def _header_cell(name: str) -> bytes:
    return (name if name.isidentifier() else quoted(name)).encode()


def _csv_column(column: pa.Array) -> pa.Array:
    kind = column.type
    if pa.types.is_nested(kind):
        return _evaluate("to_json(value)", pa.record_batch({"value": column}))
    if pa.types.is_binary(kind) or pa.types.is_interval(kind) or pa.types.is_dictionary(kind):
        column = as_strings(column)
    if pa.types.is_string(column.type):
        return pc.replace_substring_regex(column, _FORMULA_START, r"'\1")
    return column


def _finite(column: pa.Array) -> pa.Array:
    if not pa.types.is_floating(column.type):
        return column
    return pc.if_else(np.isfinite(to_numpy(column, 0)), column, None)


def _evaluate(expression: str, batch: pa.RecordBatch) -> pa.Array:
    """Have DuckDB turn each row into text."""
    with connect() as connection:
        connection.register("_rows", pa.table(batch))
        text = connection.sql(f"select ({expression})::varchar from _rows").to_arrow_table()
        return text.column(0).combine_chunks()
