"""`tracekit outliers`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from tracekit.cli.flags import FormatFlag, RowFormat, TraceFlags, with_store_flags
from tracekit.cli.progress import progress_bar
from tracekit.cli.terminal import print_table, styled
from tracekit.text import format_duration, printable

if TYPE_CHECKING:
    from tracekit.analysis.outliers.aspects import Difference
    from tracekit.analysis.outliers.clustering import Verdict

NAME = "outliers"
EXAMPLE = "tracekit outliers stores/"

_MOST_DIFFERENCES_SHOWN = 5
_MOST_NAMES_SHOWN = 3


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

    archive = Archive(folder, flags.options)
    if flags.strict:
        flags.warn(archive.warnings())
    with progress_bar() as progress:
        progress.begin("Comparing machines")
        verdicts = find_outliers(archive.tables())
    if row_format is RowFormat.TABLE:
        _print_outliers(verdicts)
        _print_clusters(verdicts)
    else:
        _print_every_machine(verdicts, row_format)


def _worded(difference: "Difference") -> str:
    aspect, value, usual = difference.aspect, difference.value, difference.usual
    if difference.name is None:
        return f"{aspect}: {format_duration(value)}, usually {format_duration(usual)}"
    return f"{aspect}: {value:.0%} are {difference.name}, usually {usual:.0%}"


def _print_outliers(verdicts: Sequence["Verdict"]) -> None:
    from tracekit.analysis.outliers.clustering import FEWEST_PEERS

    compared = [verdict for verdict in verdicts if verdict.cluster]
    outliers = [verdict for verdict in compared if verdict.differences]
    if compared:
        traces = len({verdict.subject.trace for verdict in compared})
        found = f"{len(outliers):,}" if outliers else "None"
        verb = "are" if len(outliers) > 1 else "is"
        print(f"{found} of {len(compared):,} machines in {traces:,} traces {verb} unlike the rest.")
    if len(compared) < len(verdicts):
        print(
            f"Not compared: {len(verdicts) - len(compared):,}, for want of {FEWEST_PEERS} machines "
            "with enough of the same kind of data."
        )
    for verdict in outliers:
        title = printable(f"{verdict.subject.trace}: {verdict.subject.machine}")
        print(f"\n{styled(title, 'bold')} (score {verdict.score:.1f})")
        for difference in verdict.differences[:_MOST_DIFFERENCES_SHOWN]:
            print(f"  {printable(_worded(difference))}")


def _print_clusters(verdicts: Sequence["Verdict"]) -> None:
    clusters = defaultdict(list)
    for verdict in verdicts:
        if verdict.cluster:
            clusters[verdict.cluster].append(verdict.subject)
    rows = [
        (n, len(own), _some([s.machine for s in own]), _some([s.trace for s in own]))
        for n, own in sorted(clusters.items())
    ]
    if rows:
        print(f"\n{styled('Clusters', 'bold')}")
        print_table(("cluster", "size", "machines", "traces"), rows, indent="  ")


def _some(names: Sequence[str]) -> str:
    distinct = sorted(set(names))
    shown, more = distinct[:_MOST_NAMES_SHOWN], distinct[_MOST_NAMES_SHOWN:]
    return ", ".join(shown) + (f" and {len(more):,} more" if more else "")


def _print_every_machine(verdicts: Sequence["Verdict"], row_format: RowFormat) -> None:
    import pyarrow as pa

    from tracekit.cli.screens.rows import print_rows

    sizes = Counter(verdict.cluster for verdict in verdicts)
    rows = [
        {
            **verdict.subject._asdict(),
            "outlier": verdict.cluster and bool(verdict.differences),
            "score": verdict.cluster and round(verdict.score, 2),
            "cluster": verdict.cluster,
            "cluster_size": verdict.cluster and sizes[verdict.cluster],
            "reasons": "; ".join(map(_worded, verdict.differences)) or None,
        }
        for verdict in verdicts
    ]
    print_rows(pa.Table.from_pylist(rows), row_format)
