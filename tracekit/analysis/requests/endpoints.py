"""How long each endpoint of each service takes, as its callers see it."""

import pyarrow as pa

from tracekit.columns.spool import SpooledRows
from tracekit.model.catalog.spans import PATH_ID
from tracekit.model.queries import by_partition
from tracekit.model.tables import Tables

TIMED = """
select trace_id, span_id, parent_id, kind, service, name, status, exchange, ts, dur,
       if(_shared, span_id, parent_id) as caller_id
from spans where ts is not null
"""

SERVED = f"""
with clients as (
    -- Retries that share an id cannot be told apart, and their servers are timed by themselves.
    select trace_id, span_id, max(dur) as dur, min(status) as status from timed
    where kind = 'client' group by all having count(dur) = 1
), entries as (
    from timed where kind in ('server', 'consumer')
    union all
    select r.* from timed r
    anti join timed s on s.trace_id = r.trace_id and s.caller_id = r.span_id
        and s.kind = 'server' and r.kind = 'client'
    where r.parent_id is null and coalesce(r.kind, '') not in ('server', 'consumer')
)
select e.service, e.trace_id, e.status, e.exchange, e.dur as own, greatest(c.dur, e.dur) as dur,
       e.span_id, e.ts, e.kind, c.status as caller_status,
       regexp_replace(regexp_replace(e.name, '{PATH_ID}', '/{{id}}\\2', 'g'),
                      '{PATH_ID}', '/{{id}}\\2', 'g') as endpoint
from entries e left join clients c on c.trace_id = e.trace_id and c.span_id = e.caller_id
"""

_EXPLAINED = "select exchange, kind, dur from waits where kind != 'unexplained'"

# Pipelined requests share an exchange, and each waited no longer than it took.
_WITH_WAITS = """
select s.*, if(w.exchange is null, null, least(coalesce(w.vcpu, 0), s.dur)) as vcpu,
       if(w.exchange is null, null, least(coalesce(w.thread, 0), s.dur)) as thread
from served s left join (
    select exchange, sum(dur) filter (kind = 'vcpu_runnable')::bigint as vcpu,
           sum(dur) filter (kind = 'thread_runnable')::bigint as thread
    from explained group by all
) w on w.exchange = s.exchange
"""

# One aggregate for all three keeps one copy of the times.
_QUANTILES = "quantile_disc(dur, [0.5, 0.9, 0.99])"
_ENDPOINTS = f"""
select service, endpoint, count(*) as requests, count(*) filter (status = 'error') as errors,
       {_QUANTILES}[1] as p50_ns, {_QUANTILES}[2] as p90_ns, {_QUANTILES}[3] as p99_ns,
       max(dur) as max_ns,
       sum(own) / nullif(sum(dur), 0) as server_share,
       sum(vcpu) / nullif(sum(dur), 0) as vcpu_share,
       sum(thread) / nullif(sum(dur), 0) as thread_share,
       arg_max(trace_id, (coalesce(dur, -1), trace_id)) as slowest_trace_id
from served group by all order by sum(dur) desc nulls last, service, endpoint
"""


def endpoints(tables: Tables) -> pa.Table:
    """Return a row for each endpoint, the one with the most time in all first.

    An endpoint is the name of a server's or consumer's span, or of a trace's root, with `{id}` for
    each id in its path. Its time is that of its client's span where there is one. The shares of
    that time are null where nothing recorded scheduling.
    """
    served = by_partition(tables, SERVED, "trace_id", timed=tables.sql_batches(TIMED))
    explained = tables.sql_batches(_EXPLAINED)
    served = by_partition(tables, _WITH_WAITS, "exchange", served=served, explained=explained)
    return tables.sql(_ENDPOINTS, served=SpooledRows(served.schema, served))
