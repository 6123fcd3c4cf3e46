"""A span lies inside its parent, and so does a captured request inside its client's span.

Most services keep good time, and a few calls leave a wide choice. So a service stays where it says
it is unless that breaks a constraint; the constraints then only give its error.
"""

from collections import defaultdict
from dataclasses import dataclass
from math import inf, isfinite

import numpy as np

from tracekit.correlate.clocks.links import ROUNDING_NS, Link
from tracekit.correlate.clocks.state import SyncState
from tracekit.correlate.spans.enclosures import Enclosures, find_enclosures
from tracekit.model.diagnostics import Problem

MOVED = Problem(
    "span_clocks_moved",
    "info",
    "{count} service clocks were moved so that spans lie inside their parents, such as {clock} by "
    "{ms:+.3f} ms; `raw_ts` and --no-correlate keep the stated times",
)

# Chosen. With fewer calls, a drift cannot be told from the spread of their delays.
_CALLS_FOR_DRIFT = 16
_Range = tuple[float, float]


@dataclass(frozen=True)
class _Edge:
    """What some calls say about how far a clock can be moved, relative to its `neighbour`."""

    calls: Enclosures
    neighbour: str

    def turned(self, of_inside: _Range) -> _Range:
        is_inside = self.neighbour == self.calls.outside
        return of_inside if is_inside else (-of_inside[1], -of_inside[0])

    @property
    def is_broken(self) -> bool:
        return not self.calls.tolerated[0] <= 0 <= self.calls.tolerated[1]

    @property
    def width(self) -> float:
        least, most = self.calls.fitting
        return abs(most - least) if self.calls.is_awaited.any() else inf


@dataclass(frozen=True)
class _Place:
    """A clock is moved by `shift` more than `base` is, which only the solver may know."""

    base: str
    shift: float


def tie_spans(state: SyncState) -> None:
    """Place one service after another, each against those placed before it, or against a pcap."""
    sources = {row["source"] for row in state.tables.rows("sources")}
    with_spans = {source for source in sources if state.tables.has_rows("spans", source)}
    if not with_spans:
        return
    edges: defaultdict[str, list[_Edge]] = defaultdict(list)
    for calls in find_enclosures(state.tables):
        edges[calls.inside].append(_Edge(calls, calls.outside))
        edges[calls.outside].append(_Edge(calls, calls.inside))
    places = {
        n: _Place(n, 0) for n, clock in state.clocks.items() if clock.source not in with_spans
    }
    waiting = sorted((n for n in state.clocks if n not in places), key=lambda n: _doubt(edges[n]))
    while waiting:
        near = (n for n in waiting if any(edge.neighbour in places for edge in edges[n]))
        waiting.remove(name := next(near, waiting[0]))
        known = [edge for edge in edges[name] if edge.neighbour in places]
        places[name] = _tie(state, name, known, places) if known else _Place(name, 0)
    # Of equal clocks the first becomes the reference, and it should be one that was not moved.
    state.clocks = {name: state.clocks[name] for name in places}
    state.has_only_spans = with_spans == sources


def _doubt(edges: list[_Edge]) -> tuple[float, bool, int]:
    """Trust first the clocks that agree with most others, and of those, the ones nobody calls."""
    is_called = any(edge.neighbour == edge.calls.outside for edge in edges)
    broken = sum(edge.is_broken for edge in edges) / len(edges) if edges else inf
    return broken, is_called, -len(edges)


def _tie(state: SyncState, name: str, edges: list[_Edge], places: dict[str, _Place]) -> _Place:
    nearest = min(edges, key=lambda edge: (not isfinite(edge.width), edge.is_broken, edge.width))
    anchor = places[nearest.neighbour]
    edges = [edge for edge in edges if places[edge.neighbour].base == anchor.base]
    least, most = _common(edges, places, [edge.calls.tolerated for edge in edges])
    shift = next((shift for shift in (0, anchor.shift) if least <= shift <= most), None)
    if shift is None:
        shift = _middle(edges, places)
    if shift:
        state.log.report(MOVED, 1, state.clocks[name].source, clock=name, ms=shift / 1e6)
    if not isfinite(nearest.width):
        # Messages bound a clock from one side only, which is no reason to tie one that is in place.
        if shift:
            state.links.append(_measured(state, max(edges, key=lambda edge: edge.is_broken).calls))
        return _Place(name if shift else anchor.base, 0)
    if shift not in (0, anchor.shift) and nearest.calls.is_awaited.sum() >= _CALLS_FOR_DRIFT:
        state.links.append(_measured(state, nearest.calls))
        return _Place(name, 0)
    state.links.append(_held(state, name, nearest, shift - anchor.shift))
    return _Place(anchor.base, shift)


def _common(edges: list[_Edge], places: dict[str, _Place], ranges: list[_Range]) -> _Range:
    shifts = np.array([[places[edge.neighbour].shift] for edge in edges])
    bounds = np.array([edge.turned(own) for edge, own in zip(edges, ranges, strict=True)]) + shifts
    return float(bounds[:, 0].max()), float(bounds[:, 1].min())


def _middle(edges: list[_Edge], places: dict[str, _Place]) -> int:
    """Take the middle of what all allow. If they disagree, meet the broken one that is tightest."""
    least, most = _common(edges, places, [edge.calls.fitting for edge in edges])
    if least > most:
        edge = min(edges, key=lambda edge: (not edge.is_broken, edge.width))
        least, most = _common([edge], places, [edge.calls.fitting])
    return round((least + most) / 2)


def _held(state: SyncState, name: str, edge: _Edge, shift: float) -> Link:
    """Hold a clock at a shift from its neighbour, with an error that covers all that would fit."""
    one, other = state.clocks[edge.neighbour], state.clocks[name]
    error = max(abs(bound - shift) for bound in edge.turned(edge.calls.fitting))
    error = max(error + edge.calls.rounding, ROUNDING_NS)
    times = np.array([0.0, max(other.duration, 1.0)])
    middles = times + (other.raw_first - one.raw_first) + shift
    return Link.within("spans", one.name, other.name, middles - error, middles + error, times)


def _measured(state: SyncState, calls: Enclosures) -> Link:
    """Leave offset and drift to the solver. Ends count only if they all fit one line."""
    one, other = state.clocks[calls.outside], state.clocks[calls.inside]
    rows = calls.is_awaited
    for ends in calls.stop, calls.start:
        x = np.r_[calls.first, calls.last[rows]] - one.raw_first
        y = np.r_[calls.start, ends[rows]] - other.raw_first
        a_first = np.arange(len(x)) < len(calls.first)
        link = Link("spans", one.name, other.name, x * 1.0, y * 1.0, a_first, calls.rounding)
        if link.is_straight:
            break
    return link.in_order()
