"""Running a query over a trace's tables."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import duckdb
import pyarrow as pa

from tracekit.columns.arrow import narrowed
from tracekit.errors import TracekitError
from tracekit.model.catalog import TABLES
from tracekit.model.schema import is_event_table, unknown_table
from tracekit.model.tables import BATCH_ROWS, Parameters, Tables
from tracekit.store.sql.database import connect, interruptibly, query_failed, quoted
from tracekit.store.sql.query_needs import QueryNeeds, needs_of

_MISSING_TABLE = re.compile(r'Table with name "?([^\s"]+)"? does not exist')
# Once rows stream, DuckDB's errors arrive as Arrow's, and only their text tells them apart.
_FAILURES = (duckdb.Error, pa.ArrowException, OSError)
_OUT_OF_MEMORY = "Out of Memory Error"
# A result's text is not dictionary-encoded, so its batches are shorter than a table's.
_RESULT_ROWS = BATCH_ROWS // 4


@dataclass(frozen=True)
class _Scannable:
    """A table that DuckDB can stream any number of times.

    DuckDB turns an error in the stream into the text of a traceback, so `faults` keeps ours.
    """

    tables: Tables
    name: str
    schema: pa.Schema
    faults: list[TracekitError]

    def __arrow_c_schema__(self) -> object:
        return self.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return pa.RecordBatchReader.from_batches(self.schema, self._batches()).__arrow_c_stream__()

    def _batches(self) -> Iterator[pa.RecordBatch]:
        try:
            yield from self.tables.batches(self.name, self.schema.names)
        except TracekitError as error:
            self.faults.append(error)
            raise


# Makes these columns of a table visible on a connection, as a temporary view of its name.
Binder = Callable[[duckdb.DuckDBPyConnection, str, pa.Schema], None]


def run_query(
    tables: Tables,
    query: str,
    relations: Mapping[str, pa.Table],
    binder: Binder | None = None,
    budgeted: bool = True,
    parameters: Parameters | None = None,
) -> pa.RecordBatchReader:
    """Start a query. Without a `binder`, DuckDB streams the tables' batches.

    A `budgeted` query that can neither stream nor spill runs again with the machine's memory.
    """
    faults: list[TracekitError] = []

    def stream(connection: duckdb.DuckDBPyConnection, name: str, schema: pa.Schema) -> None:
        # Derivations run queries too, so they must be over before this one starts.
        tables.batches(name, schema.names)
        connection.register(name, _Scannable(tables, name, schema, faults))

    connection = connect(budgeted)
    execute = partial(_execute, connection, query, parameters, tables, binder or stream)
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
        # Sorts, joins and aggregates have done their work by the time of the first row.
        first = _next_batch(connection, result)
    except _FAILURES as error:
        connection.close()
        if budgeted and _OUT_OF_MEMORY in str(error):
            return run_query(tables, query, relations, binder, False, parameters)
        if missing := _MISSING_TABLE.search(str(error)):
            raise unknown_table(missing[1], known) from error
        raise faults[0] if faults else query_failed(error) from error
    rest = _streamed(first, result, connection, faults)
    return pa.RecordBatchReader.from_batches(result.schema, rest)


def _execute(
    connection: duckdb.DuckDBPyConnection,
    query: str,
    parameters: Parameters | None,
    tables: Tables,
    bind: Binder,
    known: list[str],
    needs: QueryNeeds,
) -> pa.RecordBatchReader:
    names = list(filter(needs.wants_table, known))
    for name in names:
        schema = tables.schema(name)
        bind(connection, name, narrowed(schema, needs.columns_of(schema.names)))
    # Only lasting views can have a schema, as in `xen.sched_switch`.
    event_tables = list(filter(is_event_table, names))
    with _own_catalog(connection) if event_tables or needs.tables is None else nullcontext():
        for group in {name.partition(".")[0] for name in event_tables}:
            connection.execute(f"create schema {quoted(group)}")
        for name in event_tables:
            view = ".".join(map(quoted, name.split(".", 1)))
            connection.execute(f"create view {view} as from temp.{quoted(name)}")
        return interruptibly(connection, partial(_start, connection, query, parameters))


@contextmanager
def _own_catalog(connection: duckdb.DuckDBPyConnection) -> Iterator[None]:
    """Keep what the block creates from every other query. One that has started can finish."""
    name = f"query_{secrets.token_hex(8)}"
    other = connection.cursor()
    connection.execute(f"attach ':memory:' as {name}; use {name}")
    try:
        yield
    finally:
        with other:
            other.execute(f"detach {name}")


def _start(
    connection: duckdb.DuckDBPyConnection, query: str, parameters: Parameters | None
) -> pa.RecordBatchReader:
    relation: duckdb.DuckDBPyRelation | None = connection.sql(query, params=parameters)
    if relation is None:
        raise TracekitError("the SQL gives no rows; end it with a query, such as a SELECT")
    return relation.to_arrow_reader(_RESULT_ROWS)


def _next_batch(
    connection: duckdb.DuckDBPyConnection, result: pa.RecordBatchReader
) -> pa.RecordBatch | None:
    return interruptibly(connection, lambda: next(result, None))


def _streamed(
    batch: pa.RecordBatch | None,
    rest: pa.RecordBatchReader,
    connection: duckdb.DuckDBPyConnection,
    faults: list[TracekitError],
) -> Iterator[pa.RecordBatch]:
    with connection:
        try:
            while batch is not None:
                yield batch
                batch = _next_batch(connection, rest)
        except _FAILURES as error:
            raise faults[0] if faults else query_failed(error) from error
