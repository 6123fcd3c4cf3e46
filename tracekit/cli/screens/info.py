"""The screen of `tracekit info`."""

import re
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from tracekit.analysis.overview import SourceSummary, describe_columns
from tracekit.cli.terminal import print_section, styled
from tracekit.model.catalog import TABLES
from tracekit.model.tables import Tables
from tracekit.text import (
    Figure,
    format_count,
    format_duration,
    format_elapsed,
    format_time,
    printable,
)

_FIRST_CLAUSE = re.compile("[.;:,] ")


def print_info(tables: Tables, sources: Sequence[SourceSummary], counts: dict[str, int]) -> None:
    _print_sources(sources)
    _print_clocks(sources)
    _print_machines(tables.rows("machines"))
    _print_containers(tables.rows("_containers"))
    _print_tables(counts)
    _print_diagnostics(tables.rows("diagnostics"))


def print_columns(tables: Tables, names: Iterable[str]) -> None:
    for name in names:
        rows = [
            (row["column"], row["type"], ": ".join(filter(None, (row["meaning"], row["values"]))))
            for row in describe_columns(tables, name)
        ]
        title = f"{name}: a row is {TABLES[name].row}" if name in TABLES else printable(name)
        print_section(title, ("column", "type", "meaning"), rows)


def _print_tables(counts: dict[str, int]) -> None:
    rows = [
        (
            name,
            format_count(count),
            _FIRST_CLAUSE.split(TABLES[name].row)[0] if name in TABLES else None,
        )
        for name, count in counts.items()
    ]
    print_section("Tables", ("table", "rows", "a row is (--columns says more)"), rows)


def _print_sources(sources: Sequence[SourceSummary]) -> None:
    times = [ts for s in sources for ts in (s.first_ts, s.last_ts) if ts is not None]
    start = min(times, default=0)
    span = f"{format_duration(max(times) - start)} from {format_time(start)}" if times else ""
    print(span or "No record has a time")

    rows = [
        (
            s.source,
            s.machine,
            s.format,
            None if s.records is None else format_count(s.records),
            *(None if ts is None else format_elapsed(ts, start) for ts in (s.first_ts, s.last_ts)),
        )
        for s in sources
    ]
    print_section("Sources", ("source", "machine", "format", "records", "from", "to"), rows)


def _print_clocks(sources: Sequence[SourceSummary]) -> None:
    rows = [
        (
            s.source,
            s.status,
            s.method if s.pieces == 1 else f"{s.method}, {s.pieces} pieces",
            None if s.offset_ns is None else Figure(f"{s.offset_ns / 1e9:+.6f} s"),
            None if s.drift_ppm is None else Figure(f"{s.drift_ppm:+z.1f} ppm"),
            None if s.error_ns is None else Figure(f"±{format_duration(s.error_ns)}"),
        )
        for s in sources
        if s.status
    ]
    print_section("Clocks", ("source", "status", "method", "offset", "drift", "error"), rows)


def _print_machines(machines: Sequence[dict[str, Any]]) -> None:
    if any(machine["domain"] is not None for machine in machines):
        header = ("machine", "host", "domain", "method")
        print_section("Machines", header, [[row[name] for name in header] for row in machines])


def _print_containers(containers: Sequence[dict[str, Any]]) -> None:
    header = ("machine", "container", "addresses", "devices")
    print_section("Containers", header, [[row[name] for name in header] for row in containers])


def _print_diagnostics(diagnostics: Sequence[dict[str, Any]]) -> None:
    if diagnostics:
        print(f"\n{styled('Losses and notes', 'bold')}")
    width = shutil.get_terminal_size((10_000, 0)).columns
    for row in diagnostics:
        subject = f"{row['source']}: " if row["source"] else ""
        line = printable(f"{row['severity']}: {subject}{row['message']}")
        print(textwrap.fill(line, width, initial_indent="  ", subsequent_indent="    "))
