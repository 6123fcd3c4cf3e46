"""Loading plug-ins, and keeping their faults from ending a run."""

import logging
from dataclasses import replace
from importlib.metadata import entry_points
from typing import Any

import pyarrow as pa

from tracekit.errors import InputError, TracekitError, describe_fault
from tracekit.model.catalog import TABLES
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Capture, Columns, Reader, Sink
from tracekit.model.schema import is_event_table
from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions
from tracekit.plugin import API_VERSION, Plugin
from tracekit.store.memory.columns import conform, to_arrow

_logger = logging.getLogger("tracekit")

# A plug-in that calls `sys.exit` is broken too.
_FAULTS = (Exception, SystemExit)


def load_plugins(group: str, taken: set[str]) -> dict[str, Plugin]:
    """`taken` holds the output formats and suffixes that no plug-in may claim."""
    try:
        entries = sorted(entry_points(group=group), key=lambda entry: (entry.name, entry.value))
    except (TypeError, ValueError) as error:
        _logger.warning("no plug-in is used: a package's entry points are malformed (%s)", error)
        return {}
    loaded = {}
    for entry in entries:
        name = (
            f"{entry.name} ({entry.dist.name} {entry.dist.version})" if entry.dist else entry.name
        )
        try:
            plugin = _checked(entry.load(), taken)
        except _FAULTS as error:
            message = "the plug-in %s is not used: %s; upgrade or uninstall it"
            _logger.warning(message, name, describe_fault(error))
            continue
        taken = taken | _claims(plugin)
        loaded[name] = replace(
            plugin,
            readers=[_guarded_reader(name, reader) for reader in plugin.readers],
            converters=[_guarded_converter(name, converter) for converter in plugin.converters],
        )
    return loaded


def _checked(plugin: object, taken: set[str]) -> Plugin:
    if not isinstance(plugin, Plugin):
        raise TracekitError("its entry point is no tracekit.plugin.Plugin")
    if plugin.api_version != API_VERSION:
        raise TracekitError(
            f"it is written for version {plugin.api_version} of the protocol, "
            f"and this tracekit has version {API_VERSION}"
        )
    if not all(isinstance(reader, Reader) for reader in plugin.readers):
        raise TracekitError("one of its readers is no Reader")
    for each in plugin.converters:
        if not isinstance(each, Converter) or {s[:1] for s in each.suffixes} != {"."}:
            raise TracekitError('each converter must be a Converter with suffixes, as in (".txt",)')
    if clashes := _claims(plugin) & taken:
        raise TracekitError(f"the output format {min(clashes)} is taken")
    return plugin


def _claims(plugin: Plugin) -> set[str]:
    return {name for each in plugin.converters for name in (each.format, *each.suffixes)}


def _guarded_reader(plugin: str, reader: Reader) -> Reader:
    has_warned = False

    def recognises(head: bytes) -> bool:
        nonlocal has_warned
        try:
            return bool(reader.recognises(head))
        except _FAULTS as error:
            if not has_warned:
                message = "the plug-in %s failed to examine a file (%s); tell its authors"
                _logger.warning(message, plugin, describe_fault(error))
            has_warned = True
            return False

    def read(capture: Capture, sink: Sink) -> None:
        try:
            reader.read(capture, _CheckedSink(sink))
        except TracekitError:
            raise
        except Exception as error:
            cause = f"the plug-in {plugin} failed ({describe_fault(error)})"
            raise InputError(capture.source, cause, "tell its authors") from error

    return replace(reader, recognises=recognises, read=read)


def _guarded_converter(plugin: str, converter: Converter) -> Converter:
    def write(tables: Tables, output: Output, options: WriteOptions) -> None:
        try:
            converter.write(tables, output, options)
        except (TracekitError, OSError):
            raise
        except Exception as error:
            message = f"the plug-in {plugin} failed ({describe_fault(error)}); tell its authors"
            raise TracekitError(message) from error

    return replace(converter, write=write)


class _CheckedSink:
    """A sink casts columns and words messages long after the reader is done. This tries at once."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def emit(self, table: str, columns: Columns, clock: str | None = None) -> None:
        declared = TABLES.get("events" if is_event_table(table) else table)
        if declared is None:
            raise ValueError(f"there is no table {table}; name one of your own as system.event")
        for field in declared.schema:
            values = to_arrow(columns.get(field.name))
            conform(values, field.type, len(values) if isinstance(values, pa.Array) else 1)
        self._sink.emit(table, columns, clock)

    def report(self, problem: Problem, count: int = 1, **details: object) -> None:
        problem.template.format(count=count, **details)
        self._sink.report(problem, count, **details)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._sink, name)
