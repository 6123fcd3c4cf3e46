"""From a rough line to the one that leaves the fewest events in gaps."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.correlate.clocks.gaps import Events, Gaps, depths
from tracekit.correlate.clocks.links import MAX_DRIFT, Floats, Line, Link

_OFFSET_CELLS = 48
_DRIFT_CELLS = 13
_GROWTH = 4
_EVENTS_WHILE_GROWING = 400
_EVENTS_AT_FULL_SPAN = 1500
_MOST_ZOOMS = 4
_FINE_ENOUGH_NS = 1000.0
_POLISHED_SHARE = 0.01
_FOLLOWED_WINDOWS = 64
# Between one window and the next, a clock that wanders may change its rate by this much.
_WANDER = 30e-6


@dataclass(frozen=True)
class Box:
    """The lines within `reach` ns of `line` at its pivot, and within `tilt` of its drift."""

    line: Line
    reach: float
    tilt: float


@dataclass(frozen=True)
class Fit:
    """`events` are those that the gaps cover; `expected` of them would be misses by chance."""

    box: Box
    events: Events
    misses: int
    expected: float
    # How many different stretches between gaps hold an event.
    openings: int

    @property
    def line(self) -> Line:
        return self.box.line

    @property
    def miss_ratio(self) -> float:
        """0 is perfect, and 1 is no better than chance."""
        return self.misses / self.expected if self.expected else 1.0

    @property
    def span(self) -> float:
        return float(np.ptp(self.events.times)) if len(self.events) else 0.0

    @property
    def weight(self) -> float:
        """How many independent misses it avoids. A burst of events counts once."""
        return self.openings * self.expected / max(len(self.events), 1)


def refine(events: Events, gaps: Gaps, box: Box, radius: float, give_up: float) -> Fit:
    """Narrow `box`, first on the events within `radius` of its pivot and then on ever more.

    A box whose best line has a miss ratio above `give_up` is not worth finishing.
    """
    pivot = box.line.pivot
    while radius < max(pivot - events.times[0], events.times[-1] - pivot):
        near = events.between(pivot - radius, pivot + radius).at_most(_EVENTS_WHILE_GROWING)
        box = _narrow(near, gaps, box)[0]
        radius *= _GROWTH
    some = events.at_most(_EVENTS_AT_FULL_SPAN)
    for _ in range(_MOST_ZOOMS):
        wide, (box, best, misses) = box, _narrow(some, gaps, box)
        if misses > give_up * len(some):
            return _judge(events, gaps, replace(box, line=best))
        if wide.reach < _FINE_ENOUGH_NS or (
            box.reach > wide.reach / 2 and box.tilt > wide.tilt / 2
        ):
            break
    return _polish(_judge(events, gaps, replace(box, line=best)), gaps)


def _polish(fit: Fit, gaps: Gaps) -> Fit:
    """A grid and a sample leave a few events just inside gaps, which an exact line may free."""
    if not 0 < fit.misses <= _POLISHED_SHARE * len(fit.events):
        return fit
    times, placed = fit.events.times, fit.line(fit.events.times)
    room = gaps.locate(placed, fit.events.lanes)[1]
    reach = fit.box.reach + fit.box.tilt * float(np.ptp(times)) / 2
    near = np.abs(depths(room)) < reach
    bounds = (placed + room.clip(-2 * reach, 2 * reach))[:, near]
    band = Link.within("", "", "", bounds[0], bounds[1], times[near]).band
    if band is None:
        return fit
    polished = _judge(fit.events, gaps, replace(fit.box, line=band.line.about(fit.line.pivot)))
    return polished if polished.misses < fit.misses else fit


def _judge(events: Events, gaps: Gaps, box: Box) -> Fit:
    events = events[gaps.covers(box.line(events.times))]
    after, room = gaps.locate(box.line(events.times), events.lanes)
    missed = depths(room) > 0
    expected = float(gaps.shares(events.lanes).sum())
    openings = int(np.count_nonzero(np.diff(np.sort(after[~missed]), prepend=-1)))
    return Fit(box, events, int(missed.sum()), expected, openings)


def follow(events: Events, gaps: Gaps, fit: Fit, worst_ratio: float) -> Iterator[Fit]:
    """Yield `fit`, then carry it over the other events, window by window, wherever it holds."""
    yield fit
    start, end = fit.events.times[[0, -1]].tolist()
    later = events[events.times.searchsorted(end, "right") :]
    earlier = events[: events.times.searchsorted(start)]
    width = max(end - start, (gaps.last - gaps.first) / _FOLLOWED_WINDOWS, 1.0)
    for rest, edge, sign in ((later, end, 1), (earlier, start, -1)):
        box, pivot = fit.box, edge
        for number in range(_FOLLOWED_WINDOWS + 1):
            near, far = edge + sign * number * width, edge + sign * (number + 1) * width
            window = rest.between(min(near, far), max(near, far))
            if not gaps.covers(box.line(window.times)).any():
                continue
            tilt = box.tilt + _WANDER
            reach = box.reach + box.tilt * width + tilt * abs(near - pivot)
            found = refine(window, gaps, Box(box.line.about(near), reach, tilt), width / 16, 1.0)
            if found.miss_ratio <= worst_ratio:
                box, pivot = found.box, far
                yield found


def _narrow(events: Events, gaps: Gaps, box: Box) -> tuple[Box, Line, int]:
    """Count the misses in each cell of a grid over `box`.

    Return the box round the cells that are as good as the best, the best line and its misses.
    """
    events = events[gaps.covers(box.line(events.times))]
    if not len(events):
        return box, box.line, 0
    offsets = np.linspace(-box.reach, box.reach, _OFFSET_CELLS)
    drifts = np.linspace(-box.tilt, box.tilt, _DRIFT_CELLS)
    misses = _count_misses(events, gaps, box, drifts)
    fewest = int(misses.min())
    rows, columns = np.nonzero(misses <= fewest + np.sqrt(fewest))
    offset, reach = _extent(offsets, columns)
    drift, tilt = _extent(drifts, rows)
    rows, columns = np.nonzero(misses == fewest)
    central = np.hypot(rows - rows.mean(), columns - columns.mean()).argmin()

    def moved(offset: float, drift: float) -> Line:
        return Line(box.line.pivot, box.line.offset + offset, box.line.drift + drift)

    best = moved(float(offsets[columns[central]]), float(drifts[rows[central]]))
    return Box(moved(offset, drift), reach, min(tilt, MAX_DRIFT)), best, fewest


def _extent(grid: Floats, chosen: Array) -> tuple[float, float]:
    """Return the middle of the chosen cells and their reach. At an edge, more may lie beyond."""
    low, high, step = int(chosen.min()), int(chosen.max()), grid[1] - grid[0]
    start = grid[low] - (grid[-1] / 2 if low == 0 else step)
    end = grid[high] + (grid[-1] / 2 if high == len(grid) - 1 else step)
    return float(start + end) / 2, float(end - start) / 2


def _count_misses(events: Events, gaps: Gaps, box: Box, drifts: Floats) -> Array:
    """An event counts against a cell only if every line of that cell puts it in a gap."""
    positions = gaps.positions(box.line(events.times), events.lanes)
    levers = events.times - box.line.pivot
    reaches = np.minimum(box.reach + box.tilt * np.abs(levers), gaps.last - gaps.first)
    firsts = gaps.ends.searchsorted(positions - reaches)
    counts = (gaps.starts.searchsorted(positions + reaches) - firsts).clip(0, _OFFSET_CELLS)
    event = np.repeat(np.arange(len(events)), counts)
    gap = np.arange(len(event)) + (firsts + counts - counts.cumsum())[event]
    cell = 2 * box.reach / (_OFFSET_CELLS - 1)
    blur = (cell + (drifts[1] - drifts[0]) * np.abs(levers[event])) / 2
    shifts = (positions[event] - box.reach + drifts[:, None] * levers[event]) / cell
    enter = np.ceil((gaps.starts[gap] + blur) / cell - shifts).clip(0, _OFFSET_CELLS)
    leave = np.ceil((gaps.ends[gap] - blur) / cell - shifts).clip(enter, _OFFSET_CELLS)
    rows, size = np.arange(_DRIFT_CELLS)[:, None] * (_OFFSET_CELLS + 1), _OFFSET_CELLS + 1
    entered, left = (
        np.bincount((cells + rows).astype(np.int64).ravel(), minlength=_DRIFT_CELLS * size)
        for cells in (enter, leave)
    )
    misses: Array = (entered - left).reshape(_DRIFT_CELLS, size).cumsum(axis=1)[:, :-1]
    return misses
