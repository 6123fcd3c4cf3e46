"""Tables that say why packets were slow."""

from tracekit.model.catalog.journeys import EXCHANGE, JOURNEY
from tracekit.model.schema import DUR, INT32, INT64, TEXT, TS, Column, Table

WAITS = Table(
    "waits",
    "a part of an exchange, or of a journey outside any. Parts are disjoint and sum to its `dur`",
    (
        TS,
        DUR,
        EXCHANGE,
        JOURNEY,
        Column("kind", TEXT, "What the time was spent on"),
        Column("reason", TEXT, "Why"),
        Column("machine", TEXT, "The machine that waited"),
        Column("vcpu", INT32, "Its vCPU"),
        Column("cpu", INT32, "The CPU that it waited for"),
        Column("holder_machine", TEXT, "The machine that held that CPU"),
        Column("holder_domain", INT32, "The domain that held it"),
        Column("holder_tid", INT32, "The thread that held it"),
    ),
)

FINDINGS = Table(
    "findings",
    "a named problem",
    (
        Column("code", TEXT, "A stable name for the problem"),
        Column("machine", TEXT, "The machine that suffered it"),
        TS,
        DUR,
        Column("count", INT64, "How often it happened"),
        Column("exchange", INT64, "The worst case"),
        Column("message", TEXT, "The evidence"),
        Column("advice", TEXT, "What to try"),
    ),
)

TABLES = (WAITS, FINDINGS)
