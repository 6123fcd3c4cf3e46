"""The findings that bear on some exchanges."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.analysis.latency.waits import WaitTotal
from tracekit.columns.arrow import to_numpy
from tracekit.columns.groups import IdSet
from tracekit.model.queries import rows_of
from tracekit.model.tables import Tables

# A finding explains some waits if it accounts for this much of them.
_NOTABLE_SHARE = 0.2


@dataclass(frozen=True)
class Finding:
    """A row of `findings`. `cause` is the first sentence of `message`."""

    id: int
    code: str
    machine: str | None
    cause: str
    message: str
    advice: str
    exchange: int | None


def all_findings(tables: Tables) -> list[Finding]:
    columns = ("_finding", "code", "machine", "_cause", "message", "advice", "exchange")
    return [Finding(*(row[name] for name in columns)) for row in tables.rows("findings")]


def delay_by_finding(tables: Tables, exchanges: IdSet) -> Counter[int]:
    """Add up the ns by which each finding delayed some exchanges. A drop is listed, with 0."""
    delays: Counter[int] = Counter()
    for cases in rows_of(exchanges, tables, "_finding_cases", ["finding", "dur"]):
        findings, rows = np.unique(to_numpy(cases["finding"]), return_inverse=True)
        totals = np.bincount(rows, to_numpy(cases["dur"], 0)).astype(np.int64)
        delays.update(dict(zip(findings.tolist(), totals.tolist(), strict=True)))
    return delays


def drops_at(findings: Iterable[Finding], place: str | None) -> Finding | None:
    """Return the finding with the most drops at a place. It has the kernel's reason, if any."""
    return next((f for f in findings if f.code == "drops" and f" {place}" in f.cause), None)


def explaining_finding(
    findings: Iterable[Finding], delays: Mapping[int, int], waits: Sequence[WaitTotal]
) -> Finding | None:
    """Return the finding that explains most delay. `idle_cpu` is skipped: it is a remedy."""
    bar = max(_NOTABLE_SHARE * sum(each.total for each in waits), 1)
    likely = [f for f in findings if f.code != "idle_cpu" and delays.get(f.id, 0) >= bar]
    # Waiting out a slice is the symptom of any finding about priority that explains half as much.
    return max(
        likely, key=lambda f: delays[f.id] * (0.5 if f.code == "slice_wait" else 1), default=None
    )
