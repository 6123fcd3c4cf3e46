"""Solving the timebases that links tie together, relative to one of them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import heappop, heappush
from itertools import count

import numpy as np

from tracekit.correlate.clocks.links import TRUST, Floats, Link
from tracekit.correlate.clocks.solver.breakpoints import PiecewiseFit, ends, fit_piecewise
from tracekit.correlate.clocks.solver.error_bounds import ErrorBounds
from tracekit.correlate.clocks.solver.program import Knots, Program
from tracekit.correlate.clocks.state import SyncState
from tracekit.model.diagnostics import Problem

CONFLICT = Problem(
    "clock_conflict",
    "warning",
    "the {method} evidence that ties it to {other} is {ms:,.1f} ms at odds with the rest, and was "
    "left out; a clock may have been stepped, or the captures may not belong together",
)

# Chosen. Links that disagree by less only widen the errors.
_CONFLICT_NS = 1e6


@dataclass(frozen=True)
class Group:
    """Timebases in order of their distance from the first, the root. A lone one has no program."""

    members: list[str]
    links_of: Mapping[str, Sequence[Link]]
    program: Program | None = None
    wandering: frozenset[str] = frozenset()

    @cached_property
    def errors(self) -> ErrorBounds:
        assert self.program
        return ErrorBounds(self.program, self.links_of)

    def methods(self, member: str) -> str:
        used = {link.method for link in self.links_of.get(member, ())}
        return "+".join(method for method in TRUST if method in used) or "stated"


def solve_groups(state: SyncState, links: Sequence[Link], roots: Iterable[str]) -> list[Group]:
    """Solve each group. `roots` lists every timebase, in order of preference as a group's root."""
    links_of, groups, placed = by_timebase(links), [], set()
    order = {link: number for number, link in enumerate(links)}
    for root in roots:
        while root not in placed:
            tree = spanning_tree(root, links_of)
            own = {link for member in tree for link in links_of.get(member, ())}
            group = _solve_group(tree, sorted(own, key=order.__getitem__))
            if link := group.program and _worst_conflict(state, group.program):
                for end in (link.a, link.b):
                    links_of[end] = [k for k in links_of[end] if _identity(k) != _identity(link)]
            else:
                groups.append(group)
                placed.update(group.members)
    return groups


def between_timebases(state: SyncState) -> list[Link]:
    """Restate the links between timebases, with one for each pair and kind of evidence."""
    timebases, alike = state.timebases(), defaultdict(list)
    for link in state.links:
        (a, a_start), (b, b_start) = timebases[link.a], timebases[link.b]
        if a != b and len(link):
            moved = replace(link, a=a, b=b, a_ns=link.a_ns + a_start, b_ns=link.b_ns + b_start)
            alike[_identity(moved)].append(moved if a < b else moved.reversed())
    return [
        Link.joined([link for link in links if not link.is_guess] or [max(links, key=len)])
        for links in alike.values()
    ]


def by_timebase(links: Iterable[Link]) -> dict[str, list[Link]]:
    links_of: dict[str, list[Link]] = {}
    for link in links:
        for end in (link.a, link.b):
            links_of.setdefault(end, []).append(link)
    return links_of


def spanning_tree(root: str, links_of: Mapping[str, Sequence[Link]]) -> dict[str, Link | None]:
    """Map each timebase that is tied to `root` to the link that first reaches it.

    The tightest links are taken first, and a one-sided one only where no other will do.
    """
    tree: dict[str, Link | None] = {}
    frontier: list[tuple[bool, float, int, str, Link | None]] = [(False, 0, 0, root, None)]
    turns = count(1)
    while frontier:
        _, _, _, name, via = heappop(frontier)
        if name not in tree:
            tree[name] = via
            for link in links_of.get(name, ()):
                width = abs(link.band.margin) if link.band else np.inf
                far = link.b if link.a == name else link.a
                heappush(frontier, (link.is_guess, width, next(turns), far, link))
    return tree


def _identity(link: Link) -> tuple[str, ...]:
    return link.method, *sorted((link.a, link.b))


def _solve_group(tree: Mapping[str, Link | None], links: Sequence[Link]) -> Group:
    if len(members := list(tree)) == 1:
        return Group(members, {})
    numbers = {member: number for number, member in enumerate(members)}
    # Of two clocks that disagree, the one farther from the root is taken to step or wander.
    fits = [
        fit_piecewise(link if numbers[link.a] < numbers[link.b] else link.reversed())
        for link in links
        if link in (tree[link.a], tree[link.b]) or not link.is_guess
    ]
    outward = {fit.link: fit for fit in fits}
    links_of = by_timebase(outward)
    knots_of: dict[str, Knots] = {}
    wandering: set[str] = set()
    for member in members:
        inward = [outward[link] for link in links_of[member] if link.b == member]
        times = [link.a_ns if link.a == member else link.b_ns for link in links_of[member]]
        outer = ends(np.concatenate(times))
        knots_of[member] = _knots(inward, outer, knots_of) if inward else Knots(outer)
        if any(fit.wanders or fit.link.a in wandering for fit in inward):
            wandering.add(member)
    held = [_kept_straight(link, knots_of) for link in outward]
    alone = {_identity(link) for link in tree.values() if link and not link.is_two_sided}
    program = Program(knots_of, held, [link for link in held if _identity(link) in alone])
    return Group(members, by_timebase(held), program, frozenset(wandering))


def _knots(inward: Sequence[PiecewiseFit], outer: Floats, knots_of: dict[str, Knots]) -> Knots:
    """Give a clock knots where its own links need them, and where its neighbours have them."""
    parts = [fit.knots for fit in inward]
    parts += [_inherited(fit.link, knots_of[fit.link.a]) for fit in inward]
    jumps = np.concatenate([np.c_[p.times[:-1], p.times[1:]][p.is_step] for p in parts])
    times = np.unique(np.concatenate([outer, jumps.ravel(), *(p.times[1:-1] for p in parts)]))
    steps = times[((times >= jumps[:, :1]) & (times < jumps[:, 1:])).any(axis=0)]
    link = inward[0].link
    # A few dozen offsets are enough for a rough base.
    base = knots_of[link.a].base + float(np.median(link.offsets[:: len(link) // 64 + 1]))
    return Knots(times, frozenset(steps.tolist()), max(p.max_drift for p in parts), base)


def _inherited(link: Link, parent: Knots) -> Knots:
    """Carry the knots of `link.a` over to `link.b`, where the link covers them."""
    inner = parent.times[1:-1]
    inner = inner[(inner > link.a_ns.min()) & (inner < link.a_ns.max())]
    if link.band and link.is_straight:
        carried = link.band.line.inverse()(inner)
    else:
        carried = np.interp(inner, np.sort(link.a_ns), np.sort(link.b_ns))
    steps = frozenset(carried[np.isin(inner, list(parent.steps))].tolist())
    times = np.union1d(ends(np.r_[link.b_ns, carried]) + np.array([-1, 1]), carried)
    return Knots(times, steps, parent.max_drift)


def _kept_straight(link: Link, knots_of: dict[str, Knots]) -> Link:
    """Hold two clocks that run straight against each other together at their knots too."""
    on_a, on_b = (knots_of[name].times[1:-1] for name in (link.a, link.b))
    if not (len(on_a) + len(on_b) and link.band and link.band.margin > 0):
        return link
    line, reach = link.band.line, 2 * link.band.margin
    times = np.r_[on_b, line.inverse()(on_a), link.b_ns.min(), link.b_ns.max()]
    times = times[(times >= link.b_ns.min()) & (times <= link.b_ns.max())]
    return Link.joined([link, Link.along("", link.a, link.b, line, reach, times)])


def _worst_conflict(state: SyncState, program: Program) -> Link | None:
    """Find and report the link that is most at odds with the others."""
    limit = _CONFLICT_NS + 2 * max(part.link.noise for part in program.parts)
    if not (worst := max(program.violated(limit), key=program.violation, default=None)):
        return None
    # Of a wall clock and another, it is the other whose relation to it has gone stale.
    pair = state.clocks[worst.link.b], state.clocks[worst.link.a]
    stale, other = (c.source for c in sorted(pair, key=lambda clock: clock.stated.kind == "wall"))
    ms = program.violation(worst) / 1e6
    state.log.report(CONFLICT, 1, stale, method=worst.link.method, other=other, ms=ms)
    return worst.link
