"""Counting and summing a stream of batches by a few keys, without the cost of starting DuckDB."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, to_numpy
from tracekit.columns.parallel import ordered_map

Key = tuple[Any, ...]


def tally(batches: Iterable[pa.RecordBatch], keys: Sequence[str]) -> dict[Key, Counter[str]]:
    """Return each key's `count`, and the sum of every other column. Keys must be few."""

    def summed(batch: pa.RecordBatch) -> pa.Table:
        names = [name for name in batch.schema.names if name not in keys]
        grouped = pa.table(batch).group_by(keys, use_threads=False)
        sums = grouped.aggregate([([], "count_all"), *((name, "sum") for name in names)])
        return sums.rename_columns({"count_all": "count"} | {f"{n}_sum": n for n in names})

    totals: dict[Key, Counter[str]] = defaultdict(Counter)
    for part in ordered_map(summed, batches):
        for row in part.to_pylist():
            key = tuple(row.pop(name) for name in keys)
            totals[key].update({name: value or 0 for name, value in row.items()})
    return dict(totals)


def rows_by_vcpu(batch: pa.RecordBatch) -> Iterator[tuple[Key, Array]]:
    """Yield each host, domain and vCPU in a batch of one source, with the numbers of its rows."""
    if not batch.num_rows:
        return
    host = batch["machine"][0].as_py()
    domains, vcpus = to_numpy(batch["domain"]), to_numpy(batch["vcpu"])
    keys = domains.astype(np.int64) << 32 | vcpus.astype(np.uint32)
    order = np.argsort(keys, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield (host, int(domains[rows[0]]), int(vcpus[rows[0]])), rows
