"""Reading a store."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tracekit.columns.arrow import codes_and_names, contiguous
from tracekit.errors import InputError
from tracekit.model.catalog import TABLES
from tracekit.model.schema import TEXT, is_event_table
from tracekit.model.tables import BATCH_ROWS
from tracekit.store.disk.manifest import MANIFEST_NAME, read_manifest, table_file_name
from tracekit.store.memory.columns import conform, declarable
from tracekit.store.memory.layer import Layer


class StoredTables(Layer):
    """Columns are matched by name: a missing one is null, and an unknown one is ignored."""

    def __init__(self, folder: Path) -> None:
        # Tables are read on demand, by when the current folder or the store may be another.
        self._folder = folder.absolute()
        self._edition = _edition(folder)
        self.manifest = read_manifest(folder)
        self._footers: dict[str, pq.FileMetaData] = {}

    def event_tables(self) -> list[str]:
        return sorted(filter(is_event_table, self.manifest.tables))

    def event_schema(self, name: str) -> pa.Schema:
        common = TABLES["events"].schema
        stored = self._footer(name).schema.to_arrow_schema()
        fields = [(f.name, declarable(f.type)) for f in stored if f.name not in common.names]
        return pa.schema([*common, *fields])

    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        if name not in self.manifest.tables:
            return iter(())
        return self._read(name, self._footer(name), schema, source)

    def _read(
        self, name: str, footer: pq.FileMetaData, schema: pa.Schema, source: str | None
    ) -> Iterator[pa.RecordBatch]:
        stored = footer.schema.to_arrow_schema()
        present = [column for column in schema.names if column in stored.names]
        text = [field.name for field in stored if declarable(field.type) == TEXT]
        by_source = "source" in stored.names and (source is not None or "machine" in stored.names)
        with (
            self._damage_explained(name) as path,
            pq.ParquetFile(path, metadata=footer, read_dictionary=text) as file,
        ):
            for group in range(footer.num_row_groups):
                runs = [(0, footer.row_group(group).num_rows)]
                if by_source:
                    runs = _source_runs(file.read_row_group(group, ["source"])["source"], source)
                table = file.read_row_group(group, present) if runs else None
                for start, end in runs:
                    for at in range(start, end, BATCH_ROWS):
                        yield _conformed(table, at, min(BATCH_ROWS, end - at), schema)

    def _footer(self, name: str) -> pq.FileMetaData:
        if name not in self._footers:
            with self._damage_explained(name) as path:
                self._footers[name] = pq.read_metadata(path)
        return self._footers[name]

    @contextmanager
    def _damage_explained(self, name: str) -> Iterator[Path]:
        path = self._folder / table_file_name(name)
        if _edition(self._folder) != self._edition:
            cause = "the store was replaced or removed after it was opened"
            raise InputError(str(self._folder), cause, "open it again")
        try:
            yield path
        except (OSError, pa.ArrowException) as error:
            state = "damaged" if path.exists() else "missing"
            cause = f"this part of the store is {state}"
            raise InputError(str(path), cause, "convert the captures again") from error


def _edition(store: Path) -> tuple[int, int] | None:
    try:
        status = (store / MANIFEST_NAME).stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def _source_runs(sources: pa.ChunkedArray, wanted: str | None) -> list[tuple[int, int]]:
    """Find the stretches of one source. A file that another tool rewrote may mix them."""
    codes, names = codes_and_names(sources)
    edges = [0, *(np.flatnonzero(np.diff(codes)) + 1).tolist(), len(codes)]
    return [
        (start, end)
        for start, end in pairwise(edges)
        if start < end and (wanted is None or (codes[start] >= 0 and names[codes[start]] == wanted))
    ]


def _conformed(table: pa.Table, start: int, rows: int, schema: pa.Schema) -> pa.RecordBatch:
    stored = {name: contiguous(table[name].slice(start, rows)) for name in table.column_names}
    columns = [conform(stored.get(field.name), field.type, rows) for field in schema]
    return pa.RecordBatch.from_arrays(columns, schema=schema)
