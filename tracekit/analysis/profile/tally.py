"""Counting and summing a stream of batches by a few keys, without the cost of starting DuckDB."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.model.arrays import Array, numbers

Key = tuple[Any, ...]


def tally(batches: Iterable[pa.RecordBatch], keys: Sequence[str]) -> dict[Key, Counter[str]]:
    """Return each key's `count`, and the sum of every other column. Keys must be few."""
    totals: dict[Key, Counter[str]] = defaultdict(Counter)
    for batch in batches:
        summed = [name for name in batch.schema.names if name not in keys]
        grouped = pa.table(batch).group_by(keys, use_threads=False)
        for row in grouped.aggregate(
            [([], "count_all"), *((n, "sum") for n in summed)]
        ).to_pylist():
            total = totals[tuple(row[name] for name in keys)]
            total["count"] += row["count_all"]
            total.update({name: row[f"{name}_sum"] or 0 for name in summed})
    return dict(totals)


def rows_by_vcpu(batch: pa.RecordBatch) -> Iterator[tuple[Key, Array]]:
    """Yield each host, domain and vCPU in a batch of one source, with the numbers of its rows."""
    if not batch.num_rows:
        return
    host = batch["machine"][0].as_py()
    domains, vcpus = numbers(batch["domain"]), numbers(batch["vcpu"])
    keys = domains.astype(np.int64) << 32 | vcpus.astype(np.uint32)
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield (host, int(domains[rows[0]]), int(vcpus[rows[0]])), rows
