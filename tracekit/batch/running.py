"""Running the jobs of a batch that are new, changed or failed."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from tracekit.batch.converting import (
    convert,
    failed,
    remove_outputs,
    remove_partial_outputs,
    total_bytes,
)
from tracekit.batch.discovery import some_pieces
from tracekit.batch.execution import Execution
from tracekit.batch.index import Index, Record, Status, locked_index, read_records
from tracekit.batch.planning import Job, Plan, Request, plan
from tracekit.batch.workers import Failure
from tracekit.pipeline.progress import Progress

_SUCCEEDED = (Status.DONE, Status.WARNED)


@dataclass(frozen=True)
class Outcome:
    """The rows of the index, and the names of the jobs that needed no work."""

    records: list[Record]
    unchanged: frozenset[str]
    # Some of the due jobs that are pieces of one rotated capture.
    pieces: list[str]


def preview_batch(request: Request) -> Outcome:
    """Return the index as a batch would start with it, and change nothing."""
    records, due = _reconcile(plan(request), read_records(request.output), request.output)
    return _outcome(records, due)


def run_batch(request: Request, execution: Execution, progress: Progress) -> Outcome:
    progress.begin("Looking for captures")
    planned = plan(request)
    with locked_index(request.output) as index:
        index.records, due = _reconcile(planned, index.records, request.output)
        if due:
            # Before any output changes, no row may still vouch for it.
            index.save()
        try:
            _run_jobs(due, index, execution, progress)
        finally:
            folders = {path.parent for job in due for path in job.outputs.values()}
            remove_partial_outputs({request.output, *folders})
    return _outcome(index.records, due)


def _reconcile(
    planned: Plan, earlier: Mapping[str, Record], output: Path
) -> tuple[dict[str, Record], list[Job]]:
    """Return the index's new rows, and the jobs that are due."""
    records = {record.job: record for record in planned.ignored}
    due = []
    for job in planned.jobs:
        record = earlier.get(job.record.job)
        if record is None or not _is_current(record, job):
            record = job.record
            due.append(job)
        records[record.job] = record
    # Captures are often rotated away, and their outputs are then all that is left of them.
    for name in earlier.keys() - records.keys():
        if any((output / path).exists() for path in earlier[name].outputs):
            records[name] = replace(earlier[name], status=Status.GONE)
    return records, due


def _is_current(record: Record, job: Job) -> bool:
    if record.fingerprint != job.record.fingerprint:
        return False
    if record.status == Status.IGNORED:
        return True
    return (
        record.status in _SUCCEEDED
        and not (job.request.strict and record.warnings)
        and record.output_bytes == total_bytes(job.outputs.values())
    )


def _run_jobs(due: Sequence[Job], index: Index, execution: Execution, progress: Progress) -> None:
    def size(job: Job) -> int:
        return job.record.input_bytes or 0

    total, done = sum(map(size, due)), 0
    progress.begin(f"Converting {len(due):,} jobs", total)
    # The largest go first, so that no worker is left alone with one at the end.
    with closing(execution.run(convert, sorted(due, key=size, reverse=True))) as outcomes:
        for count, (job, outcome) in enumerate(outcomes, 1):
            record = failed(job, outcome.reason) if isinstance(outcome, Failure) else outcome
            if record.status == Status.FAILED:
                # An earlier run's output would pass for this one's.
                remove_outputs(job.outputs.values())
            index.add(record)
            done += size(job)
            progress.begin(f"Converted {count:,} of {len(due):,} jobs", total)
            progress.advance(done)


def _outcome(records: Mapping[str, Record], due: Sequence[Job]) -> Outcome:
    succeeded = {name for name, record in records.items() if record.status in _SUCCEEDED}
    unchanged = succeeded - {job.record.job for job in due}
    names = {job.inputs[0]: job.record.job for job in due}
    pieces = [names[path] for path in some_pieces(names)]
    return Outcome([records[name] for name in sorted(records)], frozenset(unchanged), pieces)
