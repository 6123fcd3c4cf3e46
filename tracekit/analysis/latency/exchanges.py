"""The exchanges that a question is about, and the parts of their time."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tracekit.model.arrays import Array, Int64s, contiguous, numbers
from tracekit.model.tables import Tables


def read_exchanges(tables: Tables, columns: Sequence[str], where: str | None) -> pa.RecordBatch:
    """Read `exchange` and `columns` of those that meet an SQL condition."""
    table = tables.table("exchanges", ["exchange", *columns])
    if where is not None:
        # The line breaks keep a comment in the condition from reaching further.
        chosen = tables.sql(f"select exchange from exchanges where (\n{where}\n)")
        table = table.filter(np.isin(numbers(table["exchange"]), numbers(chosen["exchange"])))
    return pa.RecordBatch.from_arrays(list(map(contiguous, table.columns)), schema=table.schema)


def parts_of(
    exchanges: Int64s, tables: Tables, table: str, columns: Sequence[str]
) -> Iterator[tuple[Array, pa.RecordBatch]]:
    """Stream the rows of a table that belong to some exchanges, with each one's place in that list.

    Give it the trace from before any time was selected, or parts may be missing.
    """
    # Null and every id beyond the last find the -1 at the end.
    places = np.full(exchanges.max(initial=0) + 2, -1, np.int32)
    places[exchanges] = np.arange(len(exchanges))
    for batch in tables.batches(table, ["exchange", *columns]):
        found = places[np.minimum(numbers(batch["exchange"]), len(places) - 1)]
        if (wanted := found >= 0).all():
            yield found, batch
        elif wanted.any():
            yield found[wanted], batch.filter(wanted)
