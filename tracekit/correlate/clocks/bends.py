"""Finding where a clock steps or wanders, from a link that no straight line satisfies."""

from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array, Mask
from tracekit.correlate.clocks.links import MAX_DRIFT, ROUNDING_NS, Floats, Link
from tracekit.correlate.clocks.program import Program, Shape

# An offset that changes faster than this has stepped.
_FASTEST_WANDER = 0.05
_MOST_KNOTS = 256
# Conflicts with fewer constraints between them are one step.
_CALM_CONSTRAINTS = 6
_BLOCKS = 8
_SMALLEST_BLOCK = 12
_SHORTEST_SPAN_NS = 1e6


@dataclass(frozen=True)
class Bends:
    """The shape of `link.other` as seen from `link.one`, and the constraints that it can meet."""

    link: Link
    shape: Shape
    wanders: bool = False


def ends(times: Floats) -> Floats:
    """The knots of a clock that runs straight."""
    return np.array([times.min(), max(times.max(), times.min() + _SHORTEST_SPAN_NS)])


def find_bends(link: Link) -> Bends:
    if link.is_straight:
        return Bends(link, Shape(ends(link.y)))
    link = link.in_order()
    steps, kept = _steps(link)
    if not kept.is_two_sided:
        steps, kept = np.empty((0, 2)), link
    if kept.is_straight:
        # What looked like steps there and back were a few wrong pairs.
        return Bends(kept, Shape(ends(kept.y)))
    knots = np.unique(np.r_[ends(kept.y), steps.ravel()])
    base = float(np.median(kept.offsets))
    shape = Shape(knots, frozenset(steps[:, 0].tolist()), base=base)
    if not _breached(_solve(kept, shape)):
        return Bends(kept, shape)
    return _wandering(kept, replace(shape, max_drift=_FASTEST_WANDER))


def unevenness(link: Link) -> float:
    """Estimate how far a clock that passes for straight may wander, given a link in order.

    Wander shows as a band that is narrower over the whole link than over its parts.
    """
    if link.band is None or not link.is_straight:
        return 0.0
    local = _local_margin(link, link.offsets - (link.band.line(link.y) - link.y), _BLOCKS)
    return max(local - 1.25 * link.band.margin, 0.0)


def _steps(link: Link) -> tuple[Floats, Link]:
    """Return the times between which the clock jumps, and the constraints outside them."""
    tightest = _tightest_of_runs(link)
    # A run that straddles a step may hide it from its neighbour, but not from the next but one.
    pairs = np.concatenate([[tightest[:-apart], tightest[apart:]] for apart in (1, 3)], axis=1)
    early, late = np.sort(pairs[:, _contradict(link, *pairs)], axis=1)
    cuts = np.flatnonzero(early[1:] - late[:-1] > _CALM_CONSTRAINTS) + 1
    steps, is_kept = [], np.ones(len(link), np.bool_)
    if not len(early) or len(cuts) >= _MOST_KNOTS:
        return np.empty((0, 2)), link
    for earlies, lates in zip(np.split(early, cuts), np.split(late, cuts), strict=True):
        before, after = _edges_of_step(link, earlies, lates)
        before, after = _past_repeated_times(link, before, after)
        is_kept[before + 1 : after] = False
        if before >= 0 and after < len(link) and link.y[before] < link.y[after]:
            steps.append(link.y[[before, after]])
    return np.array(steps).reshape(-1, 2), link[is_kept]


def _contradict(link: Link, early: Array | int, late: Array | int) -> Mask:
    """Tell which pairs of constraints no wandering clock could both satisfy."""
    excess = (link.offsets[late] - link.offsets[early]) * np.where(link.one_first[late], 1, -1)
    limit = _FASTEST_WANDER * (link.y[late] - link.y[early]) + 2 * ROUNDING_NS + 4 * link.noise
    contradict: Mask = (link.one_first[early] != link.one_first[late]) & (excess > limit)
    return contradict


def _edges_of_step(link: Link, early: Array, late: Array) -> tuple[int, int]:
    """Find the last constraint that is surely before a step, and the first surely after it."""
    before, after = int(early[-1]), int(late[0])
    if before >= after:
        # Both sides are mixed here: the clock was set back, or a pair is wrong.
        return int(early[0]) - 1, int(late[-1]) + 1
    between = np.arange(before, after)
    before = int(between[_contradict(link, between, after)].max(initial=before))
    between = np.arange(before + 1, after + 1)
    return before, int(between[_contradict(link, before, between)].min(initial=after))


def _past_repeated_times(link: Link, before: int, after: int) -> tuple[int, int]:
    """A clock that is set back shows times twice. Widen its step over those from the far side."""
    if before < 0 or after >= len(link) or link.offsets[after] <= link.offsets[before]:
        return before, after
    offsets, jump = link.offsets, link.offsets[after] - link.offsets[before]
    first, end = link.y.searchsorted([link.y[before] - jump, link.y[after] + jump])
    rows = np.arange(first, end)
    is_late = offsets[rows] > offsets[before] + jump / 2
    before = int(rows[is_late].min(initial=before + 1)) - 1
    return before, int(rows[~is_late].max(initial=after - 1)) + 1


def _tightest_of_runs(link: Link) -> Array:
    """Of each run of constraints from the same side, pick the one that bounds most."""
    starts = np.flatnonzero(np.diff(link.one_first, prepend=~link.one_first[0]))
    run = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(link)))
    tightness = np.where(link.one_first, link.offsets, -link.offsets)
    rows = np.flatnonzero(tightness == np.maximum.reduceat(tightness, starts)[run])
    return rows[np.diff(run[rows], prepend=-1) > 0]


def _solve(link: Link, shape: Shape) -> Program:
    return Program({link.one: Shape(ends(link.x)), link.other: shape}, [link])


def _breached(program: Program) -> list[int]:
    return [segment for _, segment, breach in program.breaches() if breach > ROUNDING_NS]


def _wandering(link: Link, shape: Shape) -> Bends:
    """Halve each segment whose constraints cannot be met, until all can."""
    program = _solve(link, shape)
    while len(shape.knots) < _MOST_KNOTS:
        bounds = link.y.searchsorted(shape.knots).clip(max=len(link) - 1)
        # A segment too short to halve is at odds with its neighbours, so they are halved instead.
        breached = np.array(_breached(program), np.int64)
        stuck = breached[
            link.y[(bounds[breached] + bounds[breached + 1]) // 2] <= shape.knots[breached]
        ]
        chosen = np.r_[breached, stuck - 1, stuck + 1].clip(0, len(bounds) - 2)
        middles = link.y[(bounds[chosen] + bounds[chosen + 1]) // 2]
        knots = np.unique(np.r_[shape.knots, middles])
        if len(knots) == len(shape.knots):
            break
        shape = replace(shape, knots=knots)
        program = _solve(link, shape)
    drifts = np.diff(program.place(link.other, shape.knots)) / np.diff(shape.knots) - 1
    steepest = np.abs(drifts[~np.isin(shape.knots[:-1], list(shape.steps))]).max(initial=0)
    # Between knots the clock wanders too, as far as the constraints nearby let it.
    residuals = link.x - program.place(link.other, link.y)
    noise = 2 * _local_margin(link, residuals, _BLOCKS * len(drifts))
    shape = replace(shape, max_drift=max(MAX_DRIFT, 2 * float(steepest)))
    return Bends(replace(link, noise=max(link.noise, noise)), shape, wanders=True)


def local_bands(link: Link, residuals: Floats, blocks: int) -> tuple[Floats, Floats]:
    """Return the tightest residuals from below and above in each block that has both."""
    starts = np.arange(0, len(link), max(len(link) // blocks, _SMALLEST_BLOCK))
    low = np.maximum.reduceat(np.where(link.one_first, residuals, -np.inf), starts)
    high = np.minimum.reduceat(np.where(link.one_first, np.inf, residuals), starts)
    has_both = np.isfinite(high - low)
    return low[has_both], high[has_both]


def _local_margin(link: Link, residuals: Floats, blocks: int) -> float:
    low, high = local_bands(link, residuals, blocks)
    return max(float(np.median(high - low)), 0.0) / 2 if len(low) else 0.0
