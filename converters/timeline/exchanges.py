"""Each request on its connection's row, with arrows to its hops and to the calls that it made."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from tracekit.columns.arrow import Int64s, as_text, is_in, is_valid, to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.strings import endpoints, joined, map_to_text
from tracekit.converters.timeline import journeys
from tracekit.converters.timeline.arrows import FROM_CASE, TO_CALLEE, TO_HOPS, Arrows
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.services import MOST_SERVICES, WITH_SERVICE, ServiceRows
from tracekit.converters.timeline.shapes import Colour, Shape, Slices
from tracekit.model.catalog.waits import KINDS
from tracekit.model.queries import by_partition

_ASKED = f"""
select exchange, ts, dur, protocol, src, src_port, dst, dst_port, connection, parent,
       coalesce(service, {MOST_SERVICES}) as service
from exchanges own {WITH_SERVICE}
"""
_WAITED = "select exchange, kind, _holder as holder, dur from waits where exchange is not null"
_NAMED = """
select exchange, name, status, trace_id, attributes from spans
where exchange is not null and kind = 'client'
"""
_DESCRIBED = """
from asked left join (
    select exchange, unnest(max({total: total, kind: kind, holder: holder})) from (
        select exchange, kind, holder, sum(dur)::bigint as total from waited group by all
    ) group by exchange
) using (exchange) left join named using (exchange)
"""
_ARGUMENTS = ("exchange", "connection", "parent", "holder", "status", "trace_id", "attributes")


def draw(canvas: Canvas, services: ServiceRows) -> Iterator[Shape]:
    """A request that was parsed takes its span's name and attributes, and stands for that span."""
    tables = canvas.tables
    if not tables.has_rows("exchanges"):
        return
    arrows = _ExchangeArrows(canvas)
    for rows in by_partition(
        tables,
        _DESCRIBED,
        "exchange",
        "ts, exchange",
        asked=tables.sql_batches(_ASKED, services=services.services),
        waited=tables.sql_batches(_WAITED),
        named=tables.sql_batches(_NAMED),
    ):
        own = services.rows_of(to_numpy(rows["connection"]))
        client, server = (endpoints(rows[end], rows[f"{end}_port"]) for end in ("src", "dst"))
        cause = map_to_text(_cause, as_text(rows["kind"]))
        has_failed = ~is_valid(rows["dur"]) | is_in(rows["status"], "error")
        ids = to_numpy(rows["exchange"])
        yield Slices(
            "exchange",
            services.tracks(np.where(own < 0, to_numpy(rows["service"]), own)),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            pc.coalesce(rows["name"], joined(rows["protocol"], " ", server)),
            {"client": client, "server": server, "cause": cause}
            | {name: rows[name] for name in _ARGUMENTS},
            colour=np.where(has_failed, Colour.RED, Colour.BLUE),
            arrow_out=arrows.leaving.of(ids),
            arrow_in=arrows.reaching.of(ids),
        )


def _cause(kind: str | None) -> str:
    return KINDS[kind].cause if kind in KINDS else "no_reply" if kind is None else "unknown"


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
