"""A span lies inside its parent, and so does a captured request inside its client's span.

Most services keep good time, and a few calls leave a wide choice. So a service stays where it says
it is unless that breaks a constraint; the constraints then only give its error.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import inf, isfinite

import numpy as np

from tracekit.correlate.clocks.links import ROUNDING_NS, Line, Link
from tracekit.correlate.clocks.state import SyncState
from tracekit.correlate.spans.enclosures import Enclosures, find_enclosures
from tracekit.model.diagnostics import Problem

MOVED = Problem(
    "span_clocks_moved",
    "info",
    "{count} service clocks were moved so that spans lie inside their parents, such as {clock} by "
    "{ms:+.3f} ms; `raw_ts` and --no-correlate keep the stated times",
)

_Range = tuple[float, float]


@dataclass(frozen=True)
class _Place:
    """A clock is moved by `shift` more than `base` is, which only the solver may know."""

    base: str
    shift: float = 0.0


class _Limits:
    """How much more each clock may be moved than each other, by a range for each set of calls.

    Limits are passed along every chain of calls, by Floyd and Warshall's method. A clock that is
    placed within them then leaves room for all the rest.
    """

    def __init__(self, names: Iterable[str], ranges: Mapping[Enclosures, _Range]) -> None:
        self._numbers = {name: number for number, name in enumerate(names)}
        self._most = np.full((len(self._numbers),) * 2, inf)
        for calls, (least, most) in ranges.items():
            pair = self._numbers[calls.outside], self._numbers[calls.inside]
            self._most[pair] = min(self._most[pair], most)
            self._most[pair[::-1]] = min(self._most[pair[::-1]], -least)
        chained, self.is_consistent = self._most.copy(), False
        for via in range(len(chained)) if (chained < 0).any() else ():
            np.minimum(chained, chained[:, via, None] + chained[via], out=chained)
            if chained.diagonal().min() < 0:
                # No constant offsets fit, as when a clock drifts. Only direct calls count then.
                return
        self._most, self.is_consistent = chained, True

    def around(self, name: str, shifts: Mapping[str, float]) -> _Range:
        """Return the least and the most that a clock may be moved, given the shifts of others."""
        own, others = self._numbers[name], [self._numbers[other] for other in shifts]
        moved = np.array([*shifts.values()])
        return max(moved - self._most[own, others]), min(moved + self._most[others, own])


def tie_spans(state: SyncState) -> None:
    """Place one service after another, each against those placed before it, or against a pcap."""
    sources = {row["source"] for row in state.tables.rows("sources")}
    with_spans = {source for source in sources if state.tables.has_rows("spans", source)}
    if not with_spans:
        return
    found = find_enclosures(state.tables)
    calls_of: defaultdict[str, list[tuple[str, Enclosures]]] = defaultdict(list)
    for calls in found:
        calls_of[calls.inside].append((calls.outside, calls))
        calls_of[calls.outside].append((calls.inside, calls))
    # Between two clocks that are both at odds with some other, a healthy trace's allowances end.
    wrong = {end for calls in found if calls.is_broken for end in (calls.inside, calls.outside)}
    ranges = {c: c.fitting if {c.inside, c.outside} <= wrong else c.tolerated for c in found}
    if not (tolerated := _Limits(state.clocks, ranges)).is_consistent:
        tolerated = _Limits(state.clocks, {calls: calls.tolerated for calls in found})
    fitting = _Limits(state.clocks, {calls: calls.fitting for calls in found})
    places = {n: _Place(n) for n, clock in state.clocks.items() if clock.source not in with_spans}
    waiting = sorted(
        (n for n in state.clocks if n not in places), key=lambda n: _doubt(calls_of[n])
    )
    while waiting:
        near = (n for n in waiting if any(other in places for other, _ in calls_of[n]))
        waiting.remove(name := next(near, waiting[0]))
        known = {calls: other for other, calls in calls_of[name] if other in places}
        places[name] = (
            _tie(state, name, known, places, tolerated, fitting) if known else _Place(name)
        )
    # Of equal clocks the first becomes the reference, and it should be one that was not moved.
    state.clocks = {name: state.clocks[name] for name in places}
    state.has_only_spans = with_spans == sources


def _doubt(own: list[tuple[str, Enclosures]]) -> tuple[float, bool, int]:
    """Trust first the clocks that agree with most others, and of those, the ones nobody calls."""
    broken = sum(calls.is_broken for _, calls in own) / len(own) if own else inf
    return broken, any(other == calls.outside for other, calls in own), -len(own)


def _tie(
    state: SyncState,
    name: str,
    known: Mapping[Enclosures, str],
    places: Mapping[str, _Place],
    tolerated: _Limits,
    fitting: _Limits,
) -> _Place:
    nearest = min(
        known, key=lambda calls: (not isfinite(calls.width), calls.is_broken, calls.width)
    )
    anchor = places[known[nearest]]
    shifts = {other: place.shift for other, place in places.items() if place.base == anchor.base}
    least, most = tolerated.around(name, shifts)
    shift = next((shift for shift in (0, anchor.shift) if least <= shift <= most), None)
    if shift is None:
        shift = round(sum(fitting.around(name, shifts)) / 2)
        shift = min(max(shift, least), most) if least <= most else shift
    if shift:
        state.log.report(MOVED, 1, state.clocks[name].source, clock=name, ms=shift / 1e6)
    if not isfinite(nearest.width):
        # Messages bound a clock from one side only, which is no reason to tie one that is in place.
        if shift:
            state.links.append(_measured(state, max(known, key=lambda calls: calls.is_broken)))
        return _Place(name if shift else anchor.base)
    if shift not in (0, anchor.shift) and nearest.may_drift:
        state.links.append(_measured(state, nearest))
        return _Place(name)
    state.links.append(
        _held(state, nearest, (shift - anchor.shift) * (1 if name == nearest.inside else -1))
    )
    return _Place(anchor.base, shift)


def _held(state: SyncState, calls: Enclosures, shift: float) -> Link:
    """Hold the inner clock at a shift from the outer, with an error that covers all that fits."""
    a, b = state.clocks[calls.outside], state.clocks[calls.inside]
    error = max(max(abs(bound - shift) for bound in calls.fitting) + calls.rounding, ROUNDING_NS)
    line, times = (
        Line(0.0, b.raw_first - a.raw_first + shift),
        np.array([0.0, max(b.duration, 1.0)]),
    )
    return Link.along("spans", a.name, b.name, line, error, times)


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
