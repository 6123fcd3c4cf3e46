"""The findings that bear on some exchanges."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import to_numpy
from tracekit.columns.groups import IdSet
from tracekit.model.queries import rows_of
from tracekit.model.tables import Tables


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
