"""How long each endpoint of each service takes, as its callers see it."""

import pyarrow as pa

from tracekit.model.tables import Tables

# A part of a path that is a number, a UUID or a long run of hex digits.
_ID = r"/([0-9]+|[0-9a-fA-F-]{16,})(/|$)"

# Ids that follow each other share a slash, hence two replacements.
_ENDPOINTS = f"""
with timed as (
    select trace_id, span_id, parent_id, kind, service, name, status, exchange, dur,
           if(_shared, span_id, parent_id) as caller_id
    from spans where ts is not null
), clients as (
    -- Retries that share an id cannot be told apart, and their servers are timed by themselves.
    select trace_id, span_id, max(dur) as dur from timed where kind = 'client'
    group by all having count(dur) = 1
), entries as (
    from timed where kind in ('server', 'consumer')
    union all
    select r.* from timed r
    anti join timed s on s.trace_id = r.trace_id and s.caller_id = r.span_id
        and s.kind = 'server' and r.kind = 'client'
    where r.parent_id is null and coalesce(r.kind, '') not in ('server', 'consumer')
), waited as (
    select exchange, sum(dur) filter (kind = 'vcpu_runnable') as vcpu,
           sum(dur) filter (kind = 'thread_runnable') as thread
    from waits where kind != 'unexplained' group by all
), served as (
    select e.service, e.trace_id, e.status, e.dur as own, greatest(c.dur, e.dur) as dur,
           regexp_replace(regexp_replace(e.name, '{_ID}', '/{{id}}\\2', 'g'),
                          '{_ID}', '/{{id}}\\2', 'g') as endpoint,
           -- Pipelined requests share an exchange, and each waited no longer than it took.
           if(w.exchange is null, null, least(coalesce(w.vcpu, 0), greatest(c.dur, e.dur))) as vcpu,
           if(w.exchange is null, null, least(coalesce(w.thread, 0), greatest(c.dur, e.dur)))
               as thread
    from entries e
    left join clients c on c.trace_id = e.trace_id and c.span_id = e.caller_id
    left join waited w on w.exchange = e.exchange
)
select service, endpoint, count(*) as requests, count(*) filter (status = 'error') as errors,
       quantile_disc(dur, 0.5) as p50_ns, quantile_disc(dur, 0.9) as p90_ns,
       quantile_disc(dur, 0.99) as p99_ns, max(dur) as max_ns,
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
    return tables.sql(_ENDPOINTS)
