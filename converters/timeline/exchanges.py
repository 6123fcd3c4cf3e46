"""Each request on its connection's row, with arrows to its hops and to the calls that it made."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import (
    Int64s,
    as_text,
    is_in,
    is_valid,
    null_if_negative,
    nullable,
    to_numpy,
)
from tracekit.columns.groups import IdSet, distinct_rows, find
from tracekit.columns.parallel import made_ahead
from tracekit.columns.rows import NONE, lookup
from tracekit.columns.strings import endpoints, joined, map_to_text
from tracekit.converters.timeline import journeys
from tracekit.converters.timeline.arrows import FROM_CASE, TO_CALLEE, TO_HOPS, Arrows
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.services import ServiceRows
from tracekit.converters.timeline.shapes import Colour, Shape, Slices
from tracekit.model.catalog.waits import KINDS
from tracekit.model.queries import by_exchange
from tracekit.model.tables import Tables

_ASKED = ("ts", "dur", "protocol", "src", "src_port", "dst", "dst_port", "connection", "parent")
_OF_SPAN = ("name", "status", "trace_id", "attributes")
_ARGUMENTS = ("exchange", "connection", "parent", "holder", "status", "trace_id", "attributes")


def draw(canvas: Canvas, services: ServiceRows) -> Iterator[Shape]:
    """A request that was parsed takes its span's name and attributes, and stands for that span."""
    tables = canvas.tables
    if not tables.has_rows("exchanges"):
        return
    arrows = _ExchangeArrows(canvas)
    for rows in made_ahead(_described(tables)):
        own = services.rows_of(to_numpy(rows["connection"]))
        client, server = (endpoints(rows[end], rows[f"{end}_port"]) for end in ("src", "dst"))
        is_answered = is_valid(rows["dur"])
        cause = map_to_text(_cause, as_text(rows["cause"]), nullable(is_answered))
        has_failed = ~is_answered | is_in(rows["status"], "error")
        ids = to_numpy(rows["exchange"])
        yield Slices(
            "exchange",
            services.tracks(np.where(own < 0, services.services_at(rows), own)),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            pc.coalesce(rows["name"], joined(rows["protocol"], " ", server)),
            {"client": client, "server": server, "cause": cause}
            | {name: rows[name] for name in _ARGUMENTS},
            colour=np.where(has_failed, Colour.RED, Colour.BLUE),
            arrow_out=arrows.leaving.of(ids),
            arrow_in=arrows.reaching.of(ids),
        )


def _described(tables: Tables) -> Iterator[pa.RecordBatch]:
    """Stream the exchanges in order, each with its main wait and what its client's span says."""
    last = max(int(to_numpy(ids[0]).max()) for ids in tables.batches("exchanges", ["exchange"]))
    for asked, waits, spans in zip(
        by_exchange(tables, "exchanges", _ASKED, last),
        by_exchange(tables, "waits", ["kind", "reason", "_holder", "dur"], last),
        by_exchange(tables, "spans", ["kind", *_OF_SPAN], last),
        strict=True,
    ):
        if len(asked):
            ids = to_numpy(asked["exchange"])
            clients = np.where(is_in(spans["kind"], "client"), to_numpy(spans["exchange"]), NONE)
            causes = map_to_text(_cause_of_wait, as_text(waits["kind"]), as_text(waits["reason"]))
            waits = waits.append_column("cause", causes)
            span, wait = null_if_negative(find(ids, clients)), _main_waits(ids, waits)
            added = {name: spans[name].take(span) for name in _OF_SPAN}
            added |= {"cause": causes.take(wait), "holder": waits["_holder"].take(wait)}
            yield pa.record_batch(dict(zip(asked.schema.names, asked.columns, strict=True)) | added)


def _main_waits(ids: Int64s, waits: pa.RecordBatch) -> pa.Array:
    """Return a row of the cause and holder that each exchange waited for longest in all."""
    groups, firsts = distinct_rows(waits.select(["exchange", "cause", "_holder"]))
    totals = np.bincount(groups, to_numpy(waits["dur"], 0))
    longest = firsts[np.argsort(-totals, kind="stable")]
    return null_if_negative(lookup(longest, find(ids, to_numpy(waits["exchange"])[longest])))


def _cause_of_wait(kind: str, reason: str | None) -> str:
    return KINDS[kind].cause_for(reason) if kind in KINDS else "unknown"


def _cause(of_main_wait: str | None, is_answered: bool) -> str:
    return (of_main_wait or "unknown") if is_answered else "no_reply"


class _ExchangeArrows:
    """Ids ascend with time, so an arrow from a lower to a higher one never points back."""

    def __init__(self, canvas: Canvas) -> None:
        tables = canvas.tables
        ids = to_numpy(tables.table("exchanges", ["exchange"])["exchange"])
        calls = tables.table("_calls", ["caller", "exchange"])
        callers, callees = (to_numpy(column) for column in calls.columns)
        is_drawn = IdSet([ids]).contains(callers) & (callers < callees)
        callers, callees = callers[is_drawn], callees[is_drawn]
        with_hops = ids if journeys.has_hops(canvas) else ids[:0]
        self.leaving = Arrows(
            np.append(with_hops, callers), np.append(TO_HOPS + with_hops, TO_CALLEE + callees)
        )
        cases: Int64s = np.array([case.exchange or 0 for case in canvas.cases], np.int64)
        self.reaching = Arrows(
            np.append(cases, callees),
            np.append(FROM_CASE + np.arange(len(cases)), TO_CALLEE + callees),
        )
