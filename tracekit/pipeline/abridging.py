"""Choosing the detail that a trace keeps within a size.

The slowest requests come first, each with its own packets or spans. What is left goes to all that
happened around them. With no requests, that is around the longest waits for a CPU.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, filtered, is_valid, to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.intervals import Window, length, union
from tracekit.columns.rows import NONE
from tracekit.model.queries import having
from tracekit.model.tables import Tables
from tracekit.pipeline.select import MARGIN_NS
from tracekit.pipeline.select_traffic import frames_in, ids_in
from tracekit.store.memory.layer import Layer
from tracekit.store.memory.selected import AbridgedTables, Detail, Traffic
from tracekit.text import counted, format_latency

# About what a row takes in a Perfetto trace, with what is drawn from it. The result is measured.
_ROW_BYTES = {
    **dict.fromkeys(("samples", "counters"), 35),
    **dict.fromkeys(("thread_states", "slices", "losses"), 45),
    **dict.fromkeys(("packets", "vcpu_states", "hops", "_finding_cases", "connections"), 130),
    **dict.fromkeys(("exchanges", "spans"), 300),
}
_EVENT_BYTES = 100
# These are part of an overview as they are, if each takes no more than this share of the size.
_SUMMARIES, _SUMMARY_SHARE = ("counters", "losses", "_finding_cases"), 0.05
_OVERVIEW_SHARE, _REQUESTS_SHARE = 0.1, 0.4
_MOST_REQUESTS, _MOST_VERDICTS, _OF_FIRST_SERVICE = 100, 10, 10
_BINS = 1 << 16
# The tables whose rows are counted to say what was left out.
_NOUNS = {"exchanges": "request", "packets": "packet", "spans": "span", "samples": "sample"}
_NOUNS |= {"vcpu_states": "vCPU state", "thread_states": "thread state", "slices": "slice"}

# Each verdict's worst case, then the slowest of the first one's service, and the slowest of all.
# A worst case starts with its connection if it was slow to open, and lasts as long if unanswered.
_EXCHANGES = f"""
with worst as (from verdicts where cause != 'healthy' order by rank limit {_MOST_VERDICTS})
select rank as turn, if(cause in ('dns', 'connect') or e.ts is null, c.ts, e.ts) as ts,
       coalesce(e.ts + e.dur, greatest(c.ts + c.dur, e.ts)) as until, w.exchange, c.connection
from worst w
left join (from exchanges where exchange in (select exchange from worst)) e using (exchange)
left join (from connections where connection in (select _connection from worst)) c
    on c.connection = _connection
where coalesce(e.ts, c.ts) is not null
union all (
    select {_MOST_VERDICTS + 1}, ts, ts + dur, exchange, connection from exchanges e
    semi join (from verdicts where rank = 1) v
        on v.dst = e.dst and v.dst_port is not distinct from e.dst_port
    where dur is not null order by dur desc, exchange limit {_OF_FIRST_SERVICE}
) union all (
    select {_MOST_VERDICTS + 2}, ts, ts + dur, exchange, connection from exchanges
    where dur is not null order by dur desc, exchange limit {_MOST_REQUESTS}
)
"""
_TRACES = f"""
with worst as (from verdicts order by rank limit {_MOST_VERDICTS}), longest as (
    select trace_id from spans where exchange is null and ts + dur is not null
    order by dur desc, trace_id limit {10 * _MOST_REQUESTS}
)
select coalesce(min(rank), {_MOST_VERDICTS + 2}) as turn, min(ts) as ts, max(ts + dur) as until,
       trace_id, count(distinct (span_id, kind)) as spans
from spans left join worst on _trace_id = trace_id
where rank is not null or trace_id in (from longest) group by trace_id having until is not null
order by turn, until - min(ts) desc, trace_id limit {_MOST_REQUESTS}
"""
_WAITS = f"""
select ts, ts + dur as until from (
    select ts, dur, state from vcpu_states
    union all select ts, dur, state from thread_states where tid != 0
) where state = 'runnable' and ts + dur is not null order by dur desc, ts limit {_MOST_REQUESTS}
"""


@dataclass
class _Request:
    """An exchange, a connection that carried none, or a trace of spans. `size` is in bytes."""

    ts: int
    until: int
    exchange: int | None = None
    connection: int | None = None
    trace_id: str | None = None
    size: int = 0


class Abridger:
    """Weighs a trace once, and then abridges it to any size."""

    def __init__(self, tables: Layer, all_events: bool) -> None:
        self._tables = tables
        sources = [row for row in tables.rows("sources") if row["_first_ts"] is not None]
        self._start = min((row["_first_ts"] for row in sources), default=0)
        self._end = max((row["_last_ts"] for row in sources), default=0) + 1
        self._width = (self._end - self._start) // _BINS + 1
        events = dict.fromkeys(tables.event_tables() if all_events else (), _EVENT_BYTES)
        self._row_bytes = _ROW_BYTES | events
        self._counts = {name: self._count(name) for name in self._row_bytes}
        self._requests = self._slowest()
        self._moments = [(each.ts, each.until) for each in self._requests] or self._busy_times()

    def within(self, size: float) -> AbridgedTables:
        """Keep about `size` bytes."""
        sizes = {name: counts * self._row_bytes[name] for name, counts in self._counts.items()}
        whole = {name for name in _SUMMARIES if sizes[name].sum() <= _SUMMARY_SHARE * size}
        requests: list[_Request] = []
        room = _REQUESTS_SHARE * size
        for request in self._requests:
            # The worst case may have most of the size.
            if request.size <= (room if requests else 2 * room):
                requests.append(request)
                room -= request.size
        spent = sum(each.size for each in requests) + sum(sizes.pop(name).sum() for name in whole)
        left = (1 - _OVERVIEW_SHARE) * size - spent
        windows = self._windows(sum(sizes.values(), np.zeros(_BINS)), left)
        trace_ids = [each.trace_id for each in requests if each.trace_id]
        detail = Detail(windows, self._traffic(requests), trace_ids, frozenset(whole))
        abridged = AbridgedTables(self._tables, detail, int(_OVERVIEW_SHARE * size))
        abridged.left_out = self._left_out(abridged, requests)
        return abridged

    def _count(self, table: str) -> Int64s:
        counts = np.zeros(_BINS, np.int64)
        for batch in self._tables.batches(table, ["ts"]):
            ts = to_numpy(batch["ts"])[is_valid(batch["ts"])]
            counts += np.bincount(
                ((ts - self._start) // self._width).clip(0, _BINS - 1), None, _BINS
            )
        return counts

    def _slowest(self) -> list[_Request]:
        tables = self._tables
        if not (tables.has_rows("exchanges") or tables.has_rows("connections")):
            rows = tables.sql(_TRACES).to_pylist() if tables.has_rows("spans") else []
            span_bytes = _ROW_BYTES["spans"]
            return [
                _Request(r["ts"], r["until"], trace_id=r["trace_id"], size=r["spans"] * span_bytes)
                for r in rows
            ]
        found: dict[object, _Request] = {}
        ordered = f"select * exclude (turn) from ({_EXCHANGES}) order by turn, ts - until, exchange"
        for row in tables.sql(ordered).to_pylist():
            found.setdefault(row["exchange"] or -row["connection"], _Request(**row))
        requests = list(found.values())
        points = max(sum(row["_captured"] for row in tables.rows("points")), 1)
        for request, packets in _packets_of(tables, requests):
            request.size += len(packets) * points * _ROW_BYTES["packets"]
        for request in requests:
            request.size += points * (_ROW_BYTES["exchanges"] + 4 * _ROW_BYTES["hops"])
        return requests

    def _busy_times(self) -> list[Window]:
        tables, waits = self._tables, []
        if tables.has_rows("vcpu_states") or tables.has_rows("thread_states"):
            waits = [(row["ts"], row["until"]) for row in tables.sql(_WAITS).to_pylist()]
        busiest = self._start + self._width * int(np.argmax(sum(self._counts.values())))
        return waits or [(busiest, busiest + 1)]

    def _windows(self, sizes: Array, room: float) -> list[Window]:
        """Take the moments that fit, in order, and then widen them all. A long one is cut short."""
        edges, sums = np.arange(_BINS + 1.0) * self._width, np.append(0, np.cumsum(sizes))

        def size_of(windows: Sequence[Window]) -> float:
            times = np.array(windows, np.int64) - self._start
            return float(np.diff(np.interp(times, edges, sums)).sum())

        def around(moments: Sequence[Window], margin: int) -> list[Window]:
            return union(
                (max(start - margin, self._start), min(end + margin, self._end))
                for start, end in moments
            )

        chosen: list[Window] = []
        for moment in self._moments:
            if size_of(around([*chosen, moment], MARGIN_NS)) <= room:
                chosen.append(moment)
        # A request that stood still ends with whatever let it go on.
        chosen = chosen or [(self._moments[0][1],) * 2]
        margin, too_wide = 0, self._end - self._start
        while too_wide - margin > 1:
            middle = (margin + too_wide) // 2
            fits = size_of(around(chosen, middle)) <= room
            margin, too_wide = (middle, too_wide) if fits else (margin, middle)
        return [(start, end) for start, end in around(chosen, margin) if start < end]

    def _traffic(self, requests: Sequence[_Request]) -> Traffic:
        """Other captures have a request's packets under other connections, but in its journeys."""
        tables = self._tables
        exchanges = IdSet([np.array([each.exchange or NONE for each in requests], np.int64)])
        connections = IdSet([np.array([each.connection or NONE for each in requests], np.int64)])
        journeys = ids_in(
            having(tables, "journeys", "_exchange", exchanges, ["journey"]), "journey"
        )
        seen = having(tables, "sightings", "journey", journeys, ["source", "frame"])
        frames = frames_in([*seen, *(packets for _, packets in _packets_of(tables, requests))])
        return Traffic(connections, exchanges, journeys, frames)

    def _left_out(self, abridged: AbridgedTables, requests: Sequence[_Request]) -> str:
        detailed, whole = length(abridged.windows or ()), self._end - self._start
        text = f"It has an overview of all {format_latency(whole)}, and {format_latency(detailed)} "
        if self._requests:
            slowest = f"the {counted(len(self._requests), 'slowest request').removeprefix('1 ')}"
            text += "in full detail around the slowest requests. "
            if not requests:
                text += "None of those is small enough to be held whole."
            elif len(requests) < len(self._requests):
                text += f"It holds {len(requests):,} of {slowest} whole."
            else:
                text += f"It holds {slowest} whole."
        else:
            text += "in full detail, where waits for a CPU were longest or records densest."
        omitted = []
        for name, noun in _NOUNS.items():
            total = int(self._counts[name].sum())
            if total and (count := total - sum(map(len, abridged.batches(name, ["ts"])))) > 0:
                omitted.append(f"{count:,} of {counted(total, noun)}")
        return f"{text} Left out: {', '.join(omitted) or 'raw events'}"


def _packets_of(
    tables: Tables, requests: Sequence[_Request]
) -> Iterator[tuple[_Request, pa.RecordBatch]]:
    """Yield what each request's connection carried while it lasted."""
    carried = [each for each in requests if each.connection]
    connections = IdSet([np.array([each.connection for each in carried], np.int64)])
    for batch in having(tables, "packets", "connection", connections, ["ts", "source", "frame"]):
        ts, connection = to_numpy(batch["ts"]), to_numpy(batch["connection"])
        first, last = ts.min(), ts.max()
        for each in (each for each in carried if each.ts <= last and first <= each.until):
            own = (connection == each.connection) & (each.ts <= ts) & (ts <= each.until)
            if own.any():
                yield each, filtered(batch, own)
