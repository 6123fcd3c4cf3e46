"""Tables of request traces."""

from tracekit.model.schema import DUR, INT64, ORIGIN, TEXT, TS, Column, Table

SPANS = Table(
    "spans",
    "a span, read or rebuilt from packets",
    (
        TS,
        DUR,
        Column("trace_id", TEXT, "The trace's id, in lower-case hex"),
        Column("span_id", TEXT, "The span's id, in lower-case hex"),
        Column("parent_id", TEXT, "Its parent's `span_id`"),
        Column("service", TEXT, "The service that did the work"),
        Column("name", TEXT, "The operation"),
        Column("kind", TEXT, "Its role"),
        Column("status", TEXT, "How it ended"),
        Column("attributes", TEXT, "Its attributes, as a JSON object"),
        Column("exchange", INT64, "The exchange that carried it"),
        *ORIGIN,
    ),
)

TABLES = (SPANS,)
