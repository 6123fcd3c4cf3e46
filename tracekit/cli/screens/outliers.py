"""The screen and the rows of `tracekit outliers`."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import pyarrow as pa

from tracekit.analysis.outliers.aspects import Difference
from tracekit.analysis.outliers.clustering import FEWEST_PEERS, Assessment
from tracekit.cli.terminal import print_section, styled
from tracekit.text import format_duration, printable

_MOST_DIFFERENCES_SHOWN, _MOST_NAMES_SHOWN = 5, 3


def _worded(difference: Difference) -> str:
    aspect, value, usual = difference.aspect, difference.value, difference.usual
    if difference.name is None:
        return f"{aspect}: {format_duration(value)}, usually {format_duration(usual)}"
    return f"{aspect}: {value:.0%} are {difference.name}, usually {usual:.0%}"


def print_outliers(assessed: Sequence[Assessment]) -> None:
    compared = [each for each in assessed if each.cluster]
    outliers = [each for each in compared if each.differences]
    if compared:
        traces = len({each.subject.trace for each in compared})
        found = f"{len(outliers):,}" if outliers else "None"
        verb = "are" if len(outliers) > 1 else "is"
        print(f"{found} of {len(compared):,} machines in {traces:,} traces {verb} unlike the rest.")
    if len(compared) < len(assessed):
        print(
            f"Not compared: {len(assessed) - len(compared):,}, for want of {FEWEST_PEERS} machines "
            "with enough of the same kind of data."
        )
    for each in outliers:
        title = printable(f"{each.subject.trace}: {each.subject.machine}")
        print(f"\n{styled(title, 'bold')} (score {each.score:.1f})")
        for difference in each.differences[:_MOST_DIFFERENCES_SHOWN]:
            print(f"  {printable(_worded(difference))}")
    _print_clusters(assessed)


def _print_clusters(assessed: Sequence[Assessment]) -> None:
    clusters = defaultdict(list)
    for each in assessed:
        if each.cluster:
            clusters[each.cluster].append(each.subject)
    rows = [
        (n, len(own), _some([s.machine for s in own]), _some([s.trace for s in own]))
        for n, own in sorted(clusters.items())
    ]
    print_section("Clusters", ("cluster", "size", "machines", "traces"), rows)


def _some(names: Sequence[str]) -> str:
    distinct = sorted(set(names))
    shown, more = distinct[:_MOST_NAMES_SHOWN], distinct[_MOST_NAMES_SHOWN:]
    return ", ".join(shown) + (f" and {len(more):,} more" if more else "")


def outlier_rows(assessed: Sequence[Assessment]) -> pa.Table:
    sizes = Counter(each.cluster for each in assessed)
    rows = [
        {
            **each.subject._asdict(),
            "outlier": each.cluster and bool(each.differences),
            "score": each.cluster and round(each.score, 2),
            "cluster": each.cluster,
            "cluster_size": each.cluster and sizes[each.cluster],
            "reasons": "; ".join(map(_worded, each.differences)) or None,
        }
        for each in assessed
    ]
    return pa.Table.from_pylist(rows)
