"""Turning a fit of events between a vCPU's gaps into the constraints of a link."""

from dataclasses import replace

import numpy as np

from tracekit.correlate.clocks.fitting import Fit
from tracekit.correlate.clocks.gaps import Gaps, depths
from tracekit.correlate.clocks.links import Floats, Line, Link

# An event that is deeper in a gap than this is misplaced, and says nothing about the others.
_NEAR_MISS_NS = 250e3
# No event is left farther from when its vCPU ran than this share of the slack, if it can be helped.
_FARTHEST_SHARE = 0.6
_EVENTS_PER_BLOCK = 64
_MOST_BLOCKS = 16


def link_of_fit(trace: str, clock: str, gaps: Gaps, fit: Fit, slack: float) -> Link:
    """Hold each event between the gaps round it, which have been shrunk by `slack`."""
    placed = fit.line(fit.events.times)
    after, room = gaps.locate(placed, fit.events.lanes)
    missed_by = depths(room)
    # An event may really belong on the other side of a gap that is shorter than our doubt.
    beside = np.array([after - 1, after]).clip(1, len(gaps))
    is_firm = gaps.ends[beside] - gaps.starts[beside] + slack > fit.box.reach
    is_firm &= gaps.covers(placed + room) & (missed_by <= slack / 2)
    if slack:
        outward = np.array([[-slack], [slack]])
        room = np.where(is_firm, room - outward, 2 * outward).clip(-2 * slack, 2 * slack)
        return _straying_link(trace, clock, fit.line, fit.events.times, room, slack)
    # The few events that miss by a little show how exact the rest are.
    near = missed_by[(missed_by > 0) & (missed_by < _NEAR_MISS_NS)]
    starts, ends = placed + room
    link = Link.within("containment", trace, clock, starts, ends, fit.events.times)
    return replace(link[is_firm.ravel()], noise=float(np.median(near)) if len(near) else 0.0)


def _straying_link(
    trace: str, clock: str, line: Line, times: Floats, room: Floats, slack: float
) -> Link:
    """Follow the shift that suits each block of events, given how far each may move either way.

    Neighbours that ran on different physical CPUs disagree, and that is the link's noise.
    """
    count = int(np.clip(len(times) // _EVENTS_PER_BLOCK, 1, _MOST_BLOCKS))
    blocks = np.array_split(np.arange(len(times)), count)
    low = np.array([np.quantile(room[0, block], [0.9, 1]) for block in blocks])
    high = np.array([np.quantile(room[1, block], [0.1, 0]) for block in blocks])
    # Most events of a block decide, but none is left far from when its vCPU ran.
    extremes = (low[:, 1] + high[:, 1]) / 2
    leeway = (_FARTHEST_SHARE * slack - (low[:, 1] - extremes)).clip(min=0)
    shifts = ((low[:, 0] + high[:, 0]) / 2).clip(extremes - leeway, extremes + leeway)
    outside = np.maximum(low[:, 1] - shifts, shifts - high[:, 1]).clip(min=0)
    reach = np.maximum((high[:, 0] - low[:, 0]) / 2, np.quantile(outside, 0.9) / 4)
    # The first and last blocks also speak for the time out to their ends.
    middles = np.r_[times[0], [times[block].mean() for block in blocks], times[-1]]
    placed, reach = line(middles) + np.pad(shifts, 1, "edge"), np.pad(reach, 1, "edge")
    link = Link.within("containment", trace, clock, placed - reach, placed + reach, middles)
    return replace(link, noise=float(outside.max()))
