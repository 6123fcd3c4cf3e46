"""The exchanges that a question is about, as a stream or as a row each with its waits."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import running_max
from tracekit.columns.arrow import codes_and_names, is_in, to_numpy
from tracekit.columns.groups import IdSet, hashed, lowest
from tracekit.columns.intervals import SECOND
from tracekit.columns.rows import changes, run_numbers
from tracekit.columns.spool import SpooledRows
from tracekit.model.catalog.journeys import EXCHANGES
from tracekit.model.catalog.waits import KINDS
from tracekit.model.queries import by_partition, rows_of
from tracekit.model.schema import is_public
from tracekit.model.tables import Tables

# A packet reaches one capture point no later than this after another.
_LONGEST_PATH_NS = SECOND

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


def unused_connections(tables: Tables) -> IdSet:
    """Find the connections that carried no exchange, each in only one of the captures that saw it.

    Rows of two captures are one connection if they overlap in time, on the same ports. Addresses
    are no guide, as NAT renames one end or the other but mostly keeps the ports.
    """
    used = IdSet(to_numpy(batch[0]) for batch in tables.batches("exchanges", ["connection"]))
    if sum(tables.has_rows("connections", row["source"]) for row in tables.rows("sources")) <= 1:
        every = (to_numpy(batch[0]) for batch in tables.batches("connections", ["connection"]))
        return IdSet(ids[~used.contains(ids)] for ids in every)
    columns = ["connection", "ts", "dur", "src_port", "dst_port", "protocol", "source"]
    rows = tables.table("connections", columns)
    ids, ts, dur, *ports = (to_numpy(rows[name]) for name in columns[:5])
    keys = hashed(*ports, is_in(rows["protocol"], "TCP").astype(np.int64)).view(np.int64)
    order = np.lexsort((ts, keys))
    ids, ts, keys = ids[order], ts[order], keys[order]
    reach = running_max(keys, ts + dur[order] + _LONGEST_PATH_NS)
    groups = run_numbers(changes(keys) | (ts > np.roll(reach, 1)))
    # The capture in which it has exchanges speaks for it, or else the first.
    sources, names = codes_and_names(rows["source"])
    sources, is_unused = sources[order].astype(np.int64), ~used.contains(ids)
    chosen = lowest(groups, sources + is_unused * len(names), len(ids))[groups] % len(names)
    return IdSet([ids[is_unused & (sources == chosen)]])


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
