"""Asking one question of every store under a folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from tracekit.batch.execution import Execution
from tracekit.batch.index import INDEX_NAME
from tracekit.batch.source_options import SourceOptions, load_one_of_many, require_matches
from tracekit.batch.workers import Failure
from tracekit.errors import InputError, TracekitError, UsageError
from tracekit.inputs.files import display_name
from tracekit.inputs.walking import Walk
from tracekit.model.catalog import TABLES
from tracekit.model.diagnostics import Diagnostic, Problem
from tracekit.model.tables import Tables
from tracekit.pipeline.options import check_options
from tracekit.pipeline.progress import Progress
from tracekit.store.disk.archive import TRACE, ArchiveTables, EventSchemas, Store
from tracekit.store.disk.atomic import is_partial
from tracekit.store.disk.manifest import MANIFEST_NAME, STORE_SUFFIX, is_store, read_manifest


class _Part(NamedTuple):
    store: Store
    options: Mapping[str, Any]


class Archive:
    """The stores under a folder. `options` select from each, and may leave nothing of some."""

    def __init__(self, folder: Path, options: Mapping[str, Any]) -> None:
        self._folder = folder
        self._stores = _find_stores(folder)
        self._event_schemas = EventSchemas(self._stores)
        given = {name: options[name] for name in check_options(options)}
        if given.keys() & {"only", "skip"}:
            self._parts = self._narrowed(given)
        else:
            self._parts = [_Part(store, given) for store in self._stores]

    def paths(self) -> list[Path]:
        """List what no output may replace."""
        return [self._folder / INDEX_NAME, *(store.path for store in self._stores)]

    def tables(self) -> Tables:
        return _tables(self._parts, self._event_schemas)

    def each(self, query: str, execution: Execution, progress: Progress) -> pa.Table:
        """Run a query on every trace, and stack the results in order of `trace`."""
        # This finds a typo before any worker starts, and reads the event schemas that they need.
        ArchiveTables((), self._event_schemas).sql(query)
        ask = partial(_ask, query, self._event_schemas.read_so_far())
        results = {}
        with closing(execution.run(ask, self._parts)) as outcomes:
            for (store, _), outcome in outcomes:
                if isinstance(outcome, Failure):
                    raise TracekitError(f"{store.trace}: {outcome.reason}")
                results[store.trace] = outcome
                progress.begin(f"Queried {len(results):,} of {len(self._parts):,} traces")
        ordered = [results[part.store.trace] for part in self._parts]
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

    def _narrowed(self, options: Mapping[str, Any]) -> list[_Part]:
        """Give each store the globs that concern it, and leave out those that they exclude."""

        whole = ArchiveTables(self._stores, self._event_schemas)
        rows = whole.sql("select trace, list(source) as sources from sources group by all")
        sources = {row["trace"]: row["sources"] for row in rows.to_pylist()}
        require_matches(
            [*options.get("only", ()), *options.get("skip", ())],
            [source for own in sources.values() for source in own],
            [*TABLES, *whole.event_tables()],
        )
        narrowing = SourceOptions(options, list(sources.values()))
        parts = [(store, narrowing.for_sources(sources.get(store.trace))) for store in self._stores]
        if kept := [_Part(store, own) for store, own in parts if own is not None]:
            return kept
        raise UsageError("--only and --skip leave no source to read")


def _find_stores(folder: Path) -> list[Store]:
    """List them in order of `trace`. One that cannot be read is an error: totals would be wrong."""
    top = Path(os.path.abspath(folder))  # noqa: PTH100
    root = top.parent if is_store(top) else top
    stores: dict[str, Store] = {}
    for path in _store_paths(top):
        trace = str(path.relative_to(root)).removesuffix(STORE_SUFFIX)
        if trace in stores:
            raise InputError(str(path), f"another store is named {trace} too", "rename one")
        if str(path) != display_name(path):
            raise InputError(
                ascii(str(path)), "SQL cannot open a path that is not UTF-8", "rename it"
            )
        stores[trace] = Store(trace, root, path, frozenset(read_manifest(path).tables))
    if not stores:
        raise InputError(str(folder), "it holds no store", "make some with `tracekit batch`")
    return [stores[trace] for trace in sorted(stores)]


def _store_paths(top: Path) -> Iterator[Path]:
    walk = Walk(top)
    for path, name in walk:
        if name.parts and (is_partial(path.name) or not os.path.isdir(path)):  # noqa: PTH112
            continue
        try:
            if not walk.is_new(path):
                continue
            if is_store(path) or (path.suffix == STORE_SUFFIX and (path / MANIFEST_NAME).exists()):
                yield path
            else:
                walk.enter(path, name)
        except OSError as error:
            raise InputError(str(path), error.strerror or "", "name a folder of stores") from error


def _tables(parts: Sequence[_Part], schemas: EventSchemas) -> Tables:
    is_whole = not any(part.options for part in parts)
    stores = [part.store for part in parts]
    return ArchiveTables(stores, schemas, None if is_whole else partial(_select, parts))


def _select(parts: Sequence[_Part]) -> dict[str, Tables]:
    """Raise `UsageError` if the options fit no trace at all."""

    selected, misfits = {}, []
    for store, options in parts:
        try:
            selected[store.trace] = load_one_of_many([store.path], options).tables
        except UsageError as error:
            misfits.append(error)
    if not selected:
        raise misfits[0]
    return selected


def _ask(query: str, schemas: EventSchemas, part: _Part) -> pa.Table | UsageError:
    try:
        rows = _tables([part], schemas).sql(query)
    except UsageError as error:
        return error
    if TRACE in rows.column_names:
        return rows
    return rows.add_column(0, TRACE, pa.repeat(part.store.trace, rows.num_rows))


def _stacked(results: Sequence[pa.Table]) -> pa.Table:
    """Columns differ only where the data decides them, as in a PIVOT."""
    try:
        return pa.concat_tables(results, promote_options="permissive").combine_chunks()
    except pa.ArrowException as error:
        raise TracekitError(f"the results of --each do not fit together: {error}") from error
