"""A part of a trace: some sources, some tables, some stretches of time, some traffic."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import (
    Int64s,
    Mask,
    filtered,
    is_in,
    is_valid,
    narrowed,
    nullable,
    to_numpy,
)
from tracekit.columns.groups import IdSet, rows_by_group
from tracekit.columns.intervals import Window
from tracekit.columns.rows import ranges
from tracekit.model.catalog import TABLES
from tracekit.model.rotation import TABLES_BY_PIECE
from tracekit.model.tables import BATCH_ROWS, Abridgement, Excerpt
from tracekit.store.memory.layer import Layer

# The columns that say whose traffic a row is. Of two ids, the first that is not null decides.
_TRAFFIC_KEYS = {
    "packets": ("source", "frame"),
    **dict.fromkeys(("connections", "_tcp_stalls"), ("connection",)),
    **dict.fromkeys(("exchanges", "spans", "_calls", "_pool_waits"), ("exchange",)),
    **dict.fromkeys(("journeys", "sightings"), ("journey",)),
    **dict.fromkeys(("hops", "waits", "_finding_cases"), ("exchange", "journey")),
}


@dataclass(frozen=True)
class Traffic:
    """The ids to keep in the tables of packets, and in those derived from them."""

    connections: IdSet
    exchanges: IdSet
    journeys: IdSet
    frames: Mapping[str, IdSet]

    def holds(self, table: str, rows: pa.RecordBatch) -> Mask:
        if table == "packets":
            return among_frames(rows, self.frames)
        ids = {"connection": self.connections, "exchange": self.exchanges, "journey": self.journeys}
        # An application's own spans have no id of either kind, and go by time alone.
        held = np.full(len(rows), table == "spans")
        for key in reversed(_TRAFFIC_KEYS[table]):
            held = np.where(is_valid(rows[key]), ids[key].contains(to_numpy(rows[key])), held)
        return held


def among_frames(rows: pa.RecordBatch, frames: Mapping[str, IdSet]) -> Mask:
    """Tell which rows have a `frame` among those of their `source`."""
    found, numbers = np.zeros(len(rows), np.bool_), to_numpy(rows["frame"])
    for (source,), own in rows_by_group(rows, ["source"]):
        if source in frames:
            found[own] = frames[source].contains(numbers[own])
    return found


@dataclass(frozen=True)
class Selection:
    """`windows` are sorted and disjoint, and exclude their ends. None keeps untimed rows too."""

    hidden_sources: frozenset[str] = frozenset()
    hidden_tables: frozenset[str] = frozenset()
    windows: Sequence[Window] | None = None
    # Hidden first pieces whose name stays, as that of a stream with other pieces that are kept.
    kept_streams: frozenset[str] = frozenset()
    traffic: Traffic | None = None


class SelectedTables(Layer, Excerpt):
    def __init__(self, base: Layer, selection: Selection) -> None:
        self.whole: Layer = base
        self.windows = selection.windows
        self._selection = selection

    def event_tables(self) -> list[str]:
        return self.whole.event_tables()

    def event_schema(self, name: str) -> pa.Schema:
        return self.whole.event_schema(name)

    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        if name in self._selection.hidden_tables:
            return iter(())
        whole = self.schema(name)
        deciding = []
        if self._selection.hidden_sources:
            deciding += ["source"]
        if self.windows is not None:
            deciding += ["ts", "dur", "_first_ts", "_last_ts"]
        if self._selection.traffic:
            deciding += self._traffic_keys(name)
        wanted = narrowed(whole, schema.names + [c for c in deciding if c in whole.names])
        return (
            kept.slice(start, BATCH_ROWS).select(schema.names)
            for batch in self.whole.scan(name, wanted, source)
            for kept in [self._keep(name, batch)]
            for start in range(0, kept.num_rows, BATCH_ROWS)
        )

    def _traffic_keys(self, name: str) -> Sequence[str]:
        return _TRAFFIC_KEYS.get(name, ())

    def _keep(self, name: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        hidden, windows = self._selection.hidden_sources, self.windows
        if name not in TABLES_BY_PIECE:
            hidden -= self._selection.kept_streams
        if hidden and "source" in batch.schema.names:
            batch = filtered(batch, ~is_in(batch["source"], *hidden))
        if (traffic := self._selection.traffic) and name in _TRAFFIC_KEYS:
            batch = filtered(batch, traffic.holds(name, batch))
        if windows is None:
            return batch
        if name == "sources":
            return _with_ranges_inside(batch, windows)
        if "ts" not in batch.schema.names:
            return batch
        return _inside(batch, windows, clip=name in TABLES and TABLES[name].clipped)


@dataclass(frozen=True)
class Detail:
    """All that lies in `windows`, and beyond them some traffic, traces of spans, and tables."""

    windows: Sequence[Window]
    traffic: Traffic
    trace_ids: Sequence[str]
    tables: frozenset[str]


class AbridgedTables(SelectedTables, Abridgement):
    def __init__(self, base: Layer, detail: Detail, overview_bytes: int) -> None:
        super().__init__(base, Selection(windows=detail.windows, traffic=detail.traffic))
        self._detail, self.kept_whole = detail, detail.tables | {"sources"}
        self.overview_bytes = overview_bytes

    def _traffic_keys(self, name: str) -> Sequence[str]:
        return [*super()._traffic_keys(name), *["trace_id"] * (name == "spans")]

    def _keep(self, name: str, batch: pa.RecordBatch) -> pa.RecordBatch:
        detail, is_timed = self._detail, "ts" in batch.schema.names
        if name in self.kept_whole or not is_timed:
            return batch
        if name not in _TRAFFIC_KEYS:
            return _inside(batch, detail.windows, clip=name in TABLES and TABLES[name].clipped)
        held = detail.traffic.holds(name, batch)
        if name == "spans":
            held &= is_valid(batch["exchange"])
            held |= is_in(batch["trace_id"], *detail.trace_ids) if detail.trace_ids else False
        return filtered(batch, held | (_overlaps(batch, detail.windows)[1] > 0))


def _overlaps(batch: pa.RecordBatch, windows: Sequence[Window]) -> tuple[Int64s, Int64s]:
    """Return the first window that each row overlaps, and how many it does."""
    starts, ends = np.array(windows, np.int64).reshape(-1, 2).T
    ts = to_numpy(batch["ts"], 0)
    end = ts + to_numpy(batch["dur"], 0) if "dur" in batch.schema.names else ts
    first = np.searchsorted(ends, ts, side="right")
    overlaps = np.searchsorted(starts, np.maximum(end, ts + 1)) - first
    overlaps[~is_valid(batch["ts"])] = 0
    return first, overlaps


def _inside(batch: pa.RecordBatch, windows: Sequence[Window], clip: bool) -> pa.RecordBatch:
    """Keep the rows that overlap a window: whole, or once for each window and cut to it."""
    first, overlaps = _overlaps(batch, windows)
    if not clip:
        return filtered(batch, overlaps > 0)
    window, rows = ranges(first, overlaps)
    kept = batch.take(rows)
    starts, ends = np.array(windows, np.int64).reshape(-1, 2)[window].T
    ts = to_numpy(kept["ts"])
    cut_ts = np.maximum(ts, starts)
    cut_dur = np.minimum(ts + to_numpy(kept["dur"], 0), ends) - cut_ts
    kept = _replaced(kept, "ts", nullable(cut_ts))
    return _replaced(kept, "dur", nullable(cut_dur, is_valid(kept["dur"])))


def _with_ranges_inside(sources: pa.RecordBatch, windows: Sequence[Window]) -> pa.RecordBatch:
    start, end = (windows[0][0], windows[-1][1]) if windows else (0, -1)
    first = np.maximum(to_numpy(sources["_first_ts"]), start)
    last = np.minimum(to_numpy(sources["_last_ts"]), end)
    present = is_valid(sources["_first_ts"]) & (first <= last)
    sources = _replaced(sources, "_first_ts", nullable(first, present))
    return _replaced(sources, "_last_ts", nullable(last, present))


def _replaced(batch: pa.RecordBatch, name: str, column: pa.Array) -> pa.RecordBatch:
    return batch.set_column(batch.schema.get_field_index(name), name, column)
