"""The linear program over all clocks of a group.

The unknowns are the corrections of each clock at its knots, between which it runs straight. The
solution keeps as far from every link's constraints as the others allow.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.columns.groups import rows_by_key
from tracekit.correlate.clocks.links import MAX_DRIFT, ROUNDING_NS, TRUST, Floats, Link

# The program works in microseconds, which suits the solver's tolerances.
UNIT_NS = 1000.0
# Each further stretch of margin is four times as long and worth half as much, so that links that
# pull against each other give way in proportion to their widths. Together they reach 5 s.
_MARGINS = [(0.5**n, 4.0**n) for n in range(12)]
# Only the order of these costs matters: a broken constraint outweighs any margin, and a margin the
# faint preferences for a one-sided link's fastest packet taking no time, and for the stated rate.
_VIOLATION_COST, _DELAY_COST, _DRIFT_COST = 1000.0, 1e-2, 1e-4
# Chosen. A clock with less evidence than this is held to its stated rate the more firmly.
_DRIFT_COST_SPAN_NS = 30e9
# The rows' weights are at most 1 already. Scaling them doubles the iterations.
_UNSCALED = {"simplex_scale_strategy": 0}

Terms = list[tuple[int, float]]


@dataclass(frozen=True)
class Knots:
    """The times at which a clock may change its rate. It jumps in the segments after `steps`."""

    times: Floats
    steps: frozenset[float] = frozenset()
    max_drift: float = MAX_DRIFT
    # Roughly what to add to its times to reach the root's. It keeps the unknowns small.
    base: float = 0.0

    @property
    def is_step(self) -> Array:
        """Whether the clock jumps, for each segment."""
        return np.isin(self.times[:-1], list(self.steps))

    def segments(self, times: Floats) -> Array:
        """Find the segment of each time. The first and last extend without end."""
        return (self.times.searchsorted(times, "right") - 1).clip(0, len(self.times) - 2)

    def weights(self, times: Floats) -> tuple[Array, Floats]:
        segments = self.segments(times)
        return segments, (times - self.times[segments]) / np.diff(self.times)[segments]


@dataclass(frozen=True)
class LinkSegment:
    """A link's constraints in one segment of `b`, and the column for how far they are broken."""

    link: Link
    segment: int
    hulls: list[Link]
    violation: int


class Model:
    """Columns and rows for some clocks and constraints. `root` is not corrected."""

    def __init__(self, knots_of: Mapping[str, Knots], root: str) -> None:
        self._knots_of = knots_of
        self.columns: list[tuple[float, float, float]] = []
        self.rows: list[tuple[float, float, Terms]] = []
        self.firsts: dict[str, int] = {}
        for name, knots in knots_of.items():
            self._add_clock(name, knots, 0.0 if name == root else np.inf)

    def column(self, cost: float, low: float, high: float) -> int:
        self.columns.append((cost, low, high))
        return len(self.columns) - 1

    def add_constraints(self, hull: Link, margin: int) -> None:
        """Keep the clocks as far from each constraint as the column `margin` says."""
        base = self._knots_of[hull.b].base - self._knots_of[hull.a].base
        signs = np.where(hull.a_first, 1.0, -1.0)
        bounds = signs * (hull.offsets - base) / UNIT_NS
        columns, weights = [np.full(len(hull), margin)], [np.full(len(hull), -1.0)]
        for name, times, sign in ((hull.b, hull.b_ns, signs), (hull.a, hull.a_ns, -signs)):
            segments, right = self._knots_of[name].weights(times)
            columns += [self.firsts[name] + segments, self.firsts[name] + segments + 1]
            weights += [sign * (1 - right), sign * right]
        terms = np.transpose(columns).tolist(), np.transpose(weights).tolist()
        rows = zip(bounds.tolist(), *terms, strict=True)
        self.rows += [(low, np.inf, list(zip(*row, strict=True))) for low, *row in rows]

    def terms(self, name: str, time: float, sign: float = 1.0) -> Terms:
        """Express the correction of a clock at a time."""
        (segment,), (right,) = self._knots_of[name].weights(np.array([time]))
        column = self.firsts[name] + int(segment)
        return [(column, sign * (1 - right)), (column + 1, sign * right)]

    def difference(self, link: Link, a_ns: float, b_ns: float) -> Terms:
        return self.terms(link.b, b_ns) + self.terms(link.a, a_ns, -1.0)

    def _add_clock(self, name: str, knots: Knots, limit: float) -> None:
        first = self.firsts[name] = len(self.columns)
        self.columns += [(0.0, -limit, limit)] * len(knots.times)
        cost = _DRIFT_COST * max(1.0, _DRIFT_COST_SPAN_NS / np.ptp(knots.times))
        for segment, length in enumerate(np.diff(knots.times).tolist()):
            is_step = knots.times[segment] in knots.steps
            most = np.inf if is_step else knots.max_drift * length / UNIT_NS
            gain, loss = (self.column(_DRIFT_COST if is_step else cost, 0, most) for _ in "+-")
            ends = [(first + segment + 1, 1.0), (first + segment, -1.0)]
            self.rows.append((0, 0, [*ends, (gain, -1.0), (loss, 1.0)]))


class Program:
    """A solved model. The first clock of `knots_of` is the root.

    A one-sided link in `at_bound` is all that places its clock, which is then put at the bound.
    """

    def __init__(
        self, knots_of: Mapping[str, Knots], links: Sequence[Link], at_bound: Sequence[Link] = ()
    ) -> None:
        self.knots_of, self.root = knots_of, next(iter(knots_of))
        model = Model(knots_of, self.root)
        self.parts = [part for link in links for part in self._add_link(model, link)]
        costs = np.array([column[0] for column in model.columns])
        for link in at_bound:
            sign = _DELAY_COST if link.a_first[0] else -_DELAY_COST
            for column, weight in model.difference(link, link.a_ns.mean(), link.b_ns.mean()):
                costs[column] += sign * weight
        self._firsts = model.firsts
        self._solution = Solver(model, _UNSCALED).minimise(costs)

    def place(self, name: str, times: Floats) -> Floats:
        """Map a clock's times onto the root's."""
        placed: Floats = times + self.knots_of[name].base + self.correction(name, times) * UNIT_NS
        return placed

    def correction(self, name: str, times: Floats) -> Floats:
        """Give what the solution adds to a clock's `base`, in the program's unit."""
        segments, weights = self.knots_of[name].weights(times)
        left, right = (self._solution[self._firsts[name] + segments + end] for end in (0, 1))
        correction: Floats = left + (right - left) * weights
        return correction

    def violation(self, part: LinkSegment) -> float:
        return float(self._solution[part.violation]) * UNIT_NS

    def violated(self, by: float = ROUNDING_NS) -> list[LinkSegment]:
        """List the segments whose constraints had to be broken by over some ns."""
        return [part for part in self.parts if self.violation(part) > by]

    def _add_link(self, model: Model, link: Link) -> Iterator[LinkSegment]:
        on_a = self.knots_of[link.a].segments(link.a_ns)
        for segment, rows in rows_by_key(self.knots_of[link.b].segments(link.b_ns)):
            margin = model.column(0.0, -np.inf, np.inf)
            violation = model.column(_VIOLATION_COST * TRUST[link.method], 0, np.inf)
            rewards = _MARGINS if link[rows].is_two_sided else ()
            stretches = [(model.column(-worth, 0, length), -1.0) for worth, length in rewards]
            model.rows.append((0, 0, [(margin, 1.0), (violation, 1.0), *stretches]))
            alike = (rows[some] for _, some in rows_by_key(on_a[rows]))
            hulls = [link.hull if len(some) == len(link) else link[some].hull for some in alike]
            for hull in hulls:
                model.add_constraints(hull, margin)
            yield LinkSegment(link, segment, hulls, violation)


class Solver:
    """One HiGHS model, solved again and again from its last basis."""

    def __init__(self, model: Model, options: Mapping[str, int]) -> None:
        import highspy

        columns, rows = model.columns, model.rows
        self._statuses = highspy.HighsModelStatus
        self._highs = highs = highspy.Highs()  # type: ignore[no-untyped-call]
        common: dict[str, int | str] = {"output_flag": False, "presolve": "off"}
        for option in {**common, "solver": "simplex", **options}.items():
            highs.setOptionValue(*option)
        _, low, high = np.array(columns).T.copy()
        highs.addVars(len(columns), low, high)
        starts = np.cumsum([0, *(len(terms) for _, _, terms in rows)], dtype=np.int32)
        indices, values = np.array([term for _, _, terms in rows for term in terms]).T.copy()
        low, high = np.array([row[:2] for row in rows], np.float64).T.copy()
        highs.addRows(len(rows), low, high, len(values), starts, indices.astype(np.int32), values)

    def least(self, costs: Floats) -> float:
        self._highs.changeColsCost(len(costs), np.arange(len(costs), dtype=np.int32), costs)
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
