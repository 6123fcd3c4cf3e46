"""The error of a solved time: how far it can move before a constraint breaks.

Asking that of a whole group, for each of its clocks, takes quadratic time. So it is asked of a
patch: a few clocks, with their links to each other and to the clocks of earlier patches, which may
move as far as their own patches let them. Leaving constraints out can only widen a bound.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from heapq import heappop, heappush
from math import inf

import numpy as np

from tracekit.correlate.clocks.links import ROUNDING_NS, Floats, Link
from tracekit.correlate.clocks.solver.breakpoints import local_bands
from tracekit.correlate.clocks.solver.program import UNIT_NS, Model, Program, Solver, Terms

# Budget. A host with a few guests is one patch. The time for each question grows with the patch.
_PATCH_CLOCKS = 12
# Budget: the times along a link at which the error between its clocks is asked.
_MUTUAL_PROBES = 8
# Chosen: the blocks of a link whose bands show the drift left over. Half must have both sides.
_SCATTER_BLOCKS = 6
# Only the costs change between questions, so the last answer is still feasible.
_PRIMAL_SIMPLEX = {"simplex_strategy": 4}

_Range = tuple[float, float]
# For each clock, its neighbours and how far the solution is from the constraints between them.
_Slacks = Mapping[str, Sequence[tuple[str, float]]]


class ErrorBounds:
    """The errors of a solved program, in ns and relative to its root. Infinity is no bound."""

    def __init__(self, program: Program, links_of: Mapping[str, Sequence[Link]]) -> None:
        self._program, self._links_of = program, links_of
        self._ranges: dict[tuple[str, float], _Range] = {}
        patches = list(_patches(program))
        self._number = {name: number for number, names in enumerate(patches) for name in names}
        self._parts = defaultdict(list)
        for part in program.parts:
            self._parts[max(self._number[part.link.a], self._number[part.link.b])].append(part)
        self._patches: list[tuple[Model, Solver]] = []
        for number, names in enumerate(patches):
            model = self._model(number, names)
            self._patches.append((model, Solver(model, _PRIMAL_SIMPLEX)))

    def at(self, name: str, time: float) -> float:
        return _farthest(self._range(name, time), self._correction(name, time))

    def mutual(self, to_root: Sequence[float]) -> Floats:
        """Bound the error between each two clocks, by the shortest chain of known bounds."""
        numbers = {name: number for number, name in enumerate(self._program.knots_of)}
        errors: Floats = np.full((len(numbers),) * 2, np.inf)
        errors[0] = to_root
        for link in dict.fromkeys(part.link for part in self._program.parts):
            pair = numbers[link.a], numbers[link.b]
            errors[pair] = min(errors[pair], max(self._across(link)))
        errors = np.minimum(errors, errors.T)
        np.fill_diagonal(errors, 0)
        for name, via in numbers.items():
            if via == 0 or len(self._links_of[name]) > 1:
                np.minimum(errors, errors[:, via, None] + errors[via], out=errors)
        return errors

    @cached_property
    def of_drifts(self) -> dict[str, float]:
        """The doubt about each drift, added up along the surest chain of links from the root."""
        errors = {self._program.root: 0.0}
        for name in list(self._program.knots_of)[1:]:
            inward = (link.in_order() for link in self._links_of[name] if link.b == name)
            errors[name] = min(errors[link.a] + self._scatter(link) for link in inward)
        return errors

    def _scatter(self, link: Link) -> float:
        """Measure the drift left over, in the middle of a link's band: least delays are steady."""
        residuals = self._program.place(link.a, link.a_ns) - self._program.place(link.b, link.b_ns)
        low, high = local_bands(link, residuals, _SCATTER_BLOCKS)
        if len(low) < _SCATTER_BLOCKS // 2:
            return inf
        return float((np.ptp(low + high) + 2 * ROUNDING_NS) / max(np.ptp(link.b_ns), 1.0))

    def _across(self, link: Link) -> Iterator[float]:
        """Bound the error of the time between the two events of a few constraints."""
        model, solver = self._patches[max(self._number[link.a], self._number[link.b])]
        count = min(len(self._program.knots_of[link.b].times), _MUTUAL_PROBES)
        probes = np.linspace(link.b_ns.min(), link.b_ns.max(), count)
        for row in sorted({int(np.abs(link.b_ns - probe).argmin()) for probe in probes}):
            a_ns, b_ns = link.a_ns[row], link.b_ns[row]
            placed = self._correction(link.b, b_ns) - self._correction(link.a, a_ns)
            yield _farthest(_extremes(model, solver, model.difference(link, a_ns, b_ns)), placed)

    def _correction(self, name: str, time: float) -> float:
        return float(self._program.correction(name, np.array([time]))[0])

    def _range(self, name: str, time: float) -> _Range:
        if (name, time) not in self._ranges:
            model, solver = self._patches[self._number[name]]
            self._ranges[name, time] = _extremes(model, solver, model.terms(name, time))
        return self._ranges[name, time]

    def _model(self, number: int, names: Sequence[str]) -> Model:
        """Model a patch, allowing each link its noise and twice what it had to yield."""
        program, parts = self._program, self._parts[number]
        earlier: dict[str, set[float]] = defaultdict(set)
        for hull in (hull for part in parts for hull in part.hulls):
            for name, times in ((hull.a, hull.a_ns), (hull.b, hull.b_ns)):
                if name not in names:
                    earlier[name] |= {times.min(), times.max()}
        model = Model({name: program.knots_of[name] for name in (*names, *earlier)}, program.root)
        for part in parts:
            slack = (2 * program.violation(part) + part.link.noise) / UNIT_NS
            column = model.column(0.0, -slack, -slack)
            for hull in part.hulls:
                model.add_constraints(hull, column)
        for name, ends in earlier.items():
            for time in sorted(ends.union(program.knots_of[name].times)):
                model.rows.append((*self._range(name, time), model.terms(name, time)))
        return model


def _extremes(model: Model, solver: Solver, terms: Terms) -> _Range:
    columns, weights = zip(*terms, strict=True)
    costs = np.bincount(columns, weights, len(model.columns)).astype(np.float64)
    scale = np.abs(costs).max()
    return solver.least(costs / scale) * scale, -solver.least(-costs / scale) * scale


def _farthest(possible: _Range, placed: float) -> float:
    return float(max(placed - possible[0], possible[1] - placed, 0)) * UNIT_NS


def _patches(program: Program) -> Iterator[list[str]]:
    """Take the clocks nearest to the root first, each with its tightest chains from and to it."""
    chains = [_tightest_chains(program.root, slacks) for slacks in _slacks(program)]
    patch, taken = [], set()
    for name in sorted(program.knots_of, key=lambda n: sum(c.get(n, (inf,))[0] for c in chains)):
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
    for link in dict.fromkeys(part.link for part in program.parts):
        gaps = program.place(link.b, link.b_ns) - program.place(link.a, link.a_ns)
        # A link that covers little of a clock's time says less about the rest.
        longest = max(np.ptp(program.knots_of[name].times) for name in (link.a, link.b))
        lever = longest / max(np.ptp(link.b_ns), 1.0)
        sides = (link.a, link.b, gaps[link.a_first]), (link.b, link.a, -gaps[~link.a_first])
        for first, then, some in sides:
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
