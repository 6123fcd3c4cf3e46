"""The error of a solved time: how far it can move before a constraint breaks.

Asking that of a whole group, for each of its clocks, takes quadratic time. So it is asked of a
patch: a few clocks, with their links to each other and to the clocks of earlier patches, which may
move as far as their own patches let them. Leaving constraints out can only widen a bound.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush
from math import inf

import numpy as np

from tracekit.correlate.clocks.links import Link
from tracekit.correlate.clocks.program import UNIT_NS, Margin, Model, Program, Solver, Terms

# A host with a few guests is one patch. The time for each question grows with the patch.
_PATCH_CLOCKS = 12
# Only the costs change between questions, so the last answer is still feasible.
_PRIMAL_SIMPLEX = {"simplex_strategy": 4}

_Range = tuple[float, float]
# For each clock, its neighbours and how far the solution is from the constraints between them.
_Slacks = Mapping[str, Sequence[tuple[str, float]]]


class Errors:
    """Bounds in ns, relative to the program's root. Infinity is no bound."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._ranges: dict[tuple[str, float], _Range] = {}
        patches = list(_patches(program))
        self._number = {name: number for number, names in enumerate(patches) for name in names}
        margins = defaultdict(list)
        for margin in program.margins:
            margins[self._number_of(margin.link)].append(margin)
        self._patches: list[tuple[Model, Solver]] = []
        for number, names in enumerate(patches):
            model = self._model(names, margins[number])
            self._patches.append((model, Solver(model, _PRIMAL_SIMPLEX)))

    def at(self, name: str, time: float) -> float:
        return _farthest(self._range(name, time), self._correction(name, time))

    def across(self, link: Link, row: int) -> float:
        """Bound the error of the time between the two events of one constraint."""
        (model, solver), x, y = self._patches[self._number_of(link)], link.x[row], link.y[row]
        placed = self._correction(link.other, y) - self._correction(link.one, x)
        return _farthest(_play(model, solver, model.difference(link, x, y)), placed)

    def _number_of(self, link: Link) -> int:
        return max(self._number[link.one], self._number[link.other])

    def _correction(self, name: str, time: float) -> float:
        return float(self._program.correction(name, np.array([time]))[0])

    def _range(self, name: str, time: float) -> _Range:
        if (name, time) not in self._ranges:
            model, solver = self._patches[self._number[name]]
            self._ranges[name, time] = _play(model, solver, model.terms(name, time))
        return self._ranges[name, time]

    def _model(self, names: Sequence[str], margins: Sequence[Margin]) -> Model:
        """Allow each link its noise and twice what it had to yield."""
        program = self._program
        earlier: dict[str, set[float]] = defaultdict(set)
        for hull in (hull for margin in margins for hull in margin.hulls):
            for name, times in ((hull.one, hull.x), (hull.other, hull.y)):
                if name not in names:
                    earlier[name] |= {times.min(), times.max()}
        model = Model({name: program.shapes[name] for name in (*names, *earlier)}, program.root)
        for margin in margins:
            slack = (2 * program.breach(margin) + margin.link.noise) / UNIT_NS
            column = model.column(0.0, -slack, -slack)
            for hull in margin.hulls:
                model.add_constraints(hull, column)
        for name, ends in earlier.items():
            for time in sorted(ends.union(program.shapes[name].knots)):
                model.rows.append((*self._range(name, time), model.terms(name, time)))
        return model


def _play(model: Model, solver: Solver, terms: Terms) -> _Range:
    costs = np.zeros(len(model.columns))
    for column, weight in terms:
        costs[column] += weight
    scale = np.abs(costs).max()
    return solver.least(costs / scale) * scale, -solver.least(-costs / scale) * scale


def _farthest(possible: _Range, placed: float) -> float:
    return float(max(placed - possible[0], possible[1] - placed, 0)) * UNIT_NS


def _patches(program: Program) -> Iterator[list[str]]:
    """Take the clocks nearest to the root first, each with its tightest chains from and to it."""
    chains = [_tightest_chains(program.root, slacks) for slacks in _slacks(program)]

    def round_trip(name: str) -> float:
        return sum(chain[name][0] if name in chain else inf for chain in chains)

    patch, taken = [], set()
    for name in sorted(program.shapes, key=round_trip):
        for clock in (queue := [name]):
            if clock not in taken:
                taken.add(clock)
                patch.append(clock)
                queue += [chain[clock][1] for chain in chains if clock in chain]
        if len(patch) >= _PATCH_CLOCKS:
            yield patch
            patch = []
    if patch:
        yield patch


def _slacks(program: Program) -> tuple[_Slacks, _Slacks]:
    """List the constraints by the clock whose event came first, and by the other."""
    forward, backward = defaultdict(list), defaultdict(list)
    for link in dict.fromkeys(margin.link for margin in program.margins):
        gaps = program.place(link.other, link.y) - program.place(link.one, link.x)
        # A link that spans little of a clock's time says less about the rest.
        span = max(np.ptp(program.shapes[name].knots) for name in (link.one, link.other))
        lever = span / max(np.ptp(link.y), 1.0)
        for first, then, some in (
            (link.one, link.other, gaps[link.one_first]),
            (link.other, link.one, -gaps[~link.one_first]),
        ):
            if len(some):
                slack = float((abs(some.min()) + link.noise) * lever)
                forward[first].append((then, slack))
                backward[then].append((first, slack))
    return forward, backward


def _tightest_chains(root: str, slacks: _Slacks) -> dict[str, tuple[float, str]]:
    """Map each clock to its distance from `root` and the clock before it, by Dijkstra's method."""
    reached: dict[str, tuple[float, str]] = {}
    frontier = [(0.0, root, root)]
    while frontier:
        distance, name, before = heappop(frontier)
        if name not in reached:
            reached[name] = distance, before
            for neighbour, slack in slacks.get(name, ()):
                heappush(frontier, (distance + slack, neighbour, name))
    return reached
