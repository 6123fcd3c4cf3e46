"""Asking one question of every store under a folder."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from tracekit._options import check_options
from tracekit._progress import Progress
from tracekit.batch.index import INDEX_NAME
from tracekit.batch.workers import Execution, Failure
from tracekit.model.diagnostics import Diagnostic, Problem
from tracekit.model.errors import TracekitError, UsageError
from tracekit.model.parallel import usable_cores
from tracekit.model.tables import Tables
from tracekit.store.archive import TRACE, ArchiveTables, EventSchemas
from tracekit.store.database import connect
from tracekit.store.finding import Store, find_stores

# Each of DuckDB's threads holds a row group and its own part of an aggregate.
_SQL_MB_PER_CORE = 400


class Archive:
    """`options` select from each trace. A trace that they do not fit has no rows."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        self._folder = folder
        self._stores = find_stores(folder)
        self._options = {name: options[name] for name in check_options(options)}
        self._event_schemas = EventSchemas(self._stores)

    def paths(self) -> list[Path]:
        """List what no output may replace."""
        return [self._folder / INDEX_NAME, *(store.path for store in self._stores)]

    def tables(self) -> Tables:
        connect().execute(f"set memory_limit = '{_SQL_MB_PER_CORE * usable_cores()}MB'")
        return _tables(self._stores, self._event_schemas, self._options)

    def each(self, query: str, execution: Execution, progress: Progress) -> pa.Table:
        """Run a query on every trace, and stack the results in order of `trace`."""
        # This finds a typo before any worker starts, and reads the event schemas that they need.
        ArchiveTables((), self._event_schemas).sql(query)
        ask = partial(_ask, query, self._event_schemas.read_so_far(), self._options)
        results = {}
        with closing(execution.run(ask, self._stores)) as outcomes:
            for store, outcome in outcomes:
                if isinstance(outcome, Failure):
                    raise TracekitError(f"{store.trace}: {outcome.reason}")
                results[store.trace] = outcome
                progress.begin(f"Queried {len(results):,} of {len(self._stores):,} traces")
        ordered = [results[store.trace] for store in self._stores]
        if answers := [result for result in ordered if not isinstance(result, UsageError)]:
            return _stacked(answers)
        raise ordered[0]

    def warnings(self) -> list[Diagnostic]:
        """Return what the traces warned of when they were converted."""
        rows = ArchiveTables(self._stores, self._event_schemas).sql(
            "select concat_ws(': ', trace, source) as subject, code, count, message "
            "from diagnostics where severity <> 'info'"
        )
        return [
            Diagnostic(Problem(code, "warning", "{message}"), subject, {"message": message}, count)
            for subject, code, count, message in map(dict.values, rows.to_pylist())
        ]


def _tables(stores: Sequence[Store], schemas: EventSchemas, options: Mapping[str, Any]) -> Tables:
    return ArchiveTables(stores, schemas, partial(_select, stores, options) if options else None)


def _select(stores: Sequence[Store], options: Mapping[str, Any]) -> dict[str, Tables]:
    """Raise `UsageError` if the options fit no trace at all."""
    from tracekit._pipeline import load_trace

    selected, misfits = {}, []
    for store in stores:
        try:
            selected[store.trace] = load_trace([store.path], options).tables
        except UsageError as error:
            misfits.append(error)
    if not selected:
        raise misfits[0]
    return selected


def _ask(
    query: str, schemas: EventSchemas, options: Mapping[str, Any], store: Store
) -> pa.Table | UsageError:
    try:
        rows = _tables([store], schemas, options).sql(query)
    except UsageError as error:
        return error
    if TRACE in rows.column_names:
        return rows
    return rows.add_column(0, TRACE, pa.repeat(store.trace, rows.num_rows))


def _stacked(results: Sequence[pa.Table]) -> pa.Table:
    """Columns differ only where the data decides them, as in a PIVOT."""
    try:
        return pa.concat_tables(results, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise TracekitError(f"the results of --each do not fit together: {error}") from error
