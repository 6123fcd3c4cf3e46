"""Spans: a track for each service, nested by parent, with an arrow for each call between two."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.requests.tree import parent_rows
from tracekit.columns.arrow import (
    Array,
    Int64s,
    as_text,
    is_in,
    is_valid,
    nullable,
    to_numpy,
    whole_groups,
)
from tracekit.columns.strings import joined, map_to_ids
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import NEUTRAL_COLOURS, Colour, Shape, Slices
from tracekit.converters.timeline.tracks import TOP, Section
from tracekit.model.diagnostics import Problem
from tracekit.model.queries import by_partition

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
_SPANS = f"select ts, dur, coalesce(name, 'span') as name, {', '.join(_ARGUMENTS)} from spans"
# Traces come in order of their start, which needs the fewest lanes. A tie puts parents first.
_WITH_START = (
    "from drawn join (select trace_id, min(ts) as first from drawn group by all) using (trace_id)"
)
_ORDER = "first, trace_id, ts, dur desc, kind is distinct from 'client', span_id, name, attributes"
# Far above the ids of other arrows, yet exact as a number in JSON.
_FIRST_ARROW = 1 << 52


def draw(canvas: Canvas) -> Iterator[Shape]:
    if not canvas.tables.has_rows("spans"):
        return
    services = _Services(canvas)
    first_arrow = _FIRST_ARROW
    drawn = canvas.tables.sql_batches(_SPANS)
    ordered = by_partition(canvas.tables, _WITH_START, "trace_id", _ORDER, drawn=drawn)
    for spans in whole_groups(ordered, "trace_id"):
        canvas.report(UNTIMED, spans["ts"].null_count)
        if len(spans := spans.filter(is_valid(spans["ts"]))):
            yield _slices(spans, services, first_arrow)
            first_arrow += len(spans)


class _Services:
    """Tracks and colours, in order of first use. That puts callers above those that they call."""

    def __init__(self, canvas: Canvas) -> None:
        self._tracks = canvas.tracks
        self._places: dict[str | None, int] = {}

    def track(self, service: str | None) -> int:
        group = self._tracks.get(TOP, "Services", Section.REQUESTS)
        name = service or "unknown service"
        return self._tracks.get(group, name, Section.REQUESTS, self._place(service))

    def colour(self, service: str | None) -> int:
        return self._place(service) % NEUTRAL_COLOURS

    def _place(self, service: str | None) -> int:
        return self._places.setdefault(service, len(self._places))


def _slices(spans: pa.RecordBatch, services: _Services, first_arrow: int) -> Slices:
    """A slice has one arrow out, so a span's further calls each start at an instant inside it."""
    count, service = len(spans), as_text(spans["service"])
    ts, dur, parents = to_numpy(spans["ts"]), to_numpy(spans["dur"]), parent_rows(spans)
    tracks = map_to_ids(services.track, service)
    colours = map_to_ids(services.colour, service)
    colours[is_in(spans["status"], "error")] = Colour.RED

    callees, further = _callees(tracks, ts, parents)
    callers = parents[further]
    arrow_in, arrow_out = np.zeros((2, count + len(further)), np.int64)
    arrow_out[parents[callees]] = arrow_in[callees] = first_arrow + callees
    arrow_out[count:] = arrow_in[further] = first_arrow + further
    rows = np.r_[np.arange(count), callers]
    own_rows = nullable(rows, np.arange(len(rows)) < count)
    marks = joined("→ ", pc.coalesce(spans["service"].take(further), "unknown service"))
    return Slices(
        "span",
        tracks[rows],
        np.r_[ts, np.minimum(ts[further] - 1, ts[callers] + dur[callers].clip(min=0))],
        np.r_[dur, np.full(len(further), -1)],
        pa.concat_arrays([spans["name"], marks]),
        {name: spans[name].take(own_rows) for name in _ARGUMENTS},
        colours[rows],
        np.r_[parents, callers],
        arrow_out,
        arrow_in,
    )


def _callees(tracks: Array, ts: Int64s, parents: Int64s) -> tuple[Int64s, Int64s]:
    """Return each span's first child on another track, and the others. None precedes its parent."""
    is_later = (ts > ts[parents]) | ((ts == ts[parents]) & (parents < np.arange(len(ts))))
    rows = np.flatnonzero((parents >= 0) & (tracks != tracks[parents]) & is_later)
    _, firsts = np.unique(parents[rows], return_index=True)
    others = np.delete(rows, firsts)
    return rows[firsts], others[ts[others] > ts[parents[others]]]
