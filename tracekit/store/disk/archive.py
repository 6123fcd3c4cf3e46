"""Many stores as one set of tables, each with a column `trace`."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import duckdb
import pyarrow as pa

from tracekit.columns.arrow import narrowed, plain_schema
from tracekit.model.catalog import TABLES
from tracekit.model.schema import TEXT, is_event_table, unknown_table
from tracekit.model.tables import Tables
from tracekit.store.disk.manifest import STORE_SUFFIX, table_file_name
from tracekit.store.disk.stored import StoredTables
from tracekit.store.memory.columns import common_type, conform
from tracekit.store.sql.database import quoted
from tracekit.store.sql.running import run_query

TRACE = "trace"

_FILE_COLUMN = "_tracekit_file"


@dataclass(frozen=True)
class Store:
    """A store, and the `tables` that have a file in it. `trace` is its name below `root`."""

    trace: str
    root: Path
    path: Path
    tables: frozenset[str]


class EventSchemas:
    """The event tables of some stores, each with the union of its columns, read on first use."""

    def __init__(self, stores: Sequence[Store]) -> None:
        self._stores = stores
        self._schemas: dict[str, pa.Schema] = {}
        every_table = frozenset().union(*(store.tables for store in stores))
        self.names = sorted(filter(is_event_table, every_table))

    def of(self, name: str) -> pa.Schema:
        if name not in self._schemas:
            types: dict[str, pa.DataType] = {}
            for store in self._stores:
                if name in store.tables:
                    for field in StoredTables(store.path).event_schema(name):
                        known = types.get(field.name, field.type)
                        types[field.name] = common_type(known, field.type)
            self._schemas[name] = pa.schema(types)
        return self._schemas[name]

    def read_so_far(self) -> "EventSchemas":
        """Return a copy that is small enough to send to workers."""
        copy = EventSchemas(())
        copy.names, copy._schemas = list(self._schemas), self._schemas
        return copy


class ArchiveTables(Tables):
    """DuckDB reads the stores' files itself, unless `select` gives a part of each trace.

    The stores share one root. A table or column that one of them lacks is empty or null there.
    """

    def __init__(
        self,
        stores: Sequence[Store],
        event_schemas: EventSchemas,
        select: Callable[[], Mapping[str, Tables]] | None = None,
    ) -> None:
        self._stores = stores
        self._event_schemas = event_schemas
        self._select = select and cache(select)

    def event_tables(self) -> list[str]:
        return self._event_schemas.names

    def schema(self, name: str) -> pa.Schema:
        if name not in TABLES and name not in self.event_tables():
            raise unknown_table(name, [*TABLES, *self.event_tables()])
        own = TABLES[name].schema if name in TABLES else self._event_schemas.of(name)
        return pa.schema([(TRACE, TEXT), *(field for field in own if field.name != TRACE)])

    def batches(
        self, name: str, columns: Sequence[str] | None = None, source: str | None = None
    ) -> Iterator[pa.RecordBatch]:
        schema = self.schema(name) if columns is None else narrowed(self.schema(name), columns)
        traces = self._select() if self._select else _whole_traces(self._stores)
        return (
            batch
            for trace, tables in traces.items()
            if name in TABLES or name in tables.event_tables()
            for batch in _widened(trace, tables, name, schema, source)
        )

    def sql_batches(self, query: str, **relations: pa.Table) -> pa.RecordBatchReader:
        binder = None if self._select else self._bind_files
        return run_query(self, query, relations, binder, budgeted=False)

    def _bind_files(
        self, connection: duckdb.DuckDBPyConnection, name: str, schema: pa.Schema
    ) -> None:
        """`trace` is computed from the file's name, so DuckDB opens no file that a filter excludes.

        Stating the schema spares it a look at every footer.
        """
        files = [
            _literal(_as_glob(f"{store.path}/{_file_name(table)}"))
            for store in self._stores
            for table in _tables_behind(name, store)
        ]
        if not files:
            connection.register(name, plain_schema(schema).empty_table())
            return
        stored = pa.schema([f for f in schema if f.name != TRACE] or [self.schema(name).field(1)])
        types = connection.from_arrow(plain_schema(stored).empty_table()).types
        declared = ", ".join(
            f"{column}: {{name: {column}, type: {_literal(str(kind))}, default_value: null}}"
            for column, kind in zip(map(_literal, stored.names), types, strict=True)
        )
        below_root = f"{_FILE_COLUMN}[{len(str(self._stores[0].root).rstrip('/')) + 2}:]"
        trace = (
            f"regexp_replace({below_root}, '({re.escape(STORE_SUFFIX)})?/[^/]*$', '') as {TRACE}"
        )
        columns = ", ".join(trace if column == TRACE else quoted(column) for column in schema.names)
        connection.execute(
            f"create or replace temp view {quoted(name)} as select {columns} from read_parquet("
            f"[{', '.join(files)}], schema = map {{{declared}}}, "
            f"filename = '{_FILE_COLUMN}', hive_partitioning = false)"
        )


_file_name = cache(table_file_name)


def _whole_traces(stores: Sequence[Store]) -> Mapping[str, Tables]:
    return {store.trace: StoredTables(store.path) for store in stores}


def _widened(
    trace: str, tables: Tables, name: str, schema: pa.Schema, source: str | None
) -> Iterator[pa.RecordBatch]:
    stored = tables.schema(name).names
    present = [column for column in schema.names if column in stored] or stored[:1]
    for batch in tables.batches(name, present, source):
        given = dict(zip(present, batch.columns, strict=True)) | {TRACE: trace}
        arrays = [conform(given.get(field.name), field.type, batch.num_rows) for field in schema]
        yield pa.RecordBatch.from_arrays(arrays, schema=schema)


def _tables_behind(name: str, store: Store) -> list[str]:
    if name == "events":
        return sorted(filter(is_event_table, store.tables))
    return [name] if name in store.tables else []


def _as_glob(path: str) -> str:
    """DuckDB takes any path for a glob, and a backslash in a glob for a separator."""
    escaped = glob.escape(path)
    return path if escaped == path else escaped.replace("\\", "?")


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
