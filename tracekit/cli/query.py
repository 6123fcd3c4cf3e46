"""`tracekit query`."""

from typing import Annotated

from typer import Argument

from tracekit.cli.flags import FormatFlag, Inputs, RowFormat, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar

NAME = "query"
EXAMPLE = 'tracekit query "select src, dst, count(*) from packets group by all" incident/'


@with_trace_flags
def command(
    flags: TraceFlags,
    sql: Annotated[str, Argument(metavar="SQL", help="A DuckDB query.")],
    inputs: Inputs,
    row_format: FormatFlag = RowFormat.TABLE,
) -> None:
    """Run SQL over a trace's tables."""
    from tracekit.cli.rows import print_rows

    with progress_bar() as progress:
        trace = flags.load(inputs, progress)
        progress.begin("Running the query")
        rows = trace.tables.sql_batches(sql)
    flags.warn(trace.log)
    print_rows(rows, row_format)
