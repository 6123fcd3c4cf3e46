"""Rows by their ids. Ids count from 1 with few gaps, but a table need not be in their order."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from tracekit.model.arrays import Int64s, Mask, filtered, nullable, numbers
from tracekit.model.tables import Tables


class IdSet:
    """A bit for each id. A negative id is null, and in no set."""

    def __init__(self, batches: Iterable[Int64s] = ()) -> None:
        self._bits = np.zeros(1, np.uint8)
        for ids in batches:
            self.add(ids)

    def add(self, ids: Int64s) -> None:
        ids = ids[ids >= 0]
        # The last byte stays 0, for the ids that are null or beyond it.
        if (size := int(ids.max(initial=0)) // 8 + 2) > len(self._bits):
            self._bits = np.append(self._bits, np.zeros(size, np.uint8))
        np.bitwise_or.at(self._bits, ids >> 3, (1 << (ids & 7)).astype(np.uint8))

    def contains(self, ids: Int64s) -> Mask:
        found: Mask = self._bits[np.minimum(ids >> 3, len(self._bits) - 1)] >> (ids & 7) & 1 != 0
        return found


def rows_of(
    exchanges: IdSet, tables: Tables, table: str, columns: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """Stream `exchange` and `columns` of the rows of a table that belong to some exchanges."""
    for batch in tables.batches(table, ["exchange", *columns]):
        if (wanted := exchanges.contains(numbers(batch["exchange"]))).any():
            yield filtered(batch, wanted)


def exchanges_by_id(tables: Tables, ids: Int64s, columns: Sequence[str]) -> pa.Table:
    """Return a row of `exchanges` for each id. That of an unknown id is null."""
    schema = pa.schema(map(tables.schema("exchanges").field, ["exchange", *columns]))
    rows = pa.Table.from_batches(rows_of(IdSet([ids]), tables, "exchanges", columns), schema)
    present = numbers(rows["exchange"])
    order = np.append(np.argsort(present), -1)
    found = order[np.searchsorted(present[order[:-1]], ids)]
    return rows.take(nullable(found, (found >= 0) & (np.append(present, 0)[found] == ids)))
