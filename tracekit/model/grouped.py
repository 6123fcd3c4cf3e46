"""Streaming a sorted result so that rows that belong together stay together."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.model.arrays import numbers

# Rows of spans are wide, and several copies of a batch exist while it is worked on.
_BATCH_ROWS = 1 << 14


def whole_groups(batches: Iterable[pa.RecordBatch], key: str) -> Iterator[pa.RecordBatch]:
    """Cut batches small, but never inside a run of rows with one value of `key`. None is empty."""
    held: list[pa.RecordBatch] = []
    small = (b.slice(at, _BATCH_ROWS) for b in batches for at in range(0, len(b), _BATCH_ROWS))
    for batch in small:
        others = np.flatnonzero(numbers(pc.not_equal(batch[key], batch[key][-1])))
        last_run = int(others[-1]) + 1 if len(others) else 0
        if last_run:
            yield pa.concat_batches([*held, batch.slice(0, last_run)])
            held = []
        held.append(batch.slice(last_run))
    if held:
        yield pa.concat_batches(held)
