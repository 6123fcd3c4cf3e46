"""One job: running it in a worker, and measuring or removing its outputs."""

import os
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tracekit.batch.index import Record, Status
from tracekit.batch.planning import LEFT_OUT, Job
from tracekit.batch.source_options import load_one_of_many
from tracekit.errors import InputError, TracekitError
from tracekit.inputs.files import display_name, why_unread
from tracekit.model.diagnostics import DiagnosticLog, warnings_among
from tracekit.model.writing import WriteOptions
from tracekit.pipeline.export import choose_destination, export
from tracekit.pipeline.load import NO_CAPTURE
from tracekit.pipeline.select import UnmatchedGlobError
from tracekit.store.disk.atomic import is_partial
from tracekit.store.disk.manifest import is_store


def convert(job: Job) -> Record:
    started = time.perf_counter()
    try:
        record = _converted(job)
    except UnmatchedGlobError:
        record = replace(failed(job, LEFT_OUT), status=Status.IGNORED)
    except InputError as error:
        record = failed(job, _explained(error, job))
        if error.cause == NO_CAPTURE and job.inputs[0].is_file():
            record = replace(record, status=Status.IGNORED, error=NO_CAPTURE)
    return replace(record, seconds=time.perf_counter() - started)


def failed(job: Job, reason: str) -> Record:
    return replace(job.record, status=Status.FAILED, outputs=[], error=_encodable(reason))


def _converted(job: Job) -> Record:
    trace = load_one_of_many(job.inputs, job.options)
    verdict = next(iter(trace.tables.rows("verdicts")), {})
    warnings = dict.fromkeys(job.damage)

    def review(unwritten: DiagnosticLog) -> None:
        warnings.update(dict.fromkeys(map(_encodable, warnings_among([*trace.log, *unwritten]))))
        if job.request.strict and warnings:
            raise TracekitError(f"--strict is set, and it warned: {next(iter(warnings))}")

    for to, path in job.outputs.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            destination = choose_destination(path, to)
        except OSError as error:
            raise TracekitError(f"cannot write {path}: {error.strerror}") from error
        export(trace, destination, WriteOptions(all_events=job.request.all_events), review)
    sources = trace.tables.rows("sources")
    return replace(
        job.record,
        status=Status.WARNED if warnings else Status.DONE,
        output_bytes=total_bytes(job.outputs.values()),
        sources=len(sources),
        records=sum(source["records"] or 0 for source in sources),
        warnings=list(warnings),
        cause=verdict.get("cause"),
        culprit=verdict.get("culprit"),
        verdict=verdict.get("message"),
    )


def _explained(error: InputError, job: Job) -> str:
    """Leave out the file's name where it is the job's own."""
    if error.cause == NO_CAPTURE and job.damage:
        return job.damage[0]
    first = job.inputs[0]
    is_own = error.file in (display_name(first), display_name(first.name))
    return why_unread(error) if is_own else str(error)


def _encodable(text: str) -> str:
    return text.encode("utf-8", "backslashreplace").decode()


def total_bytes(outputs: Iterable[Path]) -> int | None:
    """Sum the sizes of files and stores. None if one is missing."""
    try:
        files = [file for path in outputs for file in (path.iterdir() if path.is_dir() else [path])]
        return sum(file.stat().st_size for file in files)
    except OSError:
        return None


def remove_outputs(outputs: Iterable[Path]) -> None:
    """Remove files and stores. Any other folder is not ours, and stays."""
    for path in outputs:
        if is_store(path) or not os.path.isdir(path):  # noqa: PTH112, as it never raises.
            _remove(path)


def remove_partial_outputs(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            for name in filter(is_partial, os.listdir(folder)):  # noqa: PTH208
                _remove(folder / name)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
