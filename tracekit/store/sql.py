"""Running a query over a trace's tables."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import duckdb
import pyarrow as pa

from tracekit.model.catalog import TABLES
from tracekit.model.errors import TracekitError
from tracekit.model.schema import is_event_table
from tracekit.model.tables import BATCH_ROWS, Tables
from tracekit.store.database import connect, query_failed, quoted
from tracekit.store.layer import narrowed, unknown_table
from tracekit.store.query_needs import QueryNeeds, needs_of

_MISSING_TABLE = re.compile(r'Table with name "?([^\s"]+)"? does not exist')

# Only lasting views can have a schema, as in `xen.sched_switch`, and every connection sees those.
_shared_views = threading.RLock()


@dataclass(frozen=True)
class _Scannable:
    """A table that DuckDB can stream any number of times."""

    tables: Tables
    name: str
    schema: pa.Schema

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        batches = self.tables.batches(self.name, self.schema.names)
        return pa.RecordBatchReader.from_batches(self.schema, batches).__arrow_c_stream__()


# Makes these columns of a table visible on a connection, as a temporary view of its name.
Binder = Callable[[duckdb.DuckDBPyConnection, str, pa.Schema], None]


def run_query(
    tables: Tables, query: str, relations: Mapping[str, pa.Table], binder: Binder | None = None
) -> pa.RecordBatchReader:
    """Without a `binder`, DuckDB streams the tables' batches."""

    def stream(connection: duckdb.DuckDBPyConnection, name: str, schema: pa.Schema) -> None:
        # Derivations run queries too, so they must be over before this one starts.
        tables.batches(name, schema.names)
        connection.register(name, _Scannable(tables, name, schema))

    connection = connect()
    execute = partial(_execute, connection, query, tables, binder or stream)
    known = [name for name in (*TABLES, *tables.event_tables()) if name not in relations]
    try:
        for name, relation in relations.items():
            connection.register(name, relation)
        needs = needs_of(connection, query)
        try:
            result = execute(known, needs)
        except duckdb.BinderException:
            # With every column in sight, DuckDB suggests the right ones for a misspelt name.
            result = execute(known, replace(needs, every_column=True))
    except duckdb.Error as error:
        if missing := _MISSING_TABLE.search(str(error)):
            raise unknown_table(missing[1], known) from error
        raise query_failed(error) from error
    return pa.RecordBatchReader.from_batches(result.schema, _streamed(result, connection))


def _execute(
    connection: duckdb.DuckDBPyConnection,
    query: str,
    tables: Tables,
    bind: Binder,
    known: list[str],
    needs: QueryNeeds,
) -> pa.RecordBatchReader:
    names = list(filter(needs.wants_table, known))
    for name in names:
        schema = tables.schema(name)
        bind(connection, name, narrowed(schema, needs.columns_of(schema.names)))
    event_tables = list(filter(is_event_table, names))
    if not event_tables:
        return _start(connection, query)
    with _shared_views:
        cleaner = connect()
        groups = {quoted(name.partition(".")[0]) for name in event_tables}
        try:
            for group in groups:
                connection.execute(f"create schema if not exists {group}")
            for name in event_tables:
                view = ".".join(map(quoted, name.split(".", 1)))
                connection.execute(f"create or replace view {view} as from temp.{quoted(name)}")
            return _start(connection, query)
        finally:
            for group in groups:
                cleaner.execute(f"drop schema if exists {group} cascade")


def _start(connection: duckdb.DuckDBPyConnection, query: str) -> pa.RecordBatchReader:
    relation: duckdb.DuckDBPyRelation | None = connection.sql(query)
    if relation is None:
        raise TracekitError("the SQL gives no rows; end it with a query, such as a SELECT")
    return relation.to_arrow_reader(BATCH_ROWS)


def _streamed(
    result: pa.RecordBatchReader, connection: duckdb.DuckDBPyConnection
) -> Iterator[pa.RecordBatch]:
    with connection:
        try:
            yield from result
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            raise query_failed(error) from error
