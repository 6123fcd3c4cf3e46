"""Printing rows in the format that `--format` names."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import pyarrow as pa

from tracekit.cli.flags import RowFormat
from tracekit.cli.terminal import print_table
from tracekit.text import format_bytes, format_duration, format_share, format_time, printable

# A longer result is laid out in pages, each with its own header, so that it can stream.
_PAGE_ROWS = 10_000

Speller = Callable[[Any], str | None]
# By the last word of a column's name.
_SPELLERS: dict[str, Speller] = {
    "ns": format_duration,
    "dur": format_duration,
    "ts": format_time,
    "bytes": format_bytes,
    "share": format_share,
}


def print_rows(
    rows: pa.RecordBatchReader | pa.Table, row_format: RowFormat, in_units: bool = False
) -> None:
    """`in_units` is for a table whose columns are named as ours are, and so tell their unit."""
    batches = rows.to_batches() if isinstance(rows, pa.Table) else rows
    if row_format is RowFormat.TABLE:
        _print_pages(rows.schema.names, batches, in_units)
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


def _print_pages(header: list[str], batches: Iterable[pa.RecordBatch], in_units: bool) -> None:
    spellers = [_speller(name) if in_units else None for name in header]
    header = [name.removesuffix("_ns") if in_units else name for name in header]
    page: list[tuple[object, ...]] = []
    for batch in batches:
        for row in zip(*map(_cells, batch.columns, spellers), strict=True):
            if len(page) == _PAGE_ROWS:
                print_table(header, page)
                page = []
            page.append(row)
    print_table(header, page)


def _speller(column: str) -> Speller | None:
    return _SPELLERS.get(column.rpartition("_")[2])


def _cells(column: pa.Array, spell: Speller | None) -> list[object]:
    """Python's dates and times hold neither nanoseconds nor infinity, so DuckDB spells those."""
    if spell:
        return [None if value is None else spell(value) for value in column.to_pylist()]
    try:
        return list(column.to_pylist())
    except (ValueError, OverflowError):
        from tracekit.pipeline.export_rows import as_strings

        return list(as_strings(column).to_pylist())
