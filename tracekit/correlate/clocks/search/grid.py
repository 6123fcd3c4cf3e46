"""From a rough line to the one that leaves the fewest events in gaps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.correlate.clocks.links import MAX_DRIFT, ROUNDING_NS, Floats, Line, Link
from tracekit.correlate.clocks.search.gaps import Events, Gaps, depths

# Budget: a grid of cells is counted for a sample of the events, at each of a few zooms.
_OFFSET_CELLS, _DRIFT_CELLS, _MOST_ZOOMS = 48, 13, 4
_EVENTS_WHILE_GROWING, _EVENTS_AT_FULL_SPAN = 400, 1500
# A grid narrows the drift to a few of its 13 cells, so the events' span may grow by this factor.
_GROWTH = 4
# Chosen. A fit with no more than this share of misses is close enough for an exact line to help.
_POLISHED_SHARE = 0.01
# Budget: the windows in which a fit is followed, on either side.
_FOLLOWED_WINDOWS = 64
# Chosen. Between one window and the next, a clock that wanders may change its rate by this much.
_WANDER = 30e-6


@dataclass(frozen=True)
class Region:
    """The lines within `offset_range` ns of `line` at its pivot, and `drift_range` of its drift."""

    line: Line
    offset_range: float
    drift_range: float


@dataclass(frozen=True)
class Fit:
    """A line, with the `events` that the gaps cover. By chance, `expected` would be misses."""

    region: Region
    events: Events
    misses: int
    expected: float
    # How many different stretches between gaps hold an event.
    openings: int

    @property
    def line(self) -> Line:
        return self.region.line

    @property
    def miss_ratio(self) -> float:
        """Its misses against those expected: 0 is perfect, and 1 is no better than chance."""
        return self.misses / self.expected if self.expected else 1.0

    @property
    def duration(self) -> float:
        return float(np.ptp(self.events.times)) if len(self.events) else 0.0

    @property
    def weight(self) -> float:
        """How many independent misses it avoids. A burst of events counts once."""
        return self.openings * self.expected / max(len(self.events), 1)


def refine(events: Events, gaps: Gaps, region: Region, radius: float, give_up: float) -> Fit:
    """Narrow `region`, first on the events within `radius` of its pivot and then on ever more.

    A region whose best line has a miss ratio above `give_up` is not worth finishing.
    """
    pivot = region.line.pivot
    while radius < max(pivot - events.times[0], events.times[-1] - pivot):
        near = events.between(pivot - radius, pivot + radius).at_most(_EVENTS_WHILE_GROWING)
        region = _narrow(near, gaps, region)[0]
        radius *= _GROWTH
    some = events.at_most(_EVENTS_AT_FULL_SPAN)
    for _ in range(_MOST_ZOOMS):
        wide, (region, best, misses) = region, _narrow(some, gaps, region)
        if misses > give_up * len(some):
            return judge(events, gaps, replace(region, line=best))
        zooms = region.offset_range / wide.offset_range, region.drift_range / wide.drift_range
        if wide.offset_range < ROUNDING_NS or min(zooms) > 1 / 2:
            break
    return _polish(judge(events, gaps, replace(region, line=best)), gaps)


def _polish(fit: Fit, gaps: Gaps) -> Fit:
    """Fit an exact line, to free the few events that a grid and a sample leave just inside gaps."""
    if not 0 < fit.misses <= _POLISHED_SHARE * len(fit.events):
        return fit
    times, placed = fit.events.times, fit.line(fit.events.times)
    room = gaps.locate(placed, fit.events.keys)[1]
    reach = fit.region.offset_range + fit.region.drift_range * float(np.ptp(times)) / 2
    near = np.abs(depths(room)) < reach
    bounds = (placed + room.clip(-2 * reach, 2 * reach))[:, near]
    band = Link.within("", "", "", bounds[0], bounds[1], times[near]).band
    if band is None:
        return fit
    polished = judge(fit.events, gaps, replace(fit.region, line=band.line.about(fit.line.pivot)))
    return polished if polished.misses < fit.misses else fit


def judge(events: Events, gaps: Gaps, region: Region) -> Fit:
    events = events[gaps.covers(region.line(events.times))]
    after, room = gaps.locate(region.line(events.times), events.keys)
    missed = depths(room) > 0
    expected = float(gaps.shares(events.keys).sum())
    openings = int(np.count_nonzero(np.diff(np.sort(after[~missed]), prepend=-1)))
    return Fit(region, events, int(missed.sum()), expected, openings)


def follow(events: Events, gaps: Gaps, fit: Fit, worst_ratio: float) -> Iterator[Fit]:
    """Yield `fit`, then carry it over the other events, window by window, wherever it holds."""
    yield fit
    start, end = fit.events.times[[0, -1]].tolist()
    later = events[events.times.searchsorted(end, "right") :]
    earlier = events[: events.times.searchsorted(start)]
    width = max(end - start, (gaps.last - gaps.first) / _FOLLOWED_WINDOWS, 1.0)
    for rest, edge, sign in ((later, end, 1), (earlier, start, -1)):
        region, pivot = fit.region, edge
        for number in range(_FOLLOWED_WINDOWS + 1):
            near, far = edge + sign * number * width, edge + sign * (number + 1) * width
            window = rest.between(min(near, far), max(near, far))
            if not gaps.covers(region.line(window.times)).any():
                continue
            drift_range = region.drift_range + _WANDER
            reach = (
                region.offset_range + region.drift_range * width + drift_range * abs(near - pivot)
            )
            found = refine(
                window, gaps, Region(region.line.about(near), reach, drift_range), width / 16, 1.0
            )
            if found.miss_ratio <= worst_ratio:
                region, pivot = found.region, far
                yield found


def _narrow(events: Events, gaps: Gaps, region: Region) -> tuple[Region, Line, int]:
    """Count the misses in each cell of a grid over `region`.

    Return the region round the cells that are as good as the best, the best line and its misses.
    """
    events = events[gaps.covers(region.line(events.times))]
    if not len(events):
        return region, region.line, 0
    offsets = np.linspace(-region.offset_range, region.offset_range, _OFFSET_CELLS)
    drifts = np.linspace(-region.drift_range, region.drift_range, _DRIFT_CELLS)
    misses = _count_misses(events, gaps, region, drifts)
    fewest = int(misses.min())
    rows, columns = np.nonzero(misses <= fewest + np.sqrt(fewest))
    offset, reach = _extent(offsets, columns)
    drift, drift_range = _extent(drifts, rows)
    rows, columns = np.nonzero(misses == fewest)
    central = np.hypot(rows - rows.mean(), columns - columns.mean()).argmin()

    def moved(offset: float, drift: float) -> Line:
        return Line(region.line.pivot, region.line.offset + offset, region.line.drift + drift)

    best = moved(float(offsets[columns[central]]), float(drifts[rows[central]]))
    return Region(moved(offset, drift), reach, min(drift_range, MAX_DRIFT)), best, fewest


def _extent(grid: Floats, chosen: Array) -> tuple[float, float]:
    """Return the middle of the chosen cells and their reach. At an edge, more may lie beyond."""
    low, high, step = int(chosen.min()), int(chosen.max()), grid[1] - grid[0]
    start = grid[low] - (grid[-1] / 2 if low == 0 else step)
    end = grid[high] + (grid[-1] / 2 if high == len(grid) - 1 else step)
    return float(start + end) / 2, float(end - start) / 2


def _count_misses(events: Events, gaps: Gaps, region: Region, drifts: Floats) -> Array:
    """Count, for each cell, the events that every line of that cell puts in a gap."""
    positions = gaps.positions(region.line(events.times), events.keys)
    levers = events.times - region.line.pivot
    reaches = np.minimum(
        region.offset_range + region.drift_range * np.abs(levers), gaps.last - gaps.first
    )
    firsts = gaps.ends.searchsorted(positions - reaches)
    counts = (gaps.starts.searchsorted(positions + reaches) - firsts).clip(0, _OFFSET_CELLS)
    event = np.repeat(np.arange(len(events)), counts)
    gap = np.arange(len(event)) + (firsts + counts - counts.cumsum())[event]
    cell = 2 * region.offset_range / (_OFFSET_CELLS - 1)
    blur = (cell + (drifts[1] - drifts[0]) * np.abs(levers[event])) / 2
    shifts = (positions[event] - region.offset_range + drifts[:, None] * levers[event]) / cell
    enter = np.ceil((gaps.starts[gap] + blur) / cell - shifts).clip(0, _OFFSET_CELLS)
    leave = np.ceil((gaps.ends[gap] - blur) / cell - shifts).clip(enter, _OFFSET_CELLS)
    rows, size = np.arange(_DRIFT_CELLS)[:, None] * (_OFFSET_CELLS + 1), _OFFSET_CELLS + 1
    entered, left = (
        np.bincount((cells + rows).astype(np.int64).ravel(), minlength=_DRIFT_CELLS * size)
        for cells in (enter, leave)
    )
    misses: Array = (entered - left).reshape(_DRIFT_CELLS, size).cumsum(axis=1)[:, :-1]
    return misses
