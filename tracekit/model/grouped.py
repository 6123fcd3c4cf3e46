"""Streaming a sorted result so that rows that belong together stay together."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.model.arrays import numbers


def whole_groups(batches: Iterable[pa.RecordBatch], key: str) -> Iterator[pa.RecordBatch]:
    """Cut batches anew, never inside a run of rows with one value of `key`. None is empty."""
    held: list[pa.RecordBatch] = []
    for batch in filter(len, batches):
        others = np.flatnonzero(numbers(pc.not_equal(batch[key], batch[key][-1])))
        last_run = int(others[-1]) + 1 if len(others) else 0
        if last_run:
            yield pa.concat_batches([*held, batch.slice(0, last_run)])
            held = []
        held.append(batch.slice(last_run))
    if held:
        yield pa.concat_batches(held)
