"""The view of a trace that correlators, analyses and converters get."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pyarrow as pa

from tracekit.columns.intervals import Window
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Columns

# No batch is longer, so that work on one stays small.
BATCH_ROWS = 1 << 17

# The values of a query's `?`, in order, or of its `$name`.
Parameters = Sequence[object] | Mapping[str, object]


class Tables(ABC):
    """Every declared table can be read, if only empty. Text columns are `TEXT`."""

    @abstractmethod
    def event_tables(self) -> list[str]:
        """List the tables of raw records, such as `xen.sched_switch`, sorted by name."""

    @abstractmethod
    def schema(self, name: str) -> pa.Schema: ...

    @abstractmethod
    def batches(
        self, name: str, columns: Sequence[str] | None = None, source: str | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Stream a table, or only the rows of one source. Unasked columns cost nothing.

        No batch is empty. Each batch of a decoded table is from one source, and rows come in the
        order in which its reader gave them. A store gives the same batches as its captures, but
        not the same dictionaries.
        """

    @abstractmethod
    def sql_batches(self, query: str, **relations: pa.Table) -> pa.RecordBatchReader:
        """Run DuckDB SQL over the tables and `relations`. Large sorts and joins spill to disk.

        Text comes back as plain strings. A private column exists only if the query names it.
        """

    def sql(self, query: str, **relations: pa.Table) -> pa.Table:
        return self.sql_batches(query, **relations).read_all()

    def table(
        self, name: str, columns: Sequence[str] | None = None, source: str | None = None
    ) -> pa.Table:
        """Read a table whole. Its memory is outside the budget."""
        schema = self.schema(name)
        if columns is not None:
            schema = pa.schema([schema.field(column) for column in columns])
        return pa.Table.from_batches(self.batches(name, columns, source), schema)

    def rows(self, name: str) -> list[dict[str, Any]]:
        """Read a small table, such as `sources`, as Python objects."""
        return [row for batch in self.batches(name) for row in batch.to_pylist()]

    def has_rows(self, name: str, source: str | None = None) -> bool:
        return any(True for _ in self.batches(name, self.schema(name).names[-1:], source))


class DerivedSink(Protocol):
    """Takes what a derivation computes."""

    def emit(self, table: str, columns: Columns) -> None:
        """Append rows, as `Sink.emit` does, but with times that are already placed."""

    def fill(self, table: str, columns: Columns, source: str | None = None) -> None:
        """Give `Derivation.columns` for the next of the batches that `batches` yields.

        A table that has the column `source` is filled source by source.
        """

    def report(
        self, problem: Problem, count: int = 1, source: str | None = None, **details: object
    ) -> None:
        """Count something that was skipped or guessed."""


@dataclass(frozen=True)
class Derivation:
    """Computes `outputs` when one is first read, unless all of its `inputs` are empty.

    `run` may read any table, and the rows that it has emitted so far. It also fills `columns` of
    tables that are not its own, and runs when one of those is read.
    """

    outputs: tuple[str, ...]
    inputs: tuple[str, ...]
    run: Callable[[Tables, DerivedSink], None]
    columns: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


class Excerpt(Tables):
    """Some sources, tables or times of `whole`. With no `windows`, all of the time is kept."""

    whole: Tables
    windows: Sequence[Window] | None


class Abridgement(Excerpt):
    """The slowest requests of `whole`, and all of it in `windows`. A timeline adds an overview."""

    # Says in words what is kept, and what is not.
    left_out: str
    # The tables that lost no row, and the room that the overview has.
    kept_whole: frozenset[str]
    overview_bytes: int


def unselected(tables: Tables) -> Tables:
    return unselected(tables.whole) if isinstance(tables, Excerpt) else tables


def selected_windows(tables: Tables) -> Sequence[Window] | None:
    return tables.windows if isinstance(tables, Excerpt) else None
