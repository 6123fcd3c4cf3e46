"""Printing rows in the format that `--format` names."""

import sys
from collections.abc import Iterable

import pyarrow as pa

from tracekit.cli.flags import RowFormat
from tracekit.cli.terminal import print_table
from tracekit.text import printable

# A longer result is laid out in pages, each with its own header, so that it can stream.
_PAGE_ROWS = 10_000


def print_rows(rows: pa.RecordBatchReader | pa.Table, row_format: RowFormat) -> None:
    batches = rows.to_batches() if isinstance(rows, pa.Table) else rows
    if row_format is RowFormat.TABLE:
        _print_pages(rows.schema.names, batches)
        return
    from tracekit.pipeline.export_rows import csv_chunks, json_chunks

    is_csv = row_format is RowFormat.CSV
    for chunk in csv_chunks(rows.schema, batches) if is_csv else json_chunks(batches):
        _write(chunk)
    sys.stdout.flush()


def _write(chunk: bytes) -> None:
    if sys.stdout.isatty():
        sys.stdout.write("\n".join(map(printable, chunk.decode().split("\n"))))
    else:
        sys.stdout.buffer.write(chunk)


def _print_pages(header: list[str], batches: Iterable[pa.RecordBatch]) -> None:
    page: list[tuple[object, ...]] = []
    for batch in batches:
        for row in zip(*map(_cells, batch.columns), strict=True):
            if len(page) == _PAGE_ROWS:
                print_table(header, page)
                page = []
            page.append(row)
    print_table(header, page)


def _cells(column: pa.Array) -> list[object]:
    """Python's dates and times hold neither nanoseconds nor infinity, so DuckDB spells those."""
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        from tracekit.pipeline.export_rows import as_strings

        return list(as_strings(column).to_pylist())
