"""`tracekit info`."""

import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from tracekit.cli.flags import FormatFlag, Inputs, RowFormat, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import print_table, styled
from tracekit.text import (
    Figure,
    format_count,
    format_duration,
    format_elapsed,
    format_time,
    printable,
)

if TYPE_CHECKING:
    from tracekit.analysis.overview import SourceSummary

NAME = "info"
EXAMPLE = "tracekit info incident/"


@with_trace_flags
def command(flags: TraceFlags, inputs: Inputs, row_format: FormatFlag = RowFormat.TABLE) -> None:
    """Show sources, time ranges, clocks, tables and losses.

    As CSV or JSON, it prints one row for each source.
    """
    import pyarrow as pa

    from tracekit.analysis.overview import count_rows, summarise_sources
    from tracekit.cli.screens.rows import print_rows

    with progress_bar() as progress:
        trace = flags.load(inputs, progress)
        progress.begin("Counting rows")
        sources = summarise_sources(trace.tables)
        counts = count_rows(trace.tables) if row_format is RowFormat.TABLE else {}
    if row_format is RowFormat.TABLE:
        _print_sources(sources)
        _print_clocks(sources)
        _print_machines(trace.tables.rows("machines"))
        _print_tables(counts)
        _print_diagnostics(trace.tables.rows("diagnostics"))
    else:
        print_rows(pa.Table.from_pylist([asdict(source) for source in sources]), row_format)
    flags.warn(trace.log)


def _section(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        print(f"\n{styled(title, 'bold')}")
        print_table(header, rows, indent="  ")


def _print_sources(sources: Sequence["SourceSummary"]) -> None:
    times = [ts for s in sources for ts in (s.first_ts, s.last_ts) if ts is not None]
    start = min(times, default=0)
    span = f"{format_duration(max(times) - start)} from {format_time(start)}" if times else ""
    print(span or "No record has a time")

    def since_start(ts: int | None) -> Figure | None:
        return None if ts is None else format_elapsed(ts, start)

    rows = [
        (
            s.source,
            s.machine,
            s.format,
            None if s.records is None else format_count(s.records),
            since_start(s.first_ts),
            since_start(s.last_ts),
        )
        for s in sources
    ]
    _section("Sources", ("source", "machine", "format", "records", "from", "to"), rows)


def _print_clocks(sources: Sequence["SourceSummary"]) -> None:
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
    _section("Clocks", ("source", "status", "method", "offset", "drift", "error"), rows)


def _print_machines(machines: Sequence[dict[str, Any]]) -> None:
    if any(machine["domain"] is not None for machine in machines):
        header = ("machine", "host", "domain", "method")
        _section("Machines", header, [[row[name] for name in header] for row in machines])


def _print_tables(counts: dict[str, int]) -> None:
    _section("Tables", ("table", "rows"), [(name, format_count(n)) for name, n in counts.items()])


def _print_diagnostics(diagnostics: Sequence[dict[str, Any]]) -> None:
    if diagnostics:
        print(f"\n{styled('Losses and notes', 'bold')}")
    width = shutil.get_terminal_size((10_000, 0)).columns
    for row in diagnostics:
        subject = f"{row['source']}: " if row["source"] else ""
        line = printable(f"{row['severity']}: {subject}{row['message']}")
        print(textwrap.fill(line, width, initial_indent="  ", subsequent_indent="    "))
