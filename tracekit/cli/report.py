"""`tracekit report`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tracekit.cli.flags import Inputs, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import printable
from tracekit.model.diagnostics import DiagnosticLog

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
    from tracekit._exporting import STDOUT, choose_destination, export, refuse_to_replace
    from tracekit._reporting import with_scope
    from tracekit.model.writing import WriteOptions

    refuse_to_replace(output, map(Path, inputs))
    destination = choose_destination(output, "html")
    with progress_bar() as progress:
        trace = flags.load(inputs, progress)

        def warn(noticed: DiagnosticLog) -> None:
            progress.end()
            flags.warn([*trace.log, *noticed])

        export(trace, with_scope(destination, trace, where), WriteOptions(), warn, progress)
    if output != STDOUT:
        print(f"Wrote {printable(str(output))}", file=sys.stderr)
