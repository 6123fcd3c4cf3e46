"""Reading tables that may be larger than the budget: by partition, or by exchange.

DuckDB spills a lone sort well, but fails on several joins and aggregates at once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import (
    WIDE_BATCH_ROWS,
    Array,
    Int64s,
    filtered,
    in_plain_text,
    narrowed,
    nullable,
    to_numpy,
)
from tracekit.columns.budget import working_bytes
from tracekit.columns.groups import IdSet, rows_by_key
from tracekit.columns.parallel import ordered_map
from tracekit.columns.parts import in_parts
from tracekit.columns.spool import Spool, SpooledRows
from tracekit.errors import UsageError
from tracekit.model.tables import Tables

# The hash tables of our queries take up to this many times the size of their input.
_EXPANSION = 6


def by_partition(
    tables: Tables,
    query: str,
    key: str,
    order: str = "",
    **inputs: pa.RecordBatchReader | SpooledRows,
) -> pa.RecordBatchReader:
    """Run a query that only ever combines rows of `inputs` that agree in the column `key`.

    `order` is a list as after ORDER BY. Every input is read to its end before this returns.
    """
    whole = {name: SpooledRows(rows.schema, rows) for name, rows in inputs.items()}
    count = sum(rows.nbytes for rows in whole.values()) * _EXPANSION // working_bytes() + 1
    ordering = f"order by {order}" if order else ""
    if count == 1:
        return tables.sql_batches(f"from ({query}) {ordering}", **whole)
    parts = {name: _partitions(tables, whole.pop(name), key, count) for name in inputs}
    results = None
    for _ in range(count):
        rows = tables.sql_batches(query, **{name: own.pop() for name, own in parts.items()})
        results = results or SpooledRows(rows.schema)
        results.extend(rows)
    return tables.sql_batches(f"from results {ordering}", results=results)


def _partitions(tables: Tables, rows: SpooledRows, key: str, count: int) -> list[SpooledRows]:
    spool = Spool()
    parts = [SpooledRows(rows.schema, spool=spool) for _ in range(count)]
    numbered = f"select *, (hash({key}) % {count})::integer as partition_number from unparted"
    for batch in _joined(tables.sql_batches(numbered, unparted=rows), working_bytes() // 16):
        for number, share in rows_by_key(to_numpy(batch["partition_number"])):
            parts[number].extend([batch.select(rows.schema.names).take(nullable(share))])
    return parts


def _joined(batches: Iterable[pa.RecordBatch], least_bytes: int) -> Iterator[pa.RecordBatch]:
    """Join batches, so that each partition's share of one is not tiny."""
    pending: list[pa.RecordBatch] = []
    for batch in batches:
        pending.append(batch)
        if sum(each.nbytes for each in pending) >= least_bytes:
            joined, pending = pa.concat_batches(pending), []
            yield joined
    if pending:
        yield pa.concat_batches(pending)


def having(
    tables: Tables, table: str, key: str, ids: IdSet, columns: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    """Stream `key` and `columns` of the rows whose `key` is among `ids`."""
    for batch in tables.batches(table, [key, *columns]):
        if (wanted := ids.contains(to_numpy(batch[key]))).any():
            yield filtered(batch, wanted)


def rows_of(
    exchanges: IdSet, tables: Tables, table: str, columns: Sequence[str]
) -> Iterator[pa.RecordBatch]:
    return having(tables, table, "exchange", exchanges, columns)


def rows_with(
    tables: Tables, table: str, key: str, ids: Iterable[int | None]
) -> list[dict[str, Any]]:
    """Return whole rows, for a few ids. With none, the table is not read."""
    if not (wanted := [each for each in ids if each is not None]):
        return []
    columns = [name for name in tables.schema(table).names if name != key]
    batches = having(tables, table, key, IdSet([np.array(wanted, np.int64)]), columns)
    return [row for batch in batches for row in batch.to_pylist()]


def find_row(tables: Tables, noun: str, wanted: int) -> dict[str, Any]:
    """Find the exchange or connection that a user asked for. Their ids run from 1."""
    table = f"{noun}s"
    if 0 < wanted < 1 << 63 and (found := rows_with(tables, table, noun, [wanted])):
        return found[0]
    last = max((to_numpy(batch[noun]).max() for batch in tables.batches(table, [noun])), default=0)
    known = f"they run from 1 to {last}" if last else "this trace has none"
    raise UsageError(f"there is no {noun} {wanted}; {known}")


def by_exchange(
    tables: Tables, table: str, columns: Sequence[str], last: int
) -> Iterator[pa.RecordBatch]:
    """Stream `exchange` and `columns` of a table in parts, each for a range of ids up to `last`.

    The ranges are the same for every table, so the parts of several can be joined in turn.
    """
    ids = (to_numpy(batch["exchange"]) for batch in tables.batches(table, ["exchange"]))
    parts = [(own // WIDE_BATCH_ROWS).astype(np.int32) for own in ids]
    schema = narrowed(tables.schema(table), ["exchange", *columns])
    return in_parts(schema, tables.batches(table, schema.names), parts, last // WIDE_BATCH_ROWS + 1)


def leading_rows(
    tables: Tables,
    table: str,
    columns: Sequence[str],
    count: int,
    keys: Callable[[pa.RecordBatch], Sequence[Array]],
) -> list[dict[str, Any]]:
    """Return the `count` rows with the lowest `keys`, the first of which decides first."""

    def leading(rows: pa.RecordBatch) -> pa.RecordBatch:
        return in_plain_text(rows.take(nullable(np.lexsort(keys(rows)[::-1])[:count])))

    best: list[pa.RecordBatch] = []
    for batch in ordered_map(leading, tables.batches(table, columns)):
        best = [leading(pa.concat_batches([*best, batch]))]
    return [row for rows in best for row in rows.to_pylist()]


def exchanges_by_id(tables: Tables, ids: Int64s, columns: Sequence[str]) -> pa.Table:
    """Return a row of `exchanges`, which is not in id order, for each id; null if it is unknown."""
    schema = pa.schema(map(tables.schema("exchanges").field, ["exchange", *columns]))
    rows = pa.Table.from_batches(rows_of(IdSet([ids]), tables, "exchanges", columns), schema)
    present = to_numpy(rows["exchange"])
    order = np.append(np.argsort(present), -1)
    found = order[np.searchsorted(present[order[:-1]], ids)]
    return rows.take(nullable(found, (found >= 0) & (np.append(present, 0)[found] == ids)))
