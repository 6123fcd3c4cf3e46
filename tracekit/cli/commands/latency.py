"""`tracekit latency`."""

from typing import Annotated

from typer import Option

from tracekit.cli.flags import FormatFlag, Inputs, RowFormat, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar
from tracekit.errors import UsageError
from tracekit.model.options import KeptEvents

NAME = "latency"
EXAMPLE = 'tracekit latency incident/ --where "dst_port = 443"'

_SLOWEST_LISTED = 3
_MOST_SLOWEST_LISTED = 100
_NOTHING_DERIVED = (
    "with --no-correlate no packet is followed and no request is paired with its reply, so there "
    "is no latency to explain; read the captures without it"
)


@with_trace_flags
def command(
    flags: TraceFlags,
    inputs: Inputs,
    where: Annotated[
        str | None, Option(metavar="SQL", help="Keep the exchanges that meet this condition.")
    ] = None,
    exchange: Annotated[
        int | None, Option(metavar="ID", help="Tell the story of this one exchange.")
    ] = None,
    trace_id: Annotated[
        str | None, Option(metavar="ID", help="Show the critical path of this request trace.")
    ] = None,
    endpoints: Annotated[
        bool, Option("--endpoints", help="List every endpoint of every service, and nothing else.")
    ] = False,
    row_format: FormatFlag = RowFormat.TABLE,
) -> None:
    """Say where packets waited, and why.

    As CSV or JSON, it prints a row for each exchange, or with --exchange for each of its waits;
    with --endpoints for each endpoint, and with --trace-id for each step of the critical path.
    """
    from tracekit.analysis.latency.exchanges import exchange_rows
    from tracekit.analysis.latency.story import tell_exchange
    from tracekit.analysis.latency.summary import summarise_latency
    from tracekit.analysis.overview import start_of
    from tracekit.cli.screens.latency import print_latency, print_story
    from tracekit.cli.screens.requests import endpoints_in_brief, request_view
    from tracekit.cli.screens.rows import print_rows

    if where is not None and exchange is not None:
        raise UsageError("--exchange names one exchange, so leave out --where")
    if sum((where is not None or exchange is not None, trace_id is not None, endpoints)) > 1:
        raise UsageError("--trace-id and --endpoints each go alone, without --where or --exchange")
    with progress_bar() as progress:
        # A condition may hold a subquery over any table.
        trace = flags.load(inputs, progress, KeptEvents.NONE if where is None else KeptEvents.ALL)
        progress.begin("Following packets")
        of_exchanges = where is not None or exchange is not None
        if not of_exchanges and (show := request_view(trace, trace_id, endpoints, row_format)):
            progress.end()
            show()
            flags.warn(trace.log)
            return
        if trace.options.get("no_correlate"):
            raise UsageError(_NOTHING_DERIVED)
        origin = start_of(trace.unselected)
        if exchange is not None:
            story = tell_exchange(trace.unselected, exchange)
        elif row_format is RowFormat.TABLE:
            listed = min(flags.options["slowest"] or _SLOWEST_LISTED, _MOST_SLOWEST_LISTED)
            latency = summarise_latency(trace.tables, trace.unselected, where, listed)
        else:
            rows = exchange_rows(trace.tables, trace.unselected, where)
    if row_format is not RowFormat.TABLE:
        print_rows(rows if exchange is None else story.rows, row_format)
    elif exchange is None:
        print_latency(latency, origin)
        if where is None:
            endpoints_in_brief(trace.tables)
    else:
        print_story(story, origin)
    flags.warn(trace.log)
