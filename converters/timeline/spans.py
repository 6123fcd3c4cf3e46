"""Spans: a track for each service, nested by parent, with an arrow for each call between two."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.requests.tree import parent_rows
from tracekit.columns.arrow import (
    WIDE_BATCH_ROWS,
    Array,
    Int64s,
    Mask,
    as_text,
    is_in,
    is_valid,
    narrowed,
    nullable,
    to_numpy,
    with_columns,
)
from tracekit.columns.groups import distinct, distinct_by_hash, lowest
from tracekit.columns.parallel import ordered_map
from tracekit.columns.parts import in_parts
from tracekit.columns.rows import NEVER, NONE
from tracekit.columns.strings import hashed_text, map_to_ids
from tracekit.converters.timeline.arrows import FROM_CASE, OF_SPANS, Arrows
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.connections import TLS_HANDSHAKE
from tracekit.converters.timeline.services import GROUP
from tracekit.converters.timeline.shapes import NEUTRAL_COLOURS, Colour, Shape, Slices
from tracekit.converters.timeline.tracks import TOP, Section
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import Tables

UNTIMED = Problem(
    "untimed_spans_not_drawn",
    "info",
    "{count} spans, or parts of spans, were reported without a start and are not drawn; "
    "`tracekit query` still shows them",
)

_ARGUMENTS = (
    *("trace_id", "span_id", "parent_id", "service", "kind", "status", "status_message"),
    *("attributes", "events", "links", "resource", "exchange", "source"),
)
_ORIGIN = ("source", "exchange", "name")

# For a trace that is a case, the arrow that leads to it and the time at which that leaves.
Cases = Mapping[str, tuple[int, int]]


def draw(canvas: Canvas) -> Iterator[Shape]:
    tables = canvas.tables
    if not tables.has_rows("spans"):
        return
    is_followed = tables.has_rows("exchanges") or tables.has_rows("connections")
    captures = canvas.packet_sources if is_followed else []
    if all(
        _is_drawn_as_traffic(spans, captures).all() for spans in tables.batches("spans", _ORIGIN)
    ):
        return
    cases = {
        case.trace_id: (FROM_CASE + number, case.whole.ts)
        for number, case in enumerate(canvas.cases)
        if case.trace_id
    }
    services, first_arrow = _Services(canvas), OF_SPANS
    parts, count = _parts(tables, captures)
    schema = narrowed(tables.schema("spans"), ["ts", "dur", "name", *_ARGUMENTS])
    dealt = in_parts(schema, tables.batches("spans", schema.names), parts, count)
    for spans, parents, untimed in ordered_map(_in_order, filter(len, dealt)):
        canvas.report(UNTIMED, untimed)
        if len(spans):
            yield _slices(spans, parents, services, first_arrow, cases)
            first_arrow += 2 * len(spans)


def _is_drawn_as_traffic(spans: pa.RecordBatch, captures: Sequence[str]) -> Mask:
    """A span that was rebuilt from packets is an exchange, or its connection's handshake."""
    is_shown = is_valid(spans["exchange"]) | is_in(spans["name"], TLS_HANDSHAKE)
    return is_in(spans["source"], *captures) & is_shown


def _in_order(spans: pa.RecordBatch) -> tuple[pa.RecordBatch, Int64s, int]:
    """Return the spans that have a start, their parents' rows, and how many others there are.

    Traces come in order of their start, which needs the fewest lanes. A tie puts parents first.
    """
    traces, firsts = distinct(spans["trace_id"])
    ts, is_client = to_numpy(spans["ts"], NEVER), is_in(spans["kind"], "client")
    starts = lowest(traces, ts, len(firsts))[traces]
    order = np.lexsort((~is_client, -to_numpy(spans["dur"]), ts, traces, starts))
    named = with_columns(spans, name=spans["name"].fill_null("span"))
    timed = named.take(nullable(order[ts[order] != NEVER]))
    return timed, parent_rows(timed), len(spans) - len(timed)


def _parts(tables: Tables, captures: Sequence[str]) -> tuple[list[Array], int]:
    """Give each batch's rows the part of their trace, and count the parts.

    A trace that is wholly made from packets is in none, as it is drawn as its exchanges.
    """
    numbered, summaries, known = [], [], 0
    for spans in tables.batches("spans", ["trace_id", "ts", *_ORIGIN]):
        keys = hashed_text(spans["trace_id"])
        own, firsts = distinct_by_hash(keys)
        starts = lowest(own, to_numpy(spans["ts"], NEVER), len(firsts))
        summaries.append(
            (keys[firsts], starts, np.bincount(own, ~_is_drawn_as_traffic(spans, captures)))
        )
        numbered.append((own + known).astype(np.int32))
        known += len(firsts)
    keys, starts, sizes = map(np.concatenate, zip(*summaries, strict=True))
    traces, firsts = distinct_by_hash(keys)
    sizes = np.bincount(traces, sizes).astype(np.int64)
    order = np.argsort(lowest(traces, starts, len(firsts)), kind="stable")
    parts = np.empty(len(firsts), np.int32)
    parts[order] = np.cumsum(sizes[order]) // WIDE_BATCH_ROWS
    parts[sizes == 0] = NONE
    return [parts[traces[own]] for own in numbered], int(parts.max()) + 1


class _Services:
    """Tracks and colours, in order of first use. That puts callers above those that they call."""

    def __init__(self, canvas: Canvas) -> None:
        self._tracks = canvas.tracks
        self._places: dict[str | None, int] = {}

    def track(self, service: str | None) -> int:
        group = self._tracks.get(TOP, GROUP, Section.REQUESTS)
        name = service or "unknown service"
        return self._tracks.get(group, name, Section.REQUESTS, self._place(service))

    def colour(self, service: str | None) -> int:
        return self._place(service) % NEUTRAL_COLOURS

    def _place(self, service: str | None) -> int:
        return self._places.setdefault(service, len(self._places))


def _slices(
    spans: pa.RecordBatch, parents: Int64s, services: _Services, first_arrow: int, cases: Cases
) -> Slices:
    """A viewer follows arrows only from slice to slice, and not down into a slice's children.

    So a call has an arrow from its own span, and one from the span that entered its service.
    """
    service, rows = as_text(spans["service"]), np.arange(len(spans))
    ts = to_numpy(spans["ts"])
    tracks = map_to_ids(services.track, service)
    colours = map_to_ids(services.colour, service)
    colours[is_in(spans["status"], "error")] = Colour.RED

    # Rows are in order of time within a trace, so these links never point back or form a cycle.
    follows = (parents >= 0) & (parents < rows)
    is_call = follows & (tracks != tracks[parents])
    entries = np.where(follows & ~is_call, parents, rows)
    while (entries != entries[entries]).any():
        entries = entries[entries]
    callees = np.flatnonzero(is_call)
    nested = callees[entries[parents[callees]] != parents[callees]]
    origins, targets = (
        np.append(parents[callees], entries[parents[nested]]),
        np.append(callees, nested),
    )
    ids = first_arrow + np.arange(len(targets))
    leaving = Arrows(origins, ids)
    for trace_id, (arrow, start) in cases.items():
        own = np.flatnonzero(to_numpy(pc.equal(spans["trace_id"], trace_id)) & (ts >= start))[:1]
        targets, ids = np.append(targets, own), np.append(ids, np.full(len(own), arrow))
    return Slices(
        "span",
        tracks,
        ts,
        to_numpy(spans["dur"]),
        spans["name"],
        {name: spans[name] for name in _ARGUMENTS},
        colours,
        parents,
        leaving.of(rows),
        Arrows(targets, ids).of(rows),
    )
