"""A row for each exchange, with its time by kind of wait: for a spreadsheet or a script."""

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.exchanges import parts_of, read_exchanges
from tracekit.model.arrays import codes_and_names, is_valid, labels, nullable, numbers
from tracekit.model.catalog.journeys import EXCHANGES
from tracekit.model.catalog.waits import KINDS
from tracekit.model.schema import is_public
from tracekit.model.tables import BATCH_ROWS, Tables


def exchange_rows(tables: Tables, whole: Tables, where: str | None) -> pa.Table:
    """Add a column of ns for each kind, and `holder`: who held the CPU in the longest wait."""
    columns = [name for name in EXCHANGES.schema.names[1:] if is_public(name)]
    exchanges = read_exchanges(tables, columns, where)
    totals = np.zeros((len(KINDS), len(exchanges)), np.int64)
    longest, holders = np.zeros(len(exchanges), np.int64), np.full(len(exchanges), -1)
    holder_numbers: dict[str, int] = {}
    ids = numbers(exchanges["exchange"])
    for places, waits in parts_of(ids, whole, "waits", ["dur", "kind", "_holder"]):
        times = numbers(waits["dur"])
        codes, kinds = codes_and_names(waits["kind"])
        np.add.at(totals, (np.array(list(map(list(KINDS).index, kinds)))[codes], places), times)

        codes, names = codes_and_names(waits["_holder"])
        known = [holder_numbers.setdefault(name, len(holder_numbers)) for name in names]
        held = np.flatnonzero(codes >= 0)
        np.maximum.at(longest, places[held], times[held])
        held = held[times[held] == longest[places[held]]]
        holders[places[held]] = np.array(known, np.int64)[codes[held]]
    is_answered = is_valid(exchanges["dur"])
    for kind, times in zip(KINDS, totals, strict=True):
        exchanges = exchanges.append_column(kind, nullable(times, is_answered))
    rows = pa.table(exchanges.append_column("holder", labels(holders, list(holder_numbers))))
    return pa.Table.from_batches(rows.to_batches(BATCH_ROWS), rows.schema)
