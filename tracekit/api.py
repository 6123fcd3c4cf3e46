"""The Python API."""

import io
import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa

from tracekit.columns.arrow import plain_schema
from tracekit.errors import UsageError
from tracekit.model.catalog import TABLES
from tracekit.model.diagnostics import Diagnostic, warnings_among
from tracekit.model.schema import is_public
from tracekit.model.tables import Parameters
from tracekit.model.writing import WriteOptions
from tracekit.pipeline.export import choose_destination, export
from tracekit.pipeline.load import Input, LoadedTrace, load_trace
from tracekit.pipeline.notebook import summary_html
from tracekit.pipeline.options import limit_memory

_logger = logging.getLogger("tracekit")


def load(*inputs: Input | Iterable[Input], **options: object) -> "Trace":
    """Read captures, folders and archives as one trace, or open a store.

    The options are the command line's flags, with underscores: `tsc_hz=2.6e9`, `start="1.5s"`,
    `offset={"web/eth0.pcap": "-2ms"}`, `skip=["hog/*"]`. Warnings go to the `tracekit` logger,
    and everything that was noticed to the table `diagnostics`. `memory="2GB"` sets the budget of
    the whole process, until another call sets it.
    """
    limit_memory(options.pop("memory", None))
    return Trace(load_trace([path for item in inputs for path in _paths_in(item)], options))


def _paths_in(item: object) -> list[Input]:
    # Text, bytes and open files can be iterated too.
    if isinstance(item, str | bytes | bytearray | io.IOBase) or not isinstance(item, Iterable):
        return [_path(item)]
    return list(map(_path, item))


def _path(item: object) -> Input:
    if isinstance(item, str | os.PathLike):
        return item
    raise UsageError(
        f"an input is a path or a list of paths, not {type(item).__name__}; "
        "save data that is in memory to a file first"
    )


class Trace:
    """The tables of some captures, on one timeline. `load` makes one. Threads may share it."""

    def __init__(self, loaded: LoadedTrace) -> None:
        self._loaded = loaded
        self._tables = loaded.tables
        self._lock = threading.RLock()
        self._logged_count = 0
        self._log_new_warnings()

    def tables(self) -> list[str]:
        """List the tables that have rows. Finding that out derives them all."""
        with self._deriving():
            names = filter(is_public, (*TABLES, *self._tables.event_tables()))
            return list(filter(self._tables.has_rows, names))

    def table(self, name: str) -> pa.Table:
        """Return a whole table, such as `packets` or `xen.sched_switch`."""
        return pa.Table.from_batches(self.batches(name), self._public_schema(name))

    def batches(self, name: str) -> Iterator[pa.RecordBatch]:
        """Stream a table that may be too large for memory."""
        schema = self._public_schema(name)
        with self._deriving():
            batches = self._tables.batches(name, schema.names)
        return (batch.cast(schema) for batch in batches)

    def sql(self, query: str, parameters: Parameters | None = None) -> pa.Table:
        """Run DuckDB SQL over the tables. A list fills in each `?`, and a dict each `$name`."""
        with self._deriving():
            rows = self._loaded.query(query, parameters)
        return _with_plain_integers(rows.read_all())

    def latency(self, where: str | None = None) -> pa.Table:
        """Return a row for each exchange, with its ns in each kind of wait.

        `where` is an SQL condition on `exchanges`. The conclusions are in the table `verdicts`.
        """
        from tracekit.analysis.latency.exchanges import exchange_rows

        with self._deriving():
            return exchange_rows(self._tables, self._loaded.unselected, where).read_all()

    def profile(
        self,
        by: str | Sequence[str] = (),
        *,
        event: str | Sequence[str] = (),
        total: bool = False,
    ) -> pa.Table:
        """Return where CPU time and events went, the costliest first. Keywords are as the flags."""
        from tracekit.analysis.profile.accounting import build_profile, require_content
        from tracekit.analysis.profile.breakdown import parse_keys, profile_rows

        keys = parse_keys(_listed(by))
        with self._deriving():
            profile = build_profile(self._tables, by_tid="tid" in keys)
            require_content(profile)
            _log_warnings(profile.log)
            return profile_rows(profile, keys, _listed(event), total)

    def write(
        self, path: str | os.PathLike[str], *, to: str | None = None, all_events: bool = False
    ) -> None:
        """Write the trace in the format `to`, or else in the one that the suffix names."""
        options = WriteOptions(all_events=all_events)
        with self._deriving():
            export(self._loaded, choose_destination(path, to), options, _log_warnings)

    def __repr__(self) -> str:
        sources = ", ".join(row["source"] for row in self._tables.rows("sources"))
        return f"<tracekit.Trace of {sources}>"

    def _repr_html_(self) -> str:
        with self._deriving():
            return summary_html(self._loaded)

    @contextmanager
    def _deriving(self) -> Iterator[None]:
        """Wrap a call that may derive tables, which no other thread must see half done.

        The layers cannot hold this lock themselves: a derivation reads them from many threads.
        """
        with self._lock:
            yield
            self._log_new_warnings()

    def _log_new_warnings(self) -> None:
        entries = list(self._loaded.log)
        _log_warnings(entries[self._logged_count :])
        self._logged_count = len(entries)

    def _public_schema(self, name: str) -> pa.Schema:
        schema = self._tables.schema(name)
        return plain_schema(pa.schema([field for field in schema if is_public(field.name)]))


def _listed(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


def _with_plain_integers(table: pa.Table) -> pa.Table:
    """DuckDB sums integers in 128 bits, which Python would get as `Decimal`."""
    for index, field in enumerate(table.schema):
        if field.type == pa.decimal128(38, 0):
            with suppress(pa.ArrowInvalid):
                table = table.set_column(index, field.name, table.column(index).cast(pa.int64()))
    return table


def _log_warnings(diagnostics: Iterable[Diagnostic]) -> None:
    for warning in warnings_among(diagnostics):
        _logger.warning("%s", warning)
