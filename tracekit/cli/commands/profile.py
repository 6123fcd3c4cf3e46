"""`tracekit profile`."""

import sys
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

from typer import Option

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
            help="machine, mode, layer, process, thread, module or symbol. "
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
) -> None:
    """Show where CPU time and hardware events went, across all machines."""
    from tracekit.analysis.profile.accounting import build_profile
    from tracekit.analysis.profile.breakdown import parse_keys
    from tracekit.analysis.profile.hosts import SAVED_PREFIX, SHOWN_PREFIX
    from tracekit.cli.screens.profile_answers import Question, answer

    if show and (by or event or total or baseline):
        raise UsageError(
            "--show prints a fixed table; leave out --by, --event, --total, --baseline"
        )
    if total and baseline:
        raise UsageError("--baseline compares what was sampled in each function; leave out --total")
    question = Question(parse_keys(by or ()), event or (), total, per, show, top)
    with progress_bar() as progress:
        trace = flags.load(inputs, progress, KeptEvents.NONE)
        other = None if baseline is None else _load_baseline(baseline, flags, progress)
        progress.begin("Profiling")
        prefix = SHOWN_PREFIX if row_format is RowFormat.TABLE else SAVED_PREFIX
        profile = build_profile(trace.tables, prefix)
        before = build_profile(other.tables, prefix) if other else None
        print_answer = answer(question, profile, before, row_format)
    notes = [*profile.log, *_of_baseline(list(before.log) if before else [])]
    flags.warn([*trace.log, *_of_baseline(list(other.log) if other else []), *notes])
    print_answer()
    sys.stdout.flush()
    for note in notes:
        if note.problem.severity == "info":
            print_note(f"note: {note}")


def _load_baseline(path: str, flags: TraceFlags, progress: Progress) -> "LoadedTrace":
    from tracekit.pipeline.load import load_trace, options_for_another_run

    options = options_for_another_run(path, flags.options)
    return load_trace([path], options, progress, KeptEvents.NONE)


def _of_baseline(diagnostics: list["Diagnostic"]) -> list["Diagnostic"]:
    return [replace(d, source=f"baseline {d.source or ''}".strip()) for d in diagnostics]
