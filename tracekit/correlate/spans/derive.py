"""Adding a client's and a server's span for each call, unless a span file has them already."""

import pyarrow as pa

from tracekit.columns.parallel import ordered_map
from tracekit.correlate.spans.callers import with_callers
from tracekit.correlate.spans.calls import calls_by_trace
from tracekit.correlate.spans.rebuilt import rebuilt_spans
from tracekit.model.diagnostics import Problem
from tracekit.model.queries import by_partition
from tracekit.model.tables import DerivedSink, Tables

INFERRED = Problem(
    "span_parents_inferred",
    "info",
    "{count} client spans from packets were given the server span that encloses them as their "
    "parent, since their headers name none. They have the attribute `tracekit.parent_inferred`",
)

_WITH_EXCHANGES = """
select * from reported left join (
    select trace_id, span_id, min(exchange) as exchange,
           arg_min(connection, exchange) as connection
    from carried group by all
) using (trace_id, span_id)
"""
_CARRIERS = ("exchange", "connection")
_ORDER = "ts, trace_id, kind, span_id, source, dur, name, attributes"


def derive_spans(tables: Tables, sink: DerivedSink, correlate: bool) -> None:
    """Emit all `spans`. Unless `correlate`, each capture's requests stay its own."""
    machines = {row["source"]: row["machine"] for row in tables.rows("sources")}
    # The first emit hides the files' spans from any later reader.
    has_files = tables.has_rows("spans")
    schema = pa.schema([field for field in tables.schema("spans") if field.name not in _CARRIERS])
    reported = pa.RecordBatchReader.from_batches(schema, tables.batches("spans", schema.names))

    def rebuilt(batch: pa.RecordBatch) -> tuple[dict[str, pa.Array], dict[str, pa.Array]]:
        calls = with_callers(batch)
        return calls, rebuilt_spans(calls, machines)

    for calls, spans in ordered_map(rebuilt, calls_by_trace(tables, correlate, has_files)):
        sink.report(INFERRED, calls["parent_inferred"].true_count)
        sink.emit("spans", spans)
        for side, span_id in ("client", "span_id"), ("server", "server_id"):
            columns = {
                "trace_id": "trace_id",
                "span_id": span_id,
                **{name: name for name in _CARRIERS},
            }
            matched = calls[f"{side}_reported"]
            sink.emit(
                "_reported_exchanges", {k: calls[c].filter(matched) for k, c in columns.items()}
            )
    if has_files:
        carried = tables.sql_batches("from _reported_exchanges")
        for batch in by_partition(
            tables, _WITH_EXCHANGES, "trace_id", _ORDER, reported=reported, carried=carried
        ):
            sink.emit("spans", dict(zip(batch.schema.names, batch.columns, strict=True)))
