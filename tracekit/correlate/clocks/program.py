"""The linear program over all clocks of a group.

The unknowns are the corrections of each clock at its knots, between which it runs straight. The
solution keeps as far from every link's constraints as the others allow.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.correlate.clocks.links import MAX_DRIFT, Floats, Link

# The program works in microseconds, which suits the solver's tolerances.
UNIT_NS = 1000.0
# Each further stretch of margin is four times as long and worth half as much, so that links that
# pull against each other give way in proportion to their widths.
_MARGIN_STEPS = 4.0 ** np.arange(12)
_MARGIN_WORTH = 0.5 ** np.arange(12)
_BREACH_COST = 1000.0
# Faint preferences: for the stated rate, and for a one-sided link's fastest packet taking no time.
_DRIFT_COST = 1e-4
_DRIFT_COST_SPAN_NS = 30e9
_DELAY_COST = 1e-2
# The rows' weights are at most 1 already. Scaling them doubles the iterations.
_UNSCALED = {"simplex_scale_strategy": 0}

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
class Margin:
    """One segment of a link: its constraints, and the column for how far they are broken."""

    link: Link
    segment: int
    hulls: list[Link]
    breach: int


class Model:
    """Columns and rows for some clocks and constraints. `root` is not corrected."""

    def __init__(self, shapes: Mapping[str, Shape], root: str) -> None:
        self._shapes = shapes
        self.columns: list[tuple[float, float, float]] = []
        self.rows: list[tuple[float, float, Terms]] = []
        self.firsts: dict[str, int] = {}
        for name, shape in shapes.items():
            self._add_clock(name, shape, is_root=name == root)

    def column(self, cost: float, low: float, high: float) -> int:
        self.columns.append((cost, low, high))
        return len(self.columns) - 1

    def add_constraints(self, hull: Link, margin: int) -> None:
        """Keep the clocks as far from each constraint as the column `margin` says."""
        base = self._shapes[hull.other].base - self._shapes[hull.one].base
        signs = np.where(hull.one_first, 1.0, -1.0)
        bounds = signs * (hull.offsets - base) / UNIT_NS
        columns, weights = [np.full(len(hull), margin)], [np.full(len(hull), -1.0)]
        for name, times, sign in ((hull.other, hull.y, signs), (hull.one, hull.x, -signs)):
            segments, right = self._shapes[name].weights(times)
            columns += [self.firsts[name] + segments, self.firsts[name] + segments + 1]
            weights += [sign * (1 - right), sign * right]
        terms = np.transpose(columns).tolist(), np.transpose(weights).tolist()
        rows = zip(bounds.tolist(), *terms, strict=True)
        self.rows += [(low, np.inf, list(zip(*row, strict=True))) for low, *row in rows]

    def terms(self, name: str, time: float, sign: float = 1.0) -> Terms:
        """Express the correction of a clock at a time."""
        (segment,), (right,) = self._shapes[name].weights(np.array([time]))
        column = self.firsts[name] + int(segment)
        return [(column, sign * (1 - right)), (column + 1, sign * right)]

    def difference(self, link: Link, x: float, y: float) -> Terms:
        return self.terms(link.other, y) + self.terms(link.one, x, -1.0)

    def _add_clock(self, name: str, shape: Shape, is_root: bool) -> None:
        first = self.firsts[name] = len(self.columns)
        limit = 0.0 if is_root else np.inf
        for _ in shape.knots:
            self.column(0.0, -limit, limit)
        cost = _DRIFT_COST * max(1.0, _DRIFT_COST_SPAN_NS / np.ptp(shape.knots))
        for segment, length in enumerate(np.diff(shape.knots).tolist()):
            is_step = shape.knots[segment] in shape.steps
            most = np.inf if is_step else shape.max_drift * length / UNIT_NS
            gain, loss = (self.column(_DRIFT_COST if is_step else cost, 0, most) for _ in "+-")
            ends = [(first + segment + 1, 1.0), (first + segment, -1.0)]
            self.rows.append((0, 0, [*ends, (gain, -1.0), (loss, 1.0)]))


class Program:
    """The first of `shapes` is the root.

    A one-sided link in `hugged` is all that places its clock, which is then put at the bound.
    """

    def __init__(
        self, shapes: Mapping[str, Shape], links: Sequence[Link], hugged: Sequence[Link] = ()
    ) -> None:
        self.shapes, self.root = shapes, next(iter(shapes))
        model = Model(shapes, self.root)
        self.margins = [margin for link in links for margin in self._add_link(model, link)]
        costs = np.array([column[0] for column in model.columns])
        for link in hugged:
            sign = _DELAY_COST if link.one_first[0] else -_DELAY_COST
            for column, weight in model.difference(link, link.x.mean(), link.y.mean()):
                costs[column] += sign * weight
        self._firsts = model.firsts
        self._solution = Solver(model, _UNSCALED).minimise(costs)

    def place(self, name: str, times: Floats) -> Floats:
        """Map a clock's times onto the root's."""
        placed: Floats = times + self.shapes[name].base + self.correction(name, times) * UNIT_NS
        return placed

    def correction(self, name: str, times: Floats) -> Floats:
        """Give what the solution adds to a clock's `base`, in the program's unit."""
        segments, weights = self.shapes[name].weights(times)
        left, right = (self._solution[self._firsts[name] + segments + end] for end in (0, 1))
        correction: Floats = left + (right - left) * weights
        return correction

    def breach(self, margin: Margin) -> float:
        return float(self._solution[margin.breach]) * UNIT_NS

    def breaches(self) -> Iterator[tuple[Link, int, float]]:
        """Yield each link and segment in which constraints had to be broken, and by how far."""
        for margin in self.margins:
            if (breach := self.breach(margin)) > 1:
                yield margin.link, margin.segment, breach

    def _add_link(self, model: Model, link: Link) -> Iterator[Margin]:
        mine = self.shapes[link.one].segments(link.x)
        for segment, rows in _grouped(self.shapes[link.other].segments(link.y)):
            column = model.column(0.0, -np.inf, np.inf)
            breach = model.column(_BREACH_COST * link.trust, 0, np.inf)
            steps = (
                zip(_MARGIN_WORTH, _MARGIN_STEPS, strict=True) if link[rows].is_two_sided else ()
            )
            parts = [(model.column(-worth, 0, length), -1.0) for worth, length in steps]
            model.rows.append((0, 0, [(column, 1.0), (breach, 1.0), *parts]))
            hulls = [
                link.hull if len(some) == len(link) else link[rows[some]].hull
                for _, some in _grouped(mine[rows])
            ]
            for hull in hulls:
                model.add_constraints(hull, column)
            yield Margin(link, segment, hulls, breach)


def _grouped(labels: Array) -> Iterator[tuple[int, Array]]:
    order = np.argsort(labels, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        yield int(labels[rows[0]]), rows


class Solver:
    """One HiGHS model, solved again and again from its last basis."""

    def __init__(self, model: Model, options: Mapping[str, int]) -> None:
        import highspy

        columns, rows = model.columns, model.rows
        self._statuses = highspy.HighsModelStatus
        self._highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        common: dict[str, int | str] = {
            "output_flag": False,
            "presolve": "off",
            "solver": "simplex",
        }
        for option, value in {**common, **options}.items():
            highs.setOptionValue(option, value)
        _, low, high = np.array(columns).T.copy()
        highs.addVars(len(columns), low, high)
        starts = np.cumsum([0, *(len(terms) for _, _, terms in rows)], dtype=np.int32)
        indices, values = np.array([term for _, _, terms in rows for term in terms]).T.copy()
        low, high = np.array([row[:2] for row in rows], np.float64).T.copy()
        highs.addRows(len(rows), low, high, len(values), starts, indices.astype(np.int32), values)
        self._all = np.arange(len(columns), dtype=np.int32)

    def least(self, costs: Floats) -> float:
        self._highs.changeColsCost(len(costs), self._all, costs)
        self._highs.run()
        if self._highs.getModelStatus() == self._statuses.kUnknown:
            # The last basis led to numerical trouble.
            self._highs.clearSolver()
            self._highs.run()
        is_bounded = self._highs.getModelStatus() == self._statuses.kOptimal
        return float(self._highs.getObjectiveValue()) if is_bounded else -np.inf

    def minimise(self, costs: Floats) -> Floats:
        self.least(costs)
        return np.array(self._highs.getSolution().col_value)
