"""Tables that are computed from others when they are first read."""

from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa

from tracekit.columns.arrow import filtered, is_in, narrowed, with_columns
from tracekit.columns.spool import Kept, Spool
from tracekit.model.diagnostics import DiagnosticLog, Problem
from tracekit.model.reading import Columns
from tracekit.model.tables import Derivation
from tracekit.store.memory.buffer import TableBuffer
from tracekit.store.memory.columns import conform, to_arrow
from tracekit.store.memory.layer import Layer, literal_batches


class DerivedTables(Layer):
    """Adds the outputs of `derivations` to `base`, and `log` as the table `diagnostics`.

    An output replaces any table of its name in `base`, which only its own derivation still sees
    until it emits to that name.
    """

    def __init__(
        self, base: Layer, derivations: Sequence[Derivation], log: DiagnosticLog, spool: Spool
    ) -> None:
        self._base = base
        self._waiting = list(derivations)
        self._log = log
        self._spool = spool
        self._buffers: dict[str, TableBuffer] = {}
        # By table and column, and then by source: the values for each batch.
        self._filled: dict[tuple[str, str], dict[str | None, list[Kept]]] = {}

    def event_tables(self) -> list[str]:
        return self._base.event_tables()

    def event_schema(self, name: str) -> pa.Schema:
        return self._base.event_schema(name)

    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        while due := [each for each in self._waiting if _is_needed(each, name, schema)]:
            self._run(due[0])
        if filled := [column for column in schema.names if (name, column) in self._filled]:
            return self._with_filled(name, schema, source, filled)
        return self._rows(name, schema, source)

    def _with_filled(
        self, name: str, schema: pa.Schema, source: str | None, filled: Sequence[str]
    ) -> Iterator[pa.RecordBatch]:
        whole = self.schema(name)
        wanted = narrowed(whole, [*schema.names, *{"source"}.intersection(whole.names)])
        positions: Counter[str | None] = Counter()
        for batch in self._rows(name, wanted, source):
            origin = batch["source"][0].as_py() if "source" in wanted.names else None
            columns = {}
            for column in filled:
                if kept := self._filled[name, column].get(origin):
                    values = self._spool.fetch(kept[positions[origin]])
                    columns[column] = conform(values, schema.field(column).type, len(batch))
            positions[origin] += 1
            yield with_columns(batch, **columns).select(schema.names)

    def _rows(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        if name == "diagnostics":
            return literal_batches(self._diagnostics(), schema, source)
        if name in self._buffers:
            return _buffered_batches(self._buffers[name], schema, source)
        return self._base.scan(name, schema, source)

    def emit(self, table: str, columns: Columns) -> None:
        if table not in self._buffers:
            self._buffers[table] = TableBuffer(table, self._spool)
        self._buffers[table].append(columns)

    def fill(self, table: str, columns: Columns, source: str | None = None) -> None:
        for name, values in columns.items():
            parts = self._filled.setdefault((table, name), {}).setdefault(source, [])
            parts.append(self._spool.keep(to_arrow(values)))

    def report(
        self, problem: Problem, count: int = 1, source: str | None = None, **details: object
    ) -> None:
        self._log.report(problem, count, source, **details)

    def _run(self, derivation: Derivation) -> None:
        position = self._waiting.index(derivation)
        del self._waiting[position]
        try:
            if any(map(self.has_rows, derivation.inputs)):
                derivation.run(self, self)
            # From here on, readers on any thread leave the buffers unchanged.
            for output in self._buffers.keys() & derivation.outputs:
                self._buffers[output].flush()
            # The next stage may be DuckDB's, which has a heap of its own.
            pa.default_memory_pool().release_unused()
        except BaseException:
            # An interrupted run must not pass for a finished one.
            self._waiting.insert(position, derivation)
            for output in derivation.outputs:
                self._buffers.pop(output, None)
            for table, columns in derivation.columns.items():
                for column in columns:
                    self._filled.pop((table, column), None)
            raise

    def _diagnostics(self) -> list[dict[str, object]]:
        machines = {row["source"]: row["machine"] for row in self._base.rows("sources")}
        return [
            {
                "source": entry.source,
                "machine": machines.get(entry.source),
                "severity": entry.problem.severity,
                "code": entry.problem.code,
                "count": entry.count,
                "message": entry.message,
            }
            # Sorted, as the order in which derivations run depends on what is asked first.
            for entry in sorted(self._log, key=lambda e: (e.source or "", e.problem.code))
        ]


def _is_needed(derivation: Derivation, name: str, schema: pa.Schema) -> bool:
    """Any derivation may have something to report, so `diagnostics` needs them all."""
    fills = not set(derivation.columns.get(name, ())).isdisjoint(schema.names)
    return fills or name in (*derivation.outputs, "diagnostics")


def _buffered_batches(
    buffer: TableBuffer, schema: pa.Schema, source: str | None
) -> Iterator[pa.RecordBatch]:
    for part in buffer.parts():
        columns = [buffer.column(part, name) for name in schema.names]
        batch = pa.RecordBatch.from_arrays(columns, schema=schema)
        if source is not None:
            batch = filtered(batch, is_in(buffer.column(part, "source"), source))
        if batch.num_rows:
            yield batch
