"""`tracekit convert`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from tracekit.cli.flags import AllEventsFlag, Inputs, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import printable
from tracekit.model.diagnostics import DiagnosticLog

NAME = "convert"
EXAMPLE = "tracekit convert incident/ -o incident.pftrace"


@with_trace_flags
def command(
    flags: TraceFlags,
    inputs: Inputs,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Ends in .pftrace, .json or .folded (each also .gz), in .pb.gz for pprof, in "
            ".otlp or .otlp.json for spans, in .html for a report, or in .tracekit for a store.",
        ),
    ],
    to: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="perfetto, chrome, folded, pprof, otlp, otlp-json, html or store, whatever the suffix.",
        ),
    ] = None,
    all_events: AllEventsFlag = False,
) -> None:
    """Write captures as a Perfetto trace, a Chrome trace, a profile or a store."""
    from tracekit._exporting import STDOUT, choose_destination, export, refuse_to_replace
    from tracekit.model.writing import WriteOptions

    refuse_to_replace(output, map(Path, inputs))
    destination = choose_destination(output, to)
    with progress_bar() as progress:
        trace = flags.load(inputs, progress)

        def warn(unwritten: DiagnosticLog) -> None:
            progress.end()
            flags.warn([*trace.log, *unwritten])

        export(trace, destination, WriteOptions(all_events=all_events), warn, progress)
    if output != STDOUT:
        print(f"Wrote {printable(str(output))}", file=sys.stderr)
