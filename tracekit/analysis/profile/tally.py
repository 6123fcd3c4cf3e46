"""Counting and summing a stream of batches by a few keys, without the cost of starting DuckDB."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import to_numpy
from tracekit.columns.groups import distinct_values
from tracekit.columns.parallel import ordered_map

Key = tuple[Any, ...]


def tally(batches: Iterable[pa.RecordBatch], keys: Sequence[str]) -> dict[Key, Counter[str]]:
    """Return each key's `count`, and the sum of every other column. Keys must be few."""

    def summed(batch: pa.RecordBatch) -> tuple[list[Key], dict[str, list[int]]]:
        groups, found = distinct_values(batch, keys)
        sums = {"count": np.bincount(groups, minlength=len(found)).tolist()}
        for name in batch.schema.names:
            if name not in keys:
                values = to_numpy(batch[name], 0)
                total = np.zeros(len(found), np.result_type(values, np.int64))
                np.add.at(total, groups, values)
                sums[name] = total.tolist()
        return found, sums

    totals: dict[Key, Counter[str]] = defaultdict(Counter)
    for found, sums in ordered_map(summed, batches):
        for name, values in sums.items():
            for key, value in zip(found, values, strict=True):
                totals[key][name] += value
    return dict(totals)
