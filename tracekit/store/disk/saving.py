"""Writing a store: one Parquet file for each table that has rows, and a manifest."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.columns.parallel import ordered_map
from tracekit.model.catalog import TABLES
from tracekit.model.schema import TEXT
from tracekit.model.tables import BATCH_ROWS, Tables
from tracekit.store.disk.atomic import StagedFolder
from tracekit.store.disk.manifest import FORMAT_VERSION, MANIFEST_NAME, Manifest, table_file_name

# These mostly rise in small steps.
_DELTA_ENCODED = ("ts", "raw_ts", "_raw_end", "_order", "frame")


def save_store(
    tables: Tables,
    folder: StagedFolder,
    tracekit_version: str,
    options: dict[str, Any],
    on_written: Callable[[int], None],
) -> None:
    """`on_written` gets the size of each file as it is finished."""
    names = [name for name in (*TABLES, *tables.event_tables()) if name != "events"]
    streams = [(name, tables.batches(name)) for name in names]
    counts: dict[str, int] = {}
    for name, rows, size in ordered_map(
        lambda stream: _save_table(folder, *stream), streams, ahead=len(streams)
    ):
        on_written(size)
        if rows:
            counts[name] = rows
    with folder.file(MANIFEST_NAME) as file:
        file.write(Manifest(FORMAT_VERSION, tracekit_version, options, counts).to_json())


def _save_table(
    folder: StagedFolder, name: str, batches: Iterator[pa.RecordBatch]
) -> tuple[str, int, int]:
    """Write each batch as one row group, so that the store gives the same batches back."""
    first = next(batches, None)
    if first is None:
        return name, 0, 0
    schema, rows = first.schema, 0
    deltas = [column for column in _DELTA_ENCODED if column in schema.names]
    with folder.file(table_file_name(name)) as file:
        with pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            use_dictionary=[field.name for field in schema if field.type == TEXT],
            column_encoding={
                column: "DELTA_BINARY_PACKED"
                for column in deltas
                if schema.field(column).type == pa.int64()
            },
            # Without Arrow's schema in the file, every reader sees text as plain strings.
            store_schema=False,
        ) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch, row_group_size=BATCH_ROWS)
                rows += batch.num_rows
        return name, rows, file.tell()
