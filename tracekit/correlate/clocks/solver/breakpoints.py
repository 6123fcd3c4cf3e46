"""Finding where a clock steps or wanders, from a link that no straight line satisfies."""

from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array, Mask
from tracekit.columns.rows import changes, run_numbers
from tracekit.correlate.clocks.links import MAX_DRIFT, ROUNDING_NS, Floats, Link
from tracekit.correlate.clocks.solver.program import Knots, Program

# Chosen, at forty times what NTP can slew. An offset that changes faster has stepped.
_FASTEST_WANDER = 0.05
# Budget: each knot adds columns to the linear program, and a piece to `clocks`.
_MOST_KNOTS = 256
# Chosen. Conflicts with fewer constraints between them are one step.
_CALM_CONSTRAINTS = 6
# Chosen: the blocks in which a link's band is measured locally, and their fewest constraints.
_BLOCKS, _SMALLEST_BLOCK = 8, 12
# Chosen. A block has fewer prompt packets than its link, so its band is this much wider anyway.
_WIDER_BY_CHANCE = 1.25
# A segment needs some length to have a slope, even where all its evidence is one moment.
_SHORTEST_SEGMENT_NS = 1e6


@dataclass(frozen=True)
class PiecewiseFit:
    """The knots of `link.b` as seen from `link.a`, and the constraints that they can meet."""

    link: Link
    knots: Knots
    wanders: bool = False


def ends(times: Floats) -> Floats:
    """Return the knots of a clock that runs straight."""
    return np.array([times.min(), max(times.max(), times.min() + _SHORTEST_SEGMENT_NS)])


def fit_piecewise(link: Link) -> PiecewiseFit:
    if link.is_straight:
        return PiecewiseFit(link, Knots(ends(link.b_ns)))
    link = link.in_order()
    steps, kept = _steps(link)
    if not kept.is_two_sided:
        steps, kept = np.empty((0, 2)), link
    if kept.is_straight:
        # What looked like steps there and back were a few wrong pairs.
        return PiecewiseFit(kept, Knots(ends(kept.b_ns)))
    times = np.unique(np.r_[ends(kept.b_ns), steps.ravel()])
    knots = Knots(times, frozenset(steps[:, 0].tolist()), base=float(np.median(kept.offsets)))
    if not _solve(kept, knots).violated():
        return PiecewiseFit(kept, knots)
    return _wandering(kept, replace(knots, max_drift=_FASTEST_WANDER))


def hidden_wander(link: Link) -> float:
    """Estimate how far a clock that passes for straight may wander, given a link in order.

    Wander shows as a band that is narrower over the whole link than over its parts.
    """
    if link.band is None or not link.is_straight:
        return 0.0
    local = _local_margin(link, link.offsets - (link.band.line(link.b_ns) - link.b_ns), _BLOCKS)
    return max(local - _WIDER_BY_CHANCE * link.band.margin, 0.0)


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
        before, after = _past_repeated_times(link, *_edges_of_step(link, earlies, lates))
        is_kept[before + 1 : after] = False
        if before >= 0 and after < len(link) and link.b_ns[before] < link.b_ns[after]:
            steps.append(link.b_ns[[before, after]])
    return np.array(steps).reshape(-1, 2), link[is_kept]


def _contradict(link: Link, early: Array | int, late: Array | int) -> Mask:
    """Tell which pairs of constraints no wandering clock could both satisfy."""
    excess = (link.offsets[late] - link.offsets[early]) * np.where(link.a_first[late], 1, -1)
    wander = _FASTEST_WANDER * (link.b_ns[late] - link.b_ns[early])
    is_opposed = link.a_first[early] != link.a_first[late]
    return np.asarray(is_opposed & (excess > wander + 2 * ROUNDING_NS + 4 * link.noise))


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
    """Widen a step over the times that a clock shows twice when it is set back."""
    if before < 0 or after >= len(link) or link.offsets[after] <= link.offsets[before]:
        return before, after
    jump = link.offsets[after] - link.offsets[before]
    rows = np.arange(*link.b_ns.searchsorted([link.b_ns[before] - jump, link.b_ns[after] + jump]))
    is_late = link.offsets[rows] > link.offsets[before] + jump / 2
    before = int(rows[is_late].min(initial=before + 1)) - 1
    return before, int(rows[~is_late].max(initial=after - 1)) + 1


def _tightest_of_runs(link: Link) -> Array:
    """Of each run of constraints from the same side, pick the one that bounds most."""
    starts = changes(link.a_first)
    run, tightness = run_numbers(starts), np.where(link.a_first, link.offsets, -link.offsets)
    rows = np.flatnonzero(tightness == np.maximum.reduceat(tightness, np.flatnonzero(starts))[run])
    return rows[changes(run[rows])]


def _solve(link: Link, knots: Knots) -> Program:
    return Program({link.a: Knots(ends(link.a_ns)), link.b: knots}, [link])


def _wandering(link: Link, knots: Knots) -> PiecewiseFit:
    """Halve each segment whose constraints cannot be met, until all can."""
    program = _solve(link, knots)
    while len(knots.times) < _MOST_KNOTS:
        bounds = link.b_ns.searchsorted(knots.times).clip(max=len(link) - 1)
        middles = link.b_ns[(bounds[:-1] + bounds[1:]) // 2]
        violated = np.array(
            [part.segment for part in program.violated(by=1.0)],
            np.int64,
        )
        # A segment too short to halve is at odds with its neighbours, so they are halved instead.
        stuck = violated[middles[violated] <= knots.times[violated]]
        chosen = np.r_[violated, stuck - 1, stuck + 1].clip(0, len(middles) - 1)
        if len(times := np.union1d(knots.times, middles[chosen])) == len(knots.times):
            break
        program = _solve(link, knots := replace(knots, times=times))
    drifts = np.diff(program.place(link.b, knots.times)) / np.diff(knots.times) - 1
    steepest = float(np.abs(drifts[~knots.is_step]).max(initial=0))
    # Between knots the clock wanders too, as far as the constraints nearby let it.
    residuals = link.a_ns - program.place(link.b, link.b_ns)
    noise = 2 * _local_margin(link, residuals, _BLOCKS * len(drifts))
    knots = replace(knots, max_drift=max(MAX_DRIFT, 2 * steepest))
    return PiecewiseFit(replace(link, noise=max(link.noise, noise)), knots, wanders=True)


def local_bands(link: Link, residuals: Floats, blocks: int) -> tuple[Floats, Floats]:
    """Return the tightest residuals from below and above in each block that has both."""
    starts = np.arange(0, len(link), max(len(link) // blocks, _SMALLEST_BLOCK))
    low = np.maximum.reduceat(np.where(link.a_first, residuals, -np.inf), starts)
    high = np.minimum.reduceat(np.where(link.a_first, np.inf, residuals), starts)
    has_both = np.isfinite(high - low)
    return low[has_both], high[has_both]


def _local_margin(link: Link, residuals: Floats, blocks: int) -> float:
    low, high = local_bands(link, residuals, blocks)
    return max(float(np.median(high - low)), 0.0) / 2 if len(low) else 0.0
