"""`tracekit info`."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from tracekit.cli.flags import FormatFlag, Inputs, RowFormat, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar

NAME = "info"
EXAMPLE = "tracekit info incident/"


@with_trace_flags
def command(
    flags: TraceFlags,
    inputs: Inputs,
    columns: Annotated[
        bool, Option("--columns", help="Show what each column means; --only TABLE for one table.")
    ] = False,
    row_format: FormatFlag = RowFormat.TABLE,
) -> None:
    """Show sources, time ranges, clocks, tables and losses.

    As CSV or JSON, it prints one row for each source, or with --columns for each column.
    """
    import pyarrow as pa

    from tracekit.analysis.overview import count_rows, describe_columns, summarise_sources
    from tracekit.cli.screens.info import print_columns, print_info
    from tracekit.cli.screens.rows import print_rows

    with progress_bar() as progress:
        trace = flags.load(inputs, progress)
        progress.begin("Counting rows")
        sources = summarise_sources(trace.tables)
        counts = count_rows(trace.tables) if columns or row_format is RowFormat.TABLE else {}
    if columns and row_format is RowFormat.TABLE:
        print_columns(trace.tables, counts)
    elif columns:
        described = [row for name in counts for row in describe_columns(trace.tables, name)]
        print_rows(pa.Table.from_pylist(described), row_format)
    elif row_format is RowFormat.TABLE:
        print_info(trace.tables, sources, counts)
    else:
        print_rows(pa.Table.from_pylist([asdict(source) for source in sources]), row_format)
    flags.warn(trace.log)
