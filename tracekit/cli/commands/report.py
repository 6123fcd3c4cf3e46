"""`tracekit report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from tracekit.cli.commands.convert import write_trace
from tracekit.cli.flags import Inputs, TraceFlags, with_trace_flags

NAME = "report"
EXAMPLE = "tracekit report incident/ -o report.html"


@with_trace_flags
def command(
    flags: TraceFlags,
    inputs: Inputs,
    output: Annotated[
        Path, Option("--output", "-o", metavar="OUT", help="The page to write, or - for stdout.")
    ],
    where: Annotated[
        str | None, Option(metavar="SQL", help="Keep the exchanges that meet this condition.")
    ] = None,
) -> None:
    """Write the diagnosis, latency, CPU time, clocks and losses on one self-contained page."""
    from tracekit.pipeline.export import refuse_to_replace, report_destination

    refuse_to_replace(output, map(Path, inputs))
    write_trace(flags, inputs, report_destination(output, where))
