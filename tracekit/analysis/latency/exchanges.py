"""The exchanges that a question is about, as a stream or as a row each with its waits."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from tracekit.columns.arrow import to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.spool import SpooledRows
from tracekit.model.catalog.journeys import EXCHANGES
from tracekit.model.catalog.waits import KINDS
from tracekit.model.queries import by_partition, rows_of
from tracekit.model.schema import is_public
from tracekit.model.tables import Tables

_TOTALS = ", ".join(f"sum(dur) filter (kind = '{kind}')::bigint as {kind}" for kind in KINDS)
_OF_ANSWERED = {kind: f"if(dur is null, null, coalesce({kind}, 0)) as {kind}" for kind in KINDS}
# Scripts may read columns by position, so later ones follow `holder`.
_FIRST_KINDS = (
    "vcpu_runnable",
    "vcpu_offline",
    "thread_runnable",
    "thread_blocked",
    "running",
    "unexplained",
)
_WITH_WAITS = f"""
select chosen.* exclude (parent, connection), {", ".join(map(_OF_ANSWERED.pop, _FIRST_KINDS))},
       holder, parent, connection, {", ".join(_OF_ANSWERED.values())}
from chosen left join (
    select exchange, {_TOTALS}, arg_max(_holder, (dur, ts)) as holder from waited group by all
) using (exchange)
"""


def read_exchanges(tables: Tables, columns: Sequence[str], where: str | None) -> SpooledRows:
    """Read `exchange` and `columns` of those that meet an SQL condition."""
    schema = pa.schema(map(EXCHANGES.schema.field, ["exchange", *columns]))
    if where is None:
        return SpooledRows(schema, tables.batches("exchanges", schema.names))
    # The line breaks keep a comment in the condition from reaching further.
    chosen = tables.sql_batches(f"select exchange from exchanges where (\n{where}\n)")
    return SpooledRows(schema, rows_of(ids_of(chosen), tables, "exchanges", columns))


def ids_of(batches: Iterable[pa.RecordBatch]) -> IdSet:
    return IdSet(to_numpy(batch["exchange"]) for batch in batches)


def exchange_rows(tables: Tables, whole: Tables, where: str | None) -> pa.RecordBatchReader:
    """Add a column of ns for each kind, and `holder`: who held the CPU in the longest wait."""
    columns = [name for name in EXCHANGES.schema.names[1:] if is_public(name)]
    chosen = read_exchanges(tables, columns, where)
    waited = whole.sql_batches("select exchange, ts, dur, kind, _holder from waits")
    return by_partition(whole, _WITH_WAITS, "exchange", "exchange", chosen=chosen, waited=waited)
