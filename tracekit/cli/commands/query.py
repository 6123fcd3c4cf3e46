"""`tracekit query`."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from tracekit.analysis.ready_queries import READY_QUERIES, resolve_query, sql_file
from tracekit.cli.flags import (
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
from tracekit.cli.terminal import print_note, print_table
from tracekit.errors import UsageError

if TYPE_CHECKING:
    import pyarrow as pa

    from tracekit.batch.execution import Execution

NAME = "query"
EXAMPLE = 'tracekit query "select src, dst, count(*) from packets group by all" incident/'

_FILE_FORMATS = ("parquet", "csv", "json")

# The result, and every path that was read for it.
_Answer = tuple["pa.RecordBatchReader", Sequence[Path]]


def _list_ready_queries(wanted: bool) -> None:
    if wanted:
        print_table(("name", "answers"), [(n, q.answers) for n, q in READY_QUERIES.items()])
        raise Exit


@with_trace_flags
def command(
    flags: TraceFlags,
    sql: Annotated[
        str,
        Argument(metavar="SQL", help="A DuckDB query, a ready one's name, FILE.sql or @FILE."),
    ],
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT...", help="Captures, folders, archives, - for stdin, or one store."
        ),
    ] = None,
    archive: Annotated[
        Path | None,
        Option(metavar="DIR", help="Query every store under DIR; tables gain a column `trace`."),
    ] = None,
    each: Annotated[
        str | None,
        Option(metavar="SQL", help="Run this on each store first; its rows are the table `each`."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write to a .parquet, .csv or .json file."),
    ] = None,
    row_format: FormatFlag = RowFormat.TABLE,
    jobs: JobsFlag = None,
    timeout: TimeoutFlag = None,
    scheduler: SchedulerFlag = None,
    list_ready: Annotated[
        bool,
        Option("--list", callback=_list_ready_queries, is_eager=True, help="List ready queries."),
    ] = False,
) -> None:
    """Run SQL over the tables of a trace, or of every store in an archive."""
    from tracekit.cli.screens.rows import print_rows

    if bool(inputs) == bool(archive):
        raise UsageError(
            "name either the inputs of one trace, or a folder of stores with --archive"
        )
    if each is not None and archive is None:
        raise UsageError("--each needs --archive")
    if each is None and (jobs or timeout or scheduler):
        raise UsageError("--jobs, --timeout and --scheduler apply only to --each")
    file_format = _file_format(output, row_format) if output else ""
    query = resolve_query(sql)
    if archive is None:
        rows, read = _ask_trace(flags, query, inputs or [])
    elif each is None:
        rows, read = _ask_archive(flags, query, archive)
    else:
        where = execution(jobs, scheduler, timeout)
        rows, read = _ask_archive(flags, query, archive, (resolve_query(each), where))
    if output is None:
        print_rows(rows, row_format, in_units=sql in READY_QUERIES)
    else:
        _save(rows, output, file_format, [*read, *filter(None, map(sql_file, (sql, each or "")))])


def _save(rows: "pa.RecordBatchReader", output: Path, file_format: str, read: list[Path]) -> None:
    from tracekit.pipeline.export import refuse_to_replace
    from tracekit.pipeline.export_rows import save_rows

    refuse_to_replace(output, read)
    save_rows(rows, output, file_format)
    print_note(f"Wrote {output}")


def _file_format(output: Path, row_format: RowFormat) -> str:
    suffix = output.suffix.lower().removeprefix(".")
    if row_format is not RowFormat.TABLE:
        if suffix in _FILE_FORMATS and suffix != row_format:
            raise UsageError(f"--format {row_format} does not fit the name {output}")
        return row_format
    if suffix not in _FILE_FORMATS:
        raise UsageError(
            f"cannot tell the format of {output}; end it in .parquet, .csv or .json, "
            "or pass --format"
        )
    return suffix


def _ask_trace(flags: TraceFlags, query: str, inputs: list[str]) -> _Answer:
    with progress_bar() as progress:
        trace = flags.load(inputs, progress)
        progress.begin("Running the query")
        rows = trace.query(query)
    flags.warn(trace.log)
    return rows, trace.input_paths


def _ask_archive(
    flags: TraceFlags, query: str, folder: Path, each: "tuple[str, Execution] | None" = None
) -> _Answer:
    from tracekit.batch.querying import Archive

    archive = Archive(folder, flags.options)
    if flags.strict:
        flags.warn(archive.warnings())
    with progress_bar() as progress:
        relations = {"each": archive.each(*each, progress)} if each else {}
        progress.begin("Running the query")
        rows = archive.tables().sql_batches(query, **relations)
    return rows, archive.paths()
