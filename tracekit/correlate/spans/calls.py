"""One call for each request, however many captures saw it, matched with the spans from files."""

from collections.abc import Iterator

import pyarrow as pa

from tracekit.columns.arrow import whole_groups
from tracekit.model.queries import by_partition
from tracekit.model.tables import Tables

_WITH_EXCHANGES = "from requests left join carried using (source, frame, identity)"
_WITHOUT_EXCHANGES = "select *, null::bigint as exchange, exchange as connection from _requests"

_SIGHTING = "{'ts': ts, 'dur': dur, 'raw_ts': raw_ts, 'source': source}"
_EACH_ALONE = f"select *, {_SIGHTING} as client, client as server from seen"

# An identity can recur, as a DNS id does. Then its sightings belong together only if they are
# much nearer in time than any two in one capture, other than the two sides of a NAT.
# The request takes longest where it is seen nearest the client, which holds on any clock.
_ACROSS_CAPTURES = f"""
with recurring as (
    select identity from seen group by all having count(*) > 1
), repeats as (
    select *, if(exchange = lag(exchange) over here and (src, dst) != lag((src, dst)) over here,
                 null, ts - lag(ts) over here) as gap
    from seen semi join recurring using (identity)
    window here as (partition by protocol, identity, source order by ts, frame)
), marked as (
    select *, ts - lag(ts) over in_order >= min(gap) over (partition by protocol, identity) // 2
              as is_new
    from repeats window in_order as (partition by protocol, identity order by ts, source, frame)
), numbered as (
    select *, count_if(is_new is true) over in_order as occurrence,
           {_SIGHTING} as sighting,
           (coalesce(dur, -1), -ts, source) as outward,
           (dur is not null, -coalesce(dur, 0), ts, source) as inward
    from marked window in_order as (partition by protocol, identity order by ts, source, frame)
)
select protocol, identity, min(exchange) as exchange,
       arg_min(connection, exchange) as connection,
       arg_max(sighting, outward) as client, arg_max(sighting, inward) as server,
       arg_max(columns(['src', 'src_port', 'method', 'code', 'error', 'status']), outward),
       arg_max(columns(['dst', 'dst_port']), inward),
       -- A snap length can cut these short in some captures.
       arg_max(columns(['name', 'application']), (target is not null, method is not null, name)),
       max(columns(['target', 'host', 'trace_id', 'span_id', 'parent_id']))
from numbered group by protocol, identity, occurrence
union all by name
{_EACH_ALONE} anti join recurring using (identity)
"""

# A server's span is a child of its client's, or in Zipkin may share its id.
_WITH_REPORTED = """
with by_id as (
    select trace_id, span_id,
           min(service) filter (kind is distinct from 'server' or not _shared) as client_service,
           min(service) filter (kind = 'server') as server_service,
           bool_or(not _shared or kind is distinct from 'server') as has_client,
           bool_or(kind = 'server') and bool_or(_shared or kind = 'client') as has_server
    from reported group by all
), by_parent as (
    select trace_id, parent_id, min(span_id) as span_id, min(service) as service
    from reported where kind = 'server' and not _shared group by all
)
select n.* replace (
    coalesce(if(i.has_server, i.span_id, p.span_id), n.server_id) as server_id,
    coalesce(i.client_service, n.client_service) as client_service,
    coalesce(if(i.has_server, i.server_service, p.service), n.server_service) as server_service,
    i.has_client is true as client_reported,
    i.has_server is true or p.span_id is not null as server_reported
)
from named n
left join by_id i on i.trace_id = n.trace_id and i.span_id = n.span_id
left join by_parent p on p.trace_id = n.trace_id and p.parent_id = n.span_id
"""

_REPORTED = "select trace_id, span_id, parent_id, service, kind, _shared from spans"

# Ids that no header gave come from a hash, so that the same captures always give the same ones.
_NAMED = """
select protocol, src, dst, src_port, dst_port, method, target, code, parent_id,
       exchange, connection,
       application, name, error, status,
       coalesce(trace_id, digest) as trace_id, trace_id is not null as has_header,
       null::bigint as caller,
       coalesce(span_id, left(digest, 16)) as span_id, right(digest, 16) as server_id,
       client.ts as client_ts, client.dur as client_dur,
       client.raw_ts as client_raw_ts, client.source as client_source,
       server.ts as server_ts, server.dur as server_dur,
       server.raw_ts as server_raw_ts, server.source as server_source,
       src as client_service,
       coalesce(host, if(':' in dst, '[' || dst || ']', dst) || ':' || dst_port) as server_service,
       false as client_reported, false as server_reported
from (select *, md5(concat_ws(' ', identity, src_port, client.raw_ts)) as digest from merged)
"""

_WITH_CALLERS = """
select n.* replace (c.caller as caller), coalesce(c.root, n.exchange) as root
from named n left join called c using (exchange)
"""
# A request without a header joins the first trace that a header in its tree names, else its root's.
_IN_TREES = """
select * exclude (root) replace (if(has_header or root is null, trace_id,
    first(trace_id) over (partition by root order by not has_header, client_ts, span_id)
) as trace_id) from named
"""


def calls_by_trace(tables: Tables, correlate: bool, has_files: bool) -> Iterator[pa.RecordBatch]:
    """Stream a row for each request: whole traces, each in time order.

    Every table is read to its end before the first batch comes.
    """
    if correlate:
        requests = tables.sql_batches("from _requests")
        carried = tables.sql_batches("from _request_exchanges")
        seen = by_partition(tables, _WITH_EXCHANGES, "frame", requests=requests, carried=carried)
    else:
        seen = tables.sql_batches(_WITHOUT_EXCHANGES)
    merged = _ACROSS_CAPTURES if correlate else _EACH_ALONE
    named = f"with merged as ({merged}) {_NAMED}"
    order = "trace_id, client_ts, client_dur desc, src_port, client_source"
    is_nested, is_reported = (correlate and tables.has_rows("_calls")), correlate and has_files
    calls = by_partition(
        tables, named, "identity", "" if is_nested or is_reported else order, seen=seen
    )
    if is_nested:
        called = tables.sql_batches("select exchange, caller, root from _calls")
        calls = by_partition(tables, _WITH_CALLERS, "exchange", named=calls, called=called)
        calls = by_partition(tables, _IN_TREES, "root", "" if is_reported else order, named=calls)
    if is_reported:
        reported = tables.sql_batches(_REPORTED)
        calls = by_partition(
            tables, _WITH_REPORTED, "trace_id", order, named=calls, reported=reported
        )
    return whole_groups(calls, "trace_id")
