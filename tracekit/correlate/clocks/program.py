"""The linear program over all clocks of a group.

The unknowns are the corrections of each clock at its knots, between which it runs straight. The
solution keeps as far from every link's constraints as the others allow, and the error of a time
is how far it can move before one of them breaks.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.correlate.clocks.links import MAX_DRIFT, Floats, Link
from tracekit.model.arrays import Array

# The program works in microseconds, which suits the solver's tolerances.
_UNIT_NS = 1000.0
# Each further stretch of margin is four times as long and worth half as much, so that links that
# pull against each other give way in proportion to their widths.
_MARGIN_STEPS = 4.0 ** np.arange(12)
_MARGIN_WORTH = 0.5 ** np.arange(12)
_BREACH_COST = 1000.0
# Faint preferences: for the stated rate, and for a one-sided link's fastest packet taking no time.
_DRIFT_COST = 1e-4
_DRIFT_COST_SPAN_NS = 30e9
_DELAY_COST = 1e-2

Terms = list[tuple[int, float]]


@dataclass(frozen=True)
class Shape:
    """Where a clock may bend. It jumps in the segments that start at the knots in `steps`."""

    knots: Floats
    steps: frozenset[float] = frozenset()
    max_drift: float = MAX_DRIFT
    # Roughly what to add to its times to reach the root's. It keeps the unknowns small.
    base: float = 0.0

    def segments(self, times: Floats) -> Array:
        """The first and last segments extend without end."""
        return (self.knots.searchsorted(times, "right") - 1).clip(0, len(self.knots) - 2)

    def weights(self, times: Floats) -> tuple[Array, Floats]:
        segments = self.segments(times)
        return segments, (times - self.knots[segments]) / np.diff(self.knots)[segments]


@dataclass(frozen=True)
class _Margin:
    """The columns for how far one segment of a link is from its constraints, and inside them."""

    link: Link
    segment: int
    column: int
    breach: int


class Program:
    """The first of `shapes` is the root, which is not corrected.

    A one-sided link in `hugged` is all that places its clock, which is then put at the bound.
    """

    def __init__(
        self, shapes: Mapping[str, Shape], links: Sequence[Link], hugged: Sequence[Link] = ()
    ) -> None:
        self.shapes = shapes
        self._columns: list[tuple[float, float, float]] = []
        self._rows: list[tuple[float, float, Terms]] = []
        self._firsts: dict[str, int] = {}
        for rank, (name, shape) in enumerate(shapes.items()):
            self._add_clock(name, shape, is_root=rank == 0)
        self._margins = [margin for link in links for margin in self._add_link(link)]
        costs = np.array([column[0] for column in self._columns])
        for link in hugged:
            sign = _DELAY_COST if link.one_first[0] else -_DELAY_COST
            for column, weight in self._difference(link, link.x.mean(), link.y.mean()):
                costs[column] += sign * weight
        self._solver = _Solver(self._columns, self._rows)
        self._solution = self._solver.minimise(costs)
        self._is_relaxed = False
        self._errors: dict[tuple[str, float], float] = {}

    def place(self, name: str, times: Floats) -> Floats:
        """Map a clock's times onto the root's."""
        shape = self.shapes[name]
        segments, weights = shape.weights(times)
        left, right = (self._solution[self._firsts[name] + segments + end] for end in (0, 1))
        placed: Floats = times + shape.base + (left + (right - left) * weights) * _UNIT_NS
        return placed

    def breaches(self) -> Iterator[tuple[Link, int, float]]:
        """Yield each link and segment in which constraints had to be broken, and by how far."""
        for margin in self._margins:
            if (breach := float(self._solution[margin.breach]) * _UNIT_NS) > 1:
                yield margin.link, margin.segment, breach

    def error(self, name: str, time: float) -> float:
        """Bound the error of a time, relative to the root. Infinity is no bound."""
        if (name, time) not in self._errors:
            self._errors[name, time] = self._play(self._terms(name, time, 1.0))
        return self._errors[name, time]

    def mutual_error(self, link: Link, row: int) -> float:
        """Bound the error of the time between the two events of one constraint."""
        return self._play(self._difference(link, link.x[row], link.y[row]))

    def _play(self, terms: Terms) -> float:
        if not self._is_relaxed:
            self._relax()
        costs = np.zeros(len(self._columns))
        for column, weight in terms:
            costs[column] += weight
        scale = np.abs(costs).max()
        lowest, highest = (self._solver.least(sign * costs / scale) * scale for sign in (1, -1))
        placed = costs @ self._solution
        return float(max(placed - lowest, -highest - placed, 0)) * _UNIT_NS

    def _relax(self) -> None:
        """Give up the margins, and allow each link its noise and twice what it had to yield."""
        for margin in self._margins:
            slack = 2 * self._solution[margin.breach] + margin.link.noise / _UNIT_NS
            self._solver.fix(margin.column, -slack)
        self._is_relaxed = True

    def _column(self, cost: float, low: float, high: float) -> int:
        self._columns.append((cost, low, high))
        return len(self._columns) - 1

    def _add_clock(self, name: str, shape: Shape, is_root: bool) -> None:
        first = self._firsts[name] = len(self._columns)
        limit = 0.0 if is_root else np.inf
        for _ in shape.knots:
            self._column(0.0, -limit, limit)
        cost = _DRIFT_COST * max(1.0, _DRIFT_COST_SPAN_NS / np.ptp(shape.knots))
        for segment, length in enumerate(np.diff(shape.knots).tolist()):
            is_step = shape.knots[segment] in shape.steps
            most = np.inf if is_step else shape.max_drift * length / _UNIT_NS
            gain, loss = (self._column(_DRIFT_COST if is_step else cost, 0, most) for _ in "+-")
            ends = [(first + segment + 1, 1.0), (first + segment, -1.0)]
            self._rows.append((0, 0, [*ends, (gain, -1.0), (loss, 1.0)]))

    def _add_link(self, link: Link) -> Iterator[_Margin]:
        one, other = self.shapes[link.one], self.shapes[link.other]
        mine, theirs = one.segments(link.x), other.segments(link.y)
        for segment, rows in _grouped(theirs):
            margin = self._add_margin(link, segment, link[rows].is_two_sided)
            for _, some in _grouped(mine[rows]):
                hull = link.hull if len(some) == len(link) else link[rows[some]].hull
                self._add_constraints(hull, other.base - one.base, margin.column)
            yield margin

    def _add_margin(self, link: Link, segment: int, is_two_sided: bool) -> _Margin:
        column = self._column(0.0, -np.inf, np.inf)
        breach = self._column(_BREACH_COST * link.trust, 0, np.inf)
        steps = zip(_MARGIN_WORTH, _MARGIN_STEPS, strict=True) if is_two_sided else ()
        parts = [(self._column(-worth, 0, length), -1.0) for worth, length in steps]
        self._rows.append((0, 0, [(column, 1.0), (breach, 1.0), *parts]))
        return _Margin(link, segment, column, breach)

    def _add_constraints(self, hull: Link, base: float, margin: int) -> None:
        signs = np.where(hull.one_first, 1.0, -1.0)
        bounds = signs * (hull.offsets - base) / _UNIT_NS
        columns, weights = [np.full(len(hull), margin)], [np.full(len(hull), -1.0)]
        for name, times, sign in ((hull.other, hull.y, signs), (hull.one, hull.x, -signs)):
            segments, right = self.shapes[name].weights(times)
            columns += [self._firsts[name] + segments, self._firsts[name] + segments + 1]
            weights += [sign * (1 - right), sign * right]
        rows = zip(bounds, np.transpose(columns), np.transpose(weights), strict=True)
        self._rows += [(low, np.inf, list(zip(*row, strict=True))) for low, *row in rows]

    def _difference(self, link: Link, x: float, y: float) -> Terms:
        return self._terms(link.other, y, 1.0) + self._terms(link.one, x, -1.0)

    def _terms(self, name: str, time: float, sign: float) -> Terms:
        (segment,), (right,) = self.shapes[name].weights(np.array([time]))
        column = self._firsts[name] + int(segment)
        return [(column, sign * (1 - right)), (column + 1, sign * right)]


def _grouped(labels: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(labels, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield int(labels[rows[0]]), rows


class _Solver:
    """One HiGHS model, solved again and again from its last basis."""

    def __init__(
        self,
        columns: Sequence[tuple[float, float, float]],
        rows: Sequence[tuple[float, float, Terms]],
    ) -> None:
        import highspy

        self._optimal = highspy.HighsModelStatus.kOptimal
        self._highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        for option, value in (("output_flag", False), ("presolve", "off"), ("solver", "simplex")):
            highs.setOptionValue(option, value)
        _, low, high = np.array(columns).T.copy()
        highs.addVars(len(columns), low, high)
        starts = np.cumsum([0, *(len(terms) for _, _, terms in rows)], dtype=np.int32)
        indices, values = np.array([term for _, _, terms in rows for term in terms]).T.copy()
        low, high = np.array([row[:2] for row in rows], np.float64).T.copy()
        highs.addRows(len(rows), low, high, len(values), starts, indices.astype(np.int32), values)
        self._all = np.arange(len(columns), dtype=np.int32)

    def fix(self, column: int, value: float) -> None:
        self._highs.changeColBounds(column, value, value)

    def least(self, costs: Floats) -> float:
        self._highs.changeColsCost(len(costs), self._all, costs)
        self._highs.run()
        is_bounded = self._highs.getModelStatus() == self._optimal
        return float(self._highs.getObjectiveValue()) if is_bounded else -np.inf

    def minimise(self, costs: Floats) -> Floats:
        self.least(costs)
        return np.array(self._highs.getSolution().col_value)
