"""Counting and summing a stream of batches by a few keys, without the cost of starting DuckDB."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import pyarrow as pa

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
