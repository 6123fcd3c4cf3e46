"""Choosing the pairs of captures that are worth comparing, without trying every pair.

A route is a set of captures that hold the same packets. Along one, the links between neighbours
imply the rest: a packet that A saw before B, and B before C, was seen by A before C.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from tracekit.columns.rows import changes
from tracekit.correlate.clocks.evidence.packet_pairs import Index, Sample
from tracekit.correlate.clocks.links import Floats

# On a route through two hosts with a guest and a bridge each, every pair is still compared.
_SHORT_ROUTE = 6
# On a longer one, a capture is compared with its neighbour on either side, and with a spare.
_NEIGHBOURS = 3
# Budget. Each pattern of loss makes a route of its own, so only the busiest long ones count.
_ROUTES_PER_CAPTURE = 16
# Budget: a capture's comparisons that tie nothing. Runs of one program can send the same packets,
# but a capture's own run is the nearest to it.
_MOST_MISSES = 4
# Chosen: enough packets for their delays to stand out from their jitter.
_TIMED_PACKETS = 64


@dataclass(frozen=True)
class _Route:
    """Captures that hold the same packets. `times` has a row a packet and a column a capture."""

    captures: list[int]
    times: Floats

    def nearest_first(self) -> Iterator[tuple[int, int]]:
        """List the pairs. Near captures see packets spaced alike, whatever their clocks."""
        times = self.times - self.times.mean(axis=0)
        common = np.median(times, axis=1, keepdims=True)
        left = times - common @ np.linalg.lstsq(common, times, rcond=None)[0]
        products = left.T @ left
        ones, others = np.triu_indices(len(self.captures), 1)
        distances = products[ones, ones] + products[others, others] - 2 * products[ones, others]
        order, captures = np.argsort(distances, kind="stable"), np.array(self.captures)
        return zip(captures[ones[order]].tolist(), captures[others[order]].tolist(), strict=True)


def tie_neighbours(samples: Sequence[Sample], tie: Callable[[int, int], bool]) -> None:
    """Call `tie` at most once for a pair of positions in `samples`. It tells whether they tied."""
    ties = _Ties(tie)
    for indexes in ([s.with_ports for s in samples], [s.without_ports for s in samples]):
        for route in _routes(indexes):
            if len(route.captures) > _SHORT_ROUTE:
                ties.connect(route)
            else:
                for pair in combinations(route.captures, 2):
                    ties.attempt(*pair)


class _Ties:
    def __init__(self, tie: Callable[[int, int], bool]) -> None:
        self._tie = tie
        self._tried: set[tuple[int, int]] = set()
        self._partners: dict[int, set[int]] = defaultdict(set)
        self._misses: Counter[int] = Counter()

    def attempt(self, one: int, other: int) -> bool:
        """Tell whether the two are newly tied."""
        if (one, other) in self._tried:
            return False
        self._tried.add((one, other))
        if is_tied := self._tie(one, other):
            self._partners[one].add(other)
            self._partners[other].add(one)
        return is_tied

    def connect(self, route: _Route) -> None:
        """Tie each capture to its nearest few, and all of them together, by Kruskal's method."""
        parts = {capture: [capture] for capture in route.captures}
        degrees = dict.fromkeys(route.captures, 0)

        def join(one: int, other: int) -> None:
            degrees[one] += 1
            degrees[other] += 1
            if parts[one] is not parts[other]:
                small, large = sorted((parts[one], parts[other]), key=len)
                large += small
                parts.update(dict.fromkeys(small, large))

        for one in route.captures:
            for other in self._partners[one] & parts.keys():
                if one < other:
                    join(one, other)
        seekers = {capture for capture in parts if self._misses[capture] < _MOST_MISSES}
        is_whole = len(parts[route.captures[0]]) == len(parts)
        if not seekers or (is_whole and min(degrees.values()) >= _NEIGHBOURS):
            return
        for one, other in route.nearest_first():
            wanted = (
                parts[one] is not parts[other] or min(degrees[one], degrees[other]) < _NEIGHBOURS
            )
            if not wanted or (one, other) in self._tried or seekers.isdisjoint((one, other)):
                continue
            if self.attempt(one, other):
                join(one, other)
            else:
                self._misses.update((one, other))
                seekers -= {end for end in (one, other) if self._misses[end] >= _MOST_MISSES}


def _routes(indexes: Sequence[Index]) -> Iterator[_Route]:
    """Yield the routes with the most packets first."""
    keys = np.concatenate([index.keys for index in indexes])
    order = np.argsort(keys, kind="stable")
    holders = np.repeat(np.arange(len(indexes)), [len(index.keys) for index in indexes])[order]
    times = np.concatenate([index.times for index in indexes])[order]
    starts = np.flatnonzero(changes(keys[order]))
    lengths = np.diff(starts, append=len(keys))
    # The sum of its captures' random marks names a route.
    marks = np.random.default_rng(0).integers(1 << 63, size=len(indexes), dtype=np.uint64)
    names = np.add.reduceat(marks[holders], starts)
    shared = np.flatnonzero(lengths > 1)
    shared = shared[np.lexsort((times[starts[shared]], names[shared]))]
    firsts = np.flatnonzero(changes(names[shared]))
    sizes = np.diff(firsts, append=len(shared))
    long_routes = np.zeros(len(indexes), np.int64)
    for route in np.argsort(-sizes, kind="stable").tolist():
        packets = shared[firsts[route] :][: min(sizes[route], _TIMED_PACKETS)]
        steps = np.arange(lengths[packets[0]])
        captures = holders[starts[packets[0]] + steps]
        long_routes[captures] += len(captures) > _SHORT_ROUTE
        if len(captures) <= _SHORT_ROUTE or long_routes[captures].min() <= _ROUTES_PER_CAPTURE:
            yield _Route(captures.tolist(), times[starts[packets, None] + steps])
