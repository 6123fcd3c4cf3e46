"""`tracekit outliers`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from tracekit.cli.flags import FormatFlag, RowFormat, TraceFlags, with_store_flags
from tracekit.cli.progress import progress_bar

NAME = "outliers"
EXAMPLE = "tracekit outliers stores/"


@with_store_flags
def command(
    flags: TraceFlags,
    folder: Annotated[Path, Argument(metavar="DIR", help="A folder of stores, as `batch` makes.")],
    row_format: FormatFlag = RowFormat.TABLE,
) -> None:
    """Say which machines, in which traces, are unlike the rest, and in what.

    As CSV or JSON, it prints one row for each machine of each trace.
    """
    from tracekit.analysis.outliers.clustering import find_outliers
    from tracekit.batch.querying import Archive
    from tracekit.cli.screens.outliers import outlier_rows, print_outliers
    from tracekit.cli.screens.rows import print_rows

    archive = Archive(folder, flags.options)
    if flags.strict:
        flags.warn(archive.warnings())
    with progress_bar() as progress:
        progress.begin("Comparing machines")
        assessed = find_outliers(archive.tables())
    if row_format is RowFormat.TABLE:
        print_outliers(assessed)
    else:
        print_rows(outlier_rows(assessed), row_format)
