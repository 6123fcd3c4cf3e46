"""`tracekit batch`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tracekit.cli.flags import (
    AllEventsFlag,
    FormatFlag,
    JobsFlag,
    RowFormat,
    SchedulerFlag,
    TimeoutFlag,
    TraceFlags,
    execution,
    with_trace_flags,
)
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import print_error, print_note, print_table

if TYPE_CHECKING:
    from tracekit.batch.running import Outcome

NAME = "batch"
EXAMPLE = "tracekit batch captures/ -o stores/ --to store,perfetto"

_MOST_WARNINGS_SHOWN = 20


@with_trace_flags
def command(
    flags: TraceFlags,
    archive: Annotated[Path, Argument(metavar="ARCHIVE", help="A tree of captures.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="DIR", help="Mirrors the tree, and holds the index.")
    ],
    to: Annotated[
        list[str] | None,
        Option(
            metavar="FORMAT",
            help="store (the default), perfetto, chrome and so on. Give several with commas.",
        ),
    ] = None,
    depth: Annotated[
        int | None, Option(metavar="N", min=0, help="Make each folder N levels down one trace.")
    ] = None,
    join_pieces: Annotated[
        bool, Option("--join-pieces", help="Make the files of each rotated capture one trace.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="List the jobs; write nothing.")] = False,
    jobs: JobsFlag = None,
    timeout: TimeoutFlag = None,
    scheduler: SchedulerFlag = None,
    all_events: AllEventsFlag = False,
    row_format: FormatFlag = RowFormat.TABLE,
) -> None:
    """Convert many captures, in parallel. A second run does only what is new, changed or failed.

    As CSV or JSON, it prints the index: one row for each job.
    """
    from tracekit.batch.index import INDEX_NAME, Status, as_table
    from tracekit.batch.planning import Request
    from tracekit.batch.running import preview_batch, run_batch
    from tracekit.cli.screens.rows import print_rows

    formats = [name.strip() for names in to or ["store"] for name in names.split(",")]
    request = Request(
        archive, output, formats, depth, flags.options, all_events, flags.strict, join_pieces
    )
    where = execution(jobs, scheduler, timeout)
    with progress_bar() as progress:
        outcome = preview_batch(request) if dry_run else run_batch(request, where, progress)
    if row_format is not RowFormat.TABLE:
        print_rows(as_table(outcome.records), row_format)
    elif dry_run:
        _print_jobs(outcome)
    if not dry_run:
        _print_problems(outcome)
    if outcome.pieces and not join_pieces:
        print_note(
            f"note: {outcome.pieces[0]} and {outcome.pieces[1]} are pieces of a rotated capture. "
            "Each is a trace of its own, so requests that cross them are cut; "
            "--join-pieces makes them one"
        )
    where_to_look = "" if dry_run else f"; see {output / INDEX_NAME}"
    print_note(_summary(outcome) + where_to_look)
    if any(record.status == Status.FAILED for record in outcome.records):
        raise Exit(1)


def _print_jobs(outcome: "Outcome") -> None:
    rows = [
        (record.job, record.status, len(record.inputs), record.error or " ".join(record.outputs))
        for record in outcome.records
    ]
    print_table(("job", "status", "files", "outputs, or why none"), rows)


def _print_problems(outcome: "Outcome") -> None:
    from tracekit.batch.index import Status

    warnings = [
        warning if warning.startswith(record.job) else f"{record.job}: {warning}"
        for record in outcome.records
        if record.status == Status.WARNED and record.job not in outcome.unchanged
        for warning in record.warnings
    ]
    for warning in warnings[:_MOST_WARNINGS_SHOWN]:
        print_note(f"warning: {warning}")
    if unshown := warnings[_MOST_WARNINGS_SHOWN:]:
        print_note(f"warning: the index holds {len(unshown):,} more warnings")
    for record in outcome.records:
        if record.status == Status.FAILED:
            print_error(f"{record.job}: {record.error}")


def _summary(outcome: "Outcome") -> str:
    from tracekit.batch.index import Status

    wording = {
        Status.PENDING: "to convert",
        Status.DONE: "converted",
        Status.WARNED: "converted with warnings",
        "unchanged": "up to date",
        Status.FAILED: "failed",
        Status.IGNORED: "ignored",
        Status.GONE: "gone from the archive",
    }
    counts = Counter(
        "unchanged" if record.job in outcome.unchanged else record.status
        for record in outcome.records
    )
    return ", ".join(f"{counts[key]:,} {words}" for key, words in wording.items() if counts[key])
