"""`tracekit convert`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracekit.cli.flags import AllEventsFlag, Inputs, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import print_note

if TYPE_CHECKING:
    from tracekit.pipeline.export import Destination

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
            ".otlp or .otlp.json for spans, in .pcapng for packets, in .html for a report, or in "
            ".tracekit for a store.",
        ),
    ],
    to: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="perfetto, chrome, folded, pprof, otlp, otlp-json, pcapng, html or store, "
            "whatever the suffix.",
        ),
    ] = None,
    all_events: AllEventsFlag = False,
    max_size: Annotated[
        str | None,
        Option(
            metavar="SIZE",
            help="Stay within this size, such as 100MB, with an overview of everything and full "
            "detail around the slowest requests.",
        ),
    ] = None,
) -> None:
    """Write captures as a Perfetto trace, a Chrome trace, a profile, packets or a store."""
    from tracekit.pipeline.export import choose_destination, refuse_to_replace

    refuse_to_replace(output, map(Path, inputs))
    destination = choose_destination(output, to)
    if max_size is not None:
        from tracekit.pipeline.fitting import within_max_size

        destination = within_max_size(destination, max_size)
    write_trace(flags, inputs, destination, all_events)


def write_trace(
    flags: TraceFlags,
    inputs: list[str],
    destination: "Destination",
    all_events: bool = False,
    off_cpu: bool = False,
) -> None:
    from tracekit.model.writing import WriteOptions
    from tracekit.pipeline.export import STDOUT, export
    from tracekit.pipeline.registry import events_written

    with progress_bar() as progress:
        options = WriteOptions(all_events=all_events, off_cpu=off_cpu)
        trace = flags.load(inputs, progress, events_written(destination.converter, options))
        export(trace, destination, options, flags.reviewer(trace, progress), progress)
    if destination.path != STDOUT:
        print_note(f"Wrote {destination.path}")
