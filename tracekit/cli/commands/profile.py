"""`tracekit profile`."""

import sys
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tracekit.cli.commands.convert import write_trace
from tracekit.cli.flags import FormatFlag, Inputs, RowFormat, TraceFlags, with_trace_flags
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import print_note
from tracekit.errors import UsageError
from tracekit.model.options import KeptEvents
from tracekit.pipeline.progress import Progress

if TYPE_CHECKING:
    from tracekit.model.diagnostics import Diagnostic
    from tracekit.pipeline.load import LoadedTrace

NAME = "profile"
EXAMPLE = "tracekit profile incident/ --by machine,layer --per exchange"

_PROFILE_FORMATS = ("folded", "pprof", "html")
# What some flags do, and the flags that they therefore cannot go with.
_EXCLUSIVE = {
    "--output": (
        "writes all stacks",
        "--by --event --total --callers --per --baseline --show --top --format",
    ),
    "--show": ("prints a fixed table", "--by --event --total --off-cpu --callers --baseline"),
    "--callers": ("prints a tree", "--by --total --baseline"),
    "--baseline": ("compares what was sampled in each function", "--total"),
}


class Unit(StrEnum):
    PACKET = "packet"
    BYTE = "byte"
    EXCHANGE = "exchange"


class Part(StrEnum):
    MACHINES = "machines"
    VCPUS = "vcpus"
    EXITS = "exits"
    HYPERCALLS = "hypercalls"


@with_trace_flags
def command(
    flags: TraceFlags,
    inputs: Inputs,
    by: Annotated[
        list[str] | None,
        Option(
            metavar="KEY,...",
            help="machine, container, mode, layer, process, thread, tid, module or symbol. "
            "[default: machine,symbol]",
        ),
    ] = None,
    event: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Show these events, not CPU time; the first one ranks."),
    ] = None,
    total: Annotated[
        bool, Option("--total", help="Rank by the cost of a function with all that it calls.")
    ] = False,
    off_cpu: Annotated[
        bool, Option("--off-cpu", help="Show where threads slept and queued, not CPU time.")
    ] = False,
    callers: Annotated[
        str | None, Option(metavar="FUNCTION", help="Show who called this function, or glob.")
    ] = None,
    per: Annotated[Unit | None, Option(help="Divide costs by the work that was done.")] = None,
    baseline: Annotated[
        str | None, Option(metavar="OTHER", help="Rank what changed since this other run.")
    ] = None,
    show: Annotated[Part | None, Option(help="Print one of the summary's tables in full.")] = None,
    top: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Print N rows. [default: 15; all as CSV or JSON]"),
    ] = None,
    row_format: FormatFlag = RowFormat.TABLE,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="OUT",
            help="Write all stacks instead: .folded, .pb.gz for pprof, or .html for a report.",
        ),
    ] = None,
) -> None:
    """Show where CPU time and hardware events went, across all machines."""
    from tracekit.analysis.profile.breakdown import parse_keys
    from tracekit.cli.screens.profile_answers import Question, answer, profile_for

    given: dict[str, object] = {
        "--by": by,
        "--event": event,
        "--total": total,
        "--off-cpu": off_cpu,
    }
    given |= {"--callers": callers, "--per": per, "--baseline": baseline, "--show": show}
    given |= {"--top": top, "--format": row_format is not RowFormat.TABLE, "--output": output}
    for flag, (purpose, others) in _EXCLUSIVE.items():
        if given[flag] and (refused := [other for other in others.split() if given[other]]):
            raise UsageError(f"{flag} {purpose}; leave out {', '.join(refused)}")
    if output:
        _write(flags, inputs, output, off_cpu)
        return
    question = Question(parse_keys(by or ()), event or (), total, per, show, top, off_cpu, callers)
    with progress_bar() as progress:
        trace = flags.load(inputs, progress, KeptEvents.NONE)
        other = None if baseline is None else _load_baseline(baseline, flags, progress)
        progress.begin("Profiling")
        profile = profile_for(question, trace.tables, row_format)
        before = profile_for(question, other.tables, row_format) if other else None
        print_answer = answer(question, profile, before, row_format)
    notes = [*profile.log, *_of_baseline(list(before.log) if before else [])]
    flags.warn([*trace.log, *_of_baseline(list(other.log) if other else []), *notes])
    print_answer()
    sys.stdout.flush()
    for note in notes:
        if note.problem.severity == "info":
            print_note(f"note: {note}")


def _write(flags: TraceFlags, inputs: list[str], output: Path, off_cpu: bool) -> None:
    from tracekit.pipeline.export import choose_destination, refuse_to_replace

    refuse_to_replace(output, map(Path, inputs))
    destination = choose_destination(output)
    if not destination.converter or destination.converter.format not in _PROFILE_FORMATS:
        raise UsageError(
            "a profile's file ends in .folded, .pb.gz or .html; for others, use convert"
        )
    write_trace(flags, inputs, destination, off_cpu=off_cpu)


def _load_baseline(path: str, flags: TraceFlags, progress: Progress) -> "LoadedTrace":
    from tracekit.pipeline.load import load_trace, options_for_another_run

    options = options_for_another_run(path, flags.options)
    return load_trace([path], options, progress, KeptEvents.NONE)


def _of_baseline(diagnostics: list["Diagnostic"]) -> list["Diagnostic"]:
    return [replace(d, source=f"baseline {d.source or ''}".strip()) for d in diagnostics]
