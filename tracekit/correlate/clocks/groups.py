"""Solving the clocks that are tied together, relative to one of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import heappop, heappush
from itertools import count

import numpy as np

from tracekit.correlate.clocks.bends import Bends, ends, find_bends, local_bands
from tracekit.correlate.clocks.case import Case
from tracekit.correlate.clocks.errors import Errors
from tracekit.correlate.clocks.links import ROUNDING_NS, Floats, Link
from tracekit.correlate.clocks.program import Program, Shape
from tracekit.model.diagnostics import Problem

CONFLICT = Problem(
    "clock_conflict",
    "warning",
    "the {method} evidence that ties it to {other} is {ms:,.1f} ms at odds with the rest, and was "
    "left out; a clock may have been stepped, or the captures may not belong together",
)

# Links that disagree by less only widen the errors.
_CONFLICT_NS = 1e6
_MUTUAL_PROBES = 8
_SCATTER_BLOCKS = 6
_METHODS = ("stated", "causality", "twins", "containment")


@dataclass(frozen=True)
class Group:
    """Timebases in order of their distance from the first, the root. A lone one has no program."""

    members: list[str]
    links: list[Link]
    program: Program | None = None
    wandering: frozenset[str] = frozenset()

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {member: number for number, member in enumerate(self.members)}

    @cached_property
    def errors(self) -> Errors:
        assert self.program
        return Errors(self.program)

    @cached_property
    def drift_errors(self) -> dict[str, float]:
        """Add up the doubt about each drift along the surest chain of links from the root."""
        errors = {self.members[0]: 0.0}
        for member in self.members[1:]:
            inward = (link for link in self._links_of[member] if link.other == member)
            errors[member] = min(errors[link.one] + self._scatter(link) for link in inward)
        return errors

    def methods(self, member: str) -> str:
        used = {link.method for link in self._links_of.get(member, ())}
        ordered = [name for name in _METHODS if name in used] + sorted(used.difference(_METHODS))
        return "+".join(ordered) or "stated"

    def mutual_errors(self, to_root: Sequence[float]) -> Floats:
        """Bound the error between each two members, by the shortest chain of known bounds."""
        errors: Floats = np.full((len(self.members),) * 2, np.inf)
        errors[0] = to_root
        for link in self.links:
            one, other = self.numbers[link.one], self.numbers[link.other]
            errors[one, other] = min(errors[one, other], self._error_across(link))
        errors = np.minimum(errors, errors.T)
        np.fill_diagonal(errors, 0)
        for via, member in enumerate(self.members):
            if via == 0 or len(self._links_of[member]) > 1:
                np.minimum(errors, errors[:, via, None] + errors[via], out=errors)
        return errors

    @cached_property
    def _links_of(self) -> dict[str, list[Link]]:
        return by_timebase(self.links)

    def _error_across(self, link: Link) -> float:
        assert self.program
        knots = self.program.shapes[link.other].knots
        probes = np.linspace(link.y.min(), link.y.max(), min(len(knots), _MUTUAL_PROBES))
        rows = {int(np.abs(link.y - probe).argmin()) for probe in probes}
        return max(self.errors.across(link, row) for row in sorted(rows))

    def _scatter(self, link: Link) -> float:
        """The least delays are steady, so the middle of a link's band shows any drift left over."""
        assert self.program
        link, place = link.in_order(), self.program.place
        residuals = place(link.one, link.x) - place(link.other, link.y)
        low, high = local_bands(link, residuals, _SCATTER_BLOCKS)
        if len(low) < _SCATTER_BLOCKS // 2:
            return np.inf
        return float((np.ptp(low + high) + 2 * ROUNDING_NS) / max(np.ptp(link.y), 1.0))


def solve_groups(case: Case, links: Sequence[Link], roots: Iterable[str]) -> list[Group]:
    """`roots` lists every timebase, in order of preference as the root of its group."""
    links_of, groups, placed = by_timebase(links), [], set()
    order = {link: number for number, link in enumerate(links)}
    for root in roots:
        while root not in placed:
            reached = reachable(root, links_of)
            own = {link for member in reached for link in links_of.get(member, ())}
            group = _solve_group(reached, sorted(own, key=order.__getitem__))
            if conflict := _worst_conflict(group):
                link = conflict[0]
                _report_conflict(case, *conflict)
                for end in (link.one, link.other):
                    links_of[end] = [k for k in links_of[end] if _identity(k) != _identity(link)]
            else:
                groups.append(group)
                placed.update(group.members)
    return groups


def between_timebases(case: Case) -> list[Link]:
    """Restate the links between timebases, with one for each pair and kind of evidence."""
    timebases, alike = case.timebases(), defaultdict(list)
    for link in case.links:
        (one, x), (other, y) = timebases[link.one], timebases[link.other]
        if one != other and len(link):
            moved = replace(link, one=one, other=other, x=link.x + x, y=link.y + y)
            alike[_identity(moved)].append(moved if one < other else moved.reversed())
    return [
        Link.joined([link for link in links if not link.is_guess] or [max(links, key=len)])
        for links in alike.values()
    ]


def by_timebase(links: Iterable[Link]) -> dict[str, list[Link]]:
    links_of: dict[str, list[Link]] = {}
    for link in links:
        for end in (link.one, link.other):
            links_of.setdefault(end, []).append(link)
    return links_of


def reachable(root: str, links_of: Mapping[str, Sequence[Link]]) -> dict[str, Link | None]:
    """Map each timebase that is tied to `root` to the link that first reaches it.

    The tightest links are taken first, and a one-sided one only where no other will do.
    """
    reached: dict[str, Link | None] = {}
    frontier: list[tuple[tuple[bool, float], int, str, Link | None]] = [((False, 0), 0, root, None)]
    turns = count(1)
    while frontier:
        _, _, name, via = heappop(frontier)
        if name not in reached:
            reached[name] = via
            for link in links_of.get(name, ()):
                far = link.other if link.one == name else link.one
                heappush(frontier, (_looseness(link), next(turns), far, link))
    return reached


def _looseness(link: Link) -> tuple[bool, float]:
    return link.is_guess, abs(link.band.margin) if link.band else np.inf


def _identity(link: Link) -> tuple[str, ...]:
    return link.method, *sorted((link.one, link.other))


def _solve_group(reached: Mapping[str, Link | None], links: Sequence[Link]) -> Group:
    members = list(reached)
    if len(members) == 1:
        return Group(members, [])
    numbers = {member: number for number, member in enumerate(members)}
    # Of two clocks that disagree, the one farther from the root is taken to bend.
    bends = [
        find_bends(link if numbers[link.one] < numbers[link.other] else link.reversed())
        for link in links
        if link in (reached[link.one], reached[link.other]) or not link.is_guess
    ]
    outward = {bent.link: bent for bent in bends}
    links_of = by_timebase(outward)
    shapes: dict[str, Shape] = {}
    wandering: set[str] = set()
    for member in members:
        inward = [outward[link] for link in links_of[member] if link.other == member]
        times = [link.x for link in links_of[member] if link.one == member]
        shapes[member] = _shape(inward, times, shapes)
        if any(bent.wanders or bent.link.one in wandering for bent in inward):
            wandering.add(member)
    held = [_kept_straight(link, shapes) for link in outward]
    first = {_identity(link) for link in reached.values() if link and not link.is_two_sided}
    hugged = [link for link in held if _identity(link) in first]
    return Group(members, held, Program(shapes, held, hugged), frozenset(wandering))


def _shape(inward: Sequence[Bends], times: list[Floats], shapes: dict[str, Shape]) -> Shape:
    """A clock bends where its own links say, and where a clock that it is tied to does."""
    outer = ends(np.concatenate([*times, *(bent.link.y for bent in inward)]))
    if not inward:
        return Shape(outer)
    parts = [bent.shape for bent in inward]
    parts += [_inherited(bent.link, shapes[bent.link.one]) for bent in inward]
    steps = frozenset().union(*(part.steps for part in parts))
    inner = np.unique(np.concatenate([part.knots[1:-1] for part in parts] + [_step_ends(parts)]))
    knots = np.unique(np.r_[outer, inner])
    link = inward[0].link
    base = shapes[link.one].base + float(np.median(link.offsets[:: len(link) // 64 + 1]))
    return Shape(knots, _within_steps(knots, parts, steps), max(p.max_drift for p in parts), base)


def _step_spans(parts: Sequence[Shape]) -> list[tuple[float, float]]:
    return [
        (start, float(part.knots[part.knots.searchsorted(start) + 1]))
        for part in parts
        for start in part.steps
    ]


def _step_ends(parts: Sequence[Shape]) -> Floats:
    return np.array(_step_spans(parts)).ravel()


def _within_steps(
    knots: Floats, parts: Sequence[Shape], steps: frozenset[float]
) -> frozenset[float]:
    inside = (knots[(knots >= start) & (knots < end)].tolist() for start, end in _step_spans(parts))
    return steps.union(*inside)


def _inherited(link: Link, parent: Shape) -> Shape:
    """Carry the bends of `link.one` over to `link.other`, where the link spans them."""
    inner = parent.knots[1:-1]
    inner = inner[(inner > link.x.min()) & (inner < link.x.max())]
    if not len(inner):
        return Shape(ends(link.y), max_drift=parent.max_drift)
    if link.band and link.is_straight:
        carried = link.band.line.inverse()(inner)
    else:
        carried = np.interp(inner, np.sort(link.x), np.sort(link.y))
    steps = frozenset(carried[np.isin(inner, list(parent.steps))].tolist())
    knots = np.unique(np.r_[ends(np.r_[link.y, carried]) + np.array([-1, 1]), carried])
    return Shape(knots, steps, parent.max_drift)


def _kept_straight(link: Link, shapes: dict[str, Shape]) -> Link:
    """Two clocks that run straight against each other bend alike, also between constraints."""
    mine, theirs = (shapes[name].knots[1:-1] for name in (link.one, link.other))
    if not (len(mine) + len(theirs) and link.band and link.band.margin > 0):
        return link
    line, reach = link.band.line, 2 * link.band.margin
    times = np.r_[theirs, line.inverse()(mine), link.y.min(), link.y.max()]
    times = times[(times >= link.y.min()) & (times <= link.y.max())]
    held = Link.within("", link.one, link.other, line(times) - reach, line(times) + reach, times)
    return Link.joined([link, held])


def _worst_conflict(group: Group) -> tuple[Link, float] | None:
    """Find the link that is most at odds with the others. One that stands alone cannot be."""
    breaches = group.program.breaches() if group.program else ()
    limit = _CONFLICT_NS + 2 * max((link.noise for link in group.links), default=0)
    conflicts = [(link, breach) for link, _, breach in breaches if breach > limit]
    return max(conflicts, key=lambda conflict: conflict[1], default=None)


def _report_conflict(case: Case, link: Link, breach: float) -> None:
    """Of a wall clock and another, it is the other whose relation to it has gone stale."""
    pair = case.clocks[link.other], case.clocks[link.one]
    subject, other = sorted(pair, key=lambda clock: clock.stated.kind == "wall")
    details = {"method": link.method, "other": other.source, "ms": breach / 1e6}
    case.log.report(CONFLICT, 1, subject.source, **details)
