"""The one pass over all samples, which merges those that a profile cannot tell apart."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.budgets import SampledEvent
from tracekit.analysis.profile.stacks import FUNCTION, Functions
from tracekit.columns.arrow import Int64s, nullable, plain_schema, to_numpy
from tracekit.columns.spool import SpooledRows
from tracekit.model.catalog import TABLES
from tracekit.model.schema import BOOL, FLOAT, INT32, INT64, TEXT
from tracekit.model.tables import Tables

_COPIED = ("source", "event", "pid", "comm", "mode", "cpu")
# The stack alone would not do: its leaf need not be the sampled function.
_DERIVED = {"function": INT32, "stack": INT64, "is_main_thread": BOOL}
_KEYS = (*_COPIED, *_DERIVED)
# `timely_period` is that of the samples within their event's `window`.
_SUMS = {"samples": INT64, "period": INT64, "period_variance": FLOAT, "timely_period": FLOAT}
_GROUPS = plain_schema(
    pa.schema([*map(TABLES["samples"].schema.field, _COPIED), *(_DERIVED | _SUMS).items()])
)


def group_samples(
    tables: Tables, events: Sequence[SampledEvent], functions: Functions, models: Int64s
) -> pa.Table:
    """Arrow groups each batch by its dictionary codes, which is far cheaper than DuckDB's text.

    Each stack is replaced by its entry in `models`.
    """
    sums = ", ".join(
        f"try_cast(sum({name}) as {'bigint' if kind == INT64 else 'double'}) as {name}"
        for name, kind in _SUMS.items()
    )
    batches = _grouped_batches(tables, events, functions, models)
    query = f"select {', '.join(_KEYS)}, {sums} from parts group by all"
    return compact(tables.sql_batches(query, parts=SpooledRows(_GROUPS, batches)))


def compact(rows: pa.RecordBatchReader) -> pa.Table:
    """Keep each name once for each batch, not once for each row."""
    schema = pa.schema([(f.name, TEXT if f.type == pa.string() else f.type) for f in rows.schema])
    return pa.Table.from_batches((batch.cast(schema) for batch in rows), schema)


def _grouped_batches(
    tables: Tables, events: Sequence[SampledEvent], functions: Functions, models: Int64s
) -> Iterator[pa.RecordBatch]:
    for source in dict.fromkeys(each.source for each in events):
        # The events of a source that tell time all have the same `window`.
        timed = next((e for e in events if e.source == source and e.window), None)
        columns = [*_COPIED, *FUNCTION, "stack", "tid", "period", *(["ts"] if timed else [])]
        for batch in tables.batches("samples", columns, source):
            # Without the table `stacks`, every id is out of range and so gets the empty stack.
            stacks = models[to_numpy(batch["stack"]).clip(max=len(models) - 1)]
            numbered = {"function": functions.number(batch), "stack": stacks}
            rows = pa.table(_with_sums(batch, timed) | numbered)
            grouped = rows.group_by(_KEYS, use_threads=False)
            summed = grouped.aggregate([(name, "sum") for name in _SUMS])
            summed = summed.select([*_KEYS, *(f"{name}_sum" for name in _SUMS)])
            yield from summed.rename_columns(_GROUPS.names).cast(_GROUPS).to_batches()


def _with_sums(batch: pa.RecordBatch, timed: SampledEvent | None) -> dict[str, pa.Array]:
    columns = {name: batch[name] for name in (*_COPIED, "period")}
    periods = timely = to_numpy(batch["period"], 0).astype(np.float64)
    if timed and timed.window:
        times = to_numpy(batch["ts"])
        timely = periods * ((times >= timed.window[0]) & (times <= timed.window[1]))
    if not (timed and timed.has_cpus):
        columns["cpu"] = pa.nulls(batch.num_rows, batch["cpu"].type)
    return columns | {
        "is_main_thread": pc.equal(batch["tid"], batch["pid"]),
        "samples": nullable(np.ones(batch.num_rows, np.int64)),
        "period_variance": nullable(periods * periods),
        "timely_period": nullable(timely),
    }
