"""The spans to write: those of the trace, and a child span for each wait in their exchanges."""

import pyarrow as pa

from tracekit.columns.spool import SpooledRows
from tracekit.model.queries import by_partition
from tracekit.model.tables import Tables

_SPANS = """
select ts, dur, trace_id, span_id, parent_id, service, name, kind, status, status_message,
       attributes, events, links, resource, _scope, _trace_state
from spans
"""

# A wait goes under the shortest span that holds it, which is the server's if it can be. Its id is
# a hash, so that the same captures always give the same file.
_WAITS = """
select w.ts, w.dur, s.trace_id, s.span_id as parent_id, s.service, s.resource,
       md5(concat_ws(' ', s.trace_id, s.span_id, w.ts))[:16] as span_id,
       'wait: ' || w.kind as name, 'internal' as kind, 'unset' as status,
       '{"name":"tracekit"}' as _scope,
       json_merge_patch('{}', json_object(
           'tracekit.wait.kind', w.kind, 'tracekit.wait.reason', w.reason,
           'tracekit.wait.machine', w.machine, 'tracekit.wait.vcpu', w.vcpu,
           'tracekit.wait.cpu', w.cpu, 'tracekit.wait.holder_machine', w.holder_machine,
           'tracekit.wait.holder_domain', w.holder_domain, 'tracekit.wait.holder_tid', w.holder_tid
       ))::varchar as attributes
from explained w join carried s
  on s.exchange = w.exchange and w.ts < s.ts + s.dur and s.ts < w.ts + w.dur
qualify row_number() over (
    partition by w.exchange, w.ts
    order by least(w.ts + w.dur, s.ts + s.dur) - greatest(w.ts, s.ts) desc, s.dur, s.kind desc,
             s.span_id
) = 1
"""

# The other kinds only say whose turn it was, which the client's and the server's spans show.
_EXPLAINED = """
from waits where kind not in ('running', 'unexplained', 'server', 'client', 'network', 'transfer')
"""
_CARRIED = """
select ts, dur, trace_id, span_id, service, resource, kind, exchange from spans
where exchange is not null
"""

_ORDER = "service, resource, _scope, ts, trace_id, span_id, kind, dur, name, attributes"


def span_rows(tables: Tables) -> pa.RecordBatchReader:
    """Stream the spans in the order of OTLP's nesting."""
    explained, carried = map(tables.sql_batches, (_EXPLAINED, _CARRIED))
    waits = by_partition(tables, _WAITS, "exchange", explained=explained, carried=carried)
    return tables.sql_batches(
        f"from (({_SPANS}) union all by name (from wait_spans)) order by {_ORDER}",
        wait_spans=SpooledRows(waits.schema, waits),
    )
