"""Adding a client's and a server's span for each call, unless a span file has them already."""

from tracekit.correlate.spans.callers import with_callers
from tracekit.correlate.spans.calls import calls_by_trace
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import DerivedSink, Tables

INFERRED = Problem(
    "span_parents_inferred",
    "info",
    "{count} client spans from packets were given the server span that encloses them as their "
    "parent, since their headers name none. They have the attribute `tracekit.parent_inferred`",
)

# Attributes follow OpenTelemetry's conventions, in which only a client counts 4xx as an error.
_REBUILT = """
select {side}_ts as ts, {side}_dur as dur, {side}_raw_ts as raw_ts, trace_id,
       {span_id} as span_id, {parent_id} as parent_id, {side}_service as service,
       if(protocol = 'HTTP', concat_ws(' ', method, target),
          concat_ws(' ', protocol, method, target)) as name,
       '{side}' as kind,
       case when code is null then 'unset'
            when code >= if(protocol = 'DNS', 1, {first_error}) then 'error'
            else 'ok' end as status,
       concat(
           '{{"network.protocol.name":"', lower(protocol), '"',
           case protocol
               when 'HTTP' then concat(
                   ',"http.request.method":"', method, '"', ',"url.path":' || to_json(target),
                   ',"http.response.status_code":' || code)
               when 'DNS' then concat(
                   ',"dns.question.name":' || to_json(target),
                   ',"dns.question.type":"' || method || '"', ',"dns.response_code":' || code)
               else ',"tracekit.timing_only":true'
           end,
           ',"client.address":"', src, '","client.port":', src_port,
           ',"server.address":"', dst, '","server.port":', dst_port,
           if({inferred}, ',"tracekit.parent_inferred":true', ''), '}}'
       ) as attributes,
       exchange, source, machine
from _calls join (select source, machine from sources) on source = {side}_source
where not {side}_reported
"""
_CLIENTS = _REBUILT.format(
    side="client", span_id="span_id", parent_id="parent_id", first_error=400,
    inferred="parent_inferred",
)  # fmt: skip
_SERVERS = _REBUILT.format(
    side="server", span_id="server_id", parent_id="span_id", first_error=500, inferred=False
)

_REPORTED = """
select s.* exclude (exchange), s._raw_end, s._scope, s._trace_state, s._shared, s._clock, c.exchange
from spans s left join (
    select trace_id, span_id, min(exchange) as exchange from (
        select trace_id, span_id, exchange from _calls where client_reported
        union all select trace_id, server_id, exchange from _calls where server_reported
    ) group by all
) c using (trace_id, span_id)
"""


def derive_spans(tables: Tables, sink: DerivedSink, correlate: bool) -> None:
    """Emit `_calls` and `spans`. Unless `correlate`, each capture's requests stay its own."""
    for calls in calls_by_trace(tables, correlate):
        columns = with_callers(calls)
        sink.report(INFERRED, columns["parent_inferred"].true_count)
        sink.emit("_calls", columns)
    parts = [_CLIENTS, _SERVERS, *([_REPORTED] if tables.has_rows("spans") else [])]
    # Sorting reads the decoded `spans` to their end, before the first emit hides them.
    query = " union all by name ".join(f"({part})" for part in parts)
    order = "ts, trace_id, kind, span_id, source, dur, name, attributes"
    for spans in tables.sql_batches(f"from ({query}) order by {order}"):
        sink.emit("spans", dict(zip(spans.schema.names, spans.columns, strict=True)))
