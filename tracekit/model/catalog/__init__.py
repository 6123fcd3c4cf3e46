"""Every table, declared once. `docs/tables.md` is generated from these declarations."""

from tracekit.model.catalog import (
    connections,
    journeys,
    network,
    overview,
    records,
    spans,
    threads,
    verdicts,
    waits,
    xen,
)
from tracekit.model.schema import Table

TABLES: dict[str, Table] = {
    table.name: table
    for area in (
        overview,
        records,
        network,
        connections,
        threads,
        xen,
        journeys,
        waits,
        verdicts,
        spans,
    )
    for table in area.TABLES
}
