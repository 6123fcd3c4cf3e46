"""What every implementation of `Tables` shares: the `events` view and SQL."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tracekit.columns.arrow import narrowed
from tracekit.model.catalog import TABLES
from tracekit.model.schema import unknown_table
from tracekit.model.tables import BATCH_ROWS, Tables
from tracekit.store.memory.events import merge_events


class Layer(Tables):
    """Layers stack: decoded or stored rows at the bottom, then derived tables, then a selection."""

    @abstractmethod
    def event_schema(self, name: str) -> pa.Schema:
        """Return the schema of one of `event_tables`."""

    @abstractmethod
    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        """Stream the columns in `schema` of any table but `events`.

        Whatever must be computed first is computed by this call, not by the iterator, which
        DuckDB advances on its own threads.
        """

    def schema(self, name: str) -> pa.Schema:
        if name in TABLES:
            return TABLES[name].schema
        if name in self.event_tables():
            return self.event_schema(name)
        raise unknown_table(name, [*TABLES, *self.event_tables()])

    def batches(
        self, name: str, columns: Sequence[str] | None = None, source: str | None = None
    ) -> Iterator[pa.RecordBatch]:
        schema = self.schema(name)
        if columns is not None:
            schema = narrowed(schema, columns)
        if name == "events":
            return self._events(schema.names, source)
        return self.scan(name, schema, source)

    def sql_batches(self, query: str, **relations: pa.Table) -> pa.RecordBatchReader:
        from tracekit.store.sql.running import run_query

        return run_query(self, query, relations)

    def _events(self, columns: list[str], source: str | None) -> Iterator[pa.RecordBatch]:
        wanted = narrowed(TABLES["events"].schema, [*columns, "_order"])
        for row in self.rows("sources"):
            if source in (None, row["source"]):
                streams = (self.scan(name, wanted, row["source"]) for name in self.event_tables())
                yield from merge_events(streams, columns)


def literal_batches(
    rows: Sequence[Mapping[str, Any]], schema: pa.Schema, source: str | None
) -> Iterator[pa.RecordBatch]:
    """Stream a small table that is held as Python objects."""
    chosen = [row for row in rows if source in (None, row.get("source"))]
    for start in range(0, len(chosen), BATCH_ROWS):
        yield pa.RecordBatch.from_pylist(chosen[start : start + BATCH_ROWS], schema)
