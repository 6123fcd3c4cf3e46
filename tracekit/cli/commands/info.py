"""`tracekit info`."""

from dataclasses import asdict

from tracekit.cli.flags import FormatFlag, Inputs, RowFormat, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar

NAME = "info"
EXAMPLE = "tracekit info incident/"


@with_trace_flags
def command(flags: TraceFlags, inputs: Inputs, row_format: FormatFlag = RowFormat.TABLE) -> None:
    """Show sources, time ranges, clocks, tables and losses.

    As CSV or JSON, it prints one row for each source.
    """
    import pyarrow as pa

    from tracekit.analysis.overview import count_rows, summarise_sources
    from tracekit.cli.screens.info import print_info
    from tracekit.cli.screens.rows import print_rows

    with progress_bar() as progress:
        trace = flags.load(inputs, progress)
        progress.begin("Counting rows")
        sources = summarise_sources(trace.tables)
        counts = count_rows(trace.tables) if row_format is RowFormat.TABLE else {}
    if row_format is RowFormat.TABLE:
        print_info(trace.tables, sources, counts)
    else:
        print_rows(pa.Table.from_pylist([asdict(source) for source in sources]), row_format)
    flags.warn(trace.log)
