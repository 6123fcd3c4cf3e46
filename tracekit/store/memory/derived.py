"""Tables that are computed from others when they are first read."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from tracekit.columns.arrow import is_in
from tracekit.columns.spool import Spool
from tracekit.model.diagnostics import DiagnosticLog, Problem
from tracekit.model.reading import Columns
from tracekit.model.tables import Derivation
from tracekit.store.memory.buffer import TableBuffer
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

    def event_tables(self) -> list[str]:
        return self._base.event_tables()

    def event_schema(self, name: str) -> pa.Schema:
        return self._base.event_schema(name)

    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        # Any derivation may have something to report.
        while due := [d for d in self._waiting if name in d.outputs or name == "diagnostics"]:
            self._run(due[0])
        if name == "diagnostics":
            return literal_batches(self._diagnostics(), schema, source)
        if name in self._buffers:
            return _buffered_batches(self._buffers[name], schema, source)
        return self._base.scan(name, schema, source)

    def emit(self, table: str, columns: Columns) -> None:
        if table not in self._buffers:
            self._buffers[table] = TableBuffer(table, self._spool)
        self._buffers[table].append(columns)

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


def _buffered_batches(
    buffer: TableBuffer, schema: pa.Schema, source: str | None
) -> Iterator[pa.RecordBatch]:
    for part in buffer.parts():
        columns = [buffer.column(part, name) for name in schema.names]
        batch = pa.RecordBatch.from_arrays(columns, schema=schema)
        if source is not None:
            batch = batch.filter(is_in(buffer.column(part, "source"), source))
        if batch.num_rows:
            yield batch
