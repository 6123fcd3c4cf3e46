"""The `events` view: the event tables of a source, merged back into one sequence."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import to_numpy
from tracekit.model.tables import BATCH_ROWS


class _Cursor:
    """The unread rows of one event table."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._batch = next(batches, None)

    def next_order(self) -> int | None:
        return None if self._batch is None else self._batch["_order"][0].as_py() or 0

    def take_before(self, end: int) -> Iterator[pa.RecordBatch]:
        while self._batch is not None:
            count = int(np.searchsorted(to_numpy(self._batch["_order"], 0), end))
            if count < self._batch.num_rows:
                if count:
                    yield self._batch.slice(0, count)
                    self._batch = self._batch.slice(count)
                return
            yield self._batch
            self._batch = next(self._batches, None)


def merge_events(
    tables: Iterable[Iterator[pa.RecordBatch]], columns: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """Merge streams that each ascend in `_order`, and keep `columns`."""
    cursors = [_Cursor(batches) for batches in tables]
    while upcoming := [order for cursor in cursors if (order := cursor.next_order()) is not None]:
        end = min(upcoming) + BATCH_ROWS
        rows = pa.concat_batches([part for cursor in cursors for part in cursor.take_before(end)])
        ranked = np.argsort(to_numpy(rows["_order"], 0), kind="stable")
        for start in range(0, len(ranked), BATCH_ROWS):
            yield rows.select(columns).take(ranked[start : start + BATCH_ROWS])
