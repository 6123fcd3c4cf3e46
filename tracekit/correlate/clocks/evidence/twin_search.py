"""Finding the lines that put packets just before tracepoints of their lengths."""

from dataclasses import replace

import numpy as np

from tracekit.correlate.clocks.case import Hint
from tracekit.correlate.clocks.fitting import Fit, follow
from tracekit.correlate.clocks.gaps import ANY_LANE, Events, Gaps, complement, depths
from tracekit.correlate.clocks.searching import Standard, confirm, search

# On a busy machine, a third or more of the twins come too late to be found.
_STANDARD = Standard(worst_ratio=0.45, lead=1.3)
_LEAST_TWIN_SHARE = 0.35
_FEWEST_LEFT_OVER = 24


def find_twins(packets: Events, traced: Events, window: float, stated: Hint | None) -> list[Fit]:
    """List the fits of one course of the clock, in order. A twin lags by at most `window`."""
    gaps = _gaps(traced, window)
    fit = _as_stated(packets, gaps, stated) if stated else None
    if fit is None:
        verdict = search(packets, gaps, _STANDARD)
        fit = None if verdict.rivals else verdict.fit
    fits = follow(packets, gaps, fit, _STANDARD.worst_ratio) if fit else ()
    return sorted(fits, key=lambda fit: fit.events.times[0])


def across_steps(fits: list[Fit], packets: Events, traced: Events, window: float) -> list[Fit]:
    """Packets and tracepoints that are left over at the same end may be twins beyond a step."""
    gaps = _gaps(traced, window)
    start, end = _held_span(fits[0], gaps)[0], _held_span(fits[-1], gaps)[1]
    first, last = fits[0].line.at(start), fits[-1].line.at(end)
    beyond = []
    for unpaired, spare in (
        (packets.between(-np.inf, start - window), traced.between(-np.inf, first - window)),
        (packets.between(end + window, np.inf), traced.between(last + window, np.inf)),
    ):
        alike = unpaired[np.isin(unpaired.lanes, spare.lanes)]
        is_ample = min(len(alike), len(spare)) >= _FEWEST_LEFT_OVER
        if is_ample and (more := find_twins(alike, spare, window, None)):
            beyond += across_steps(more, alike, spare, window)
    if not beyond:
        return fits
    held = (replace(fit, events=fit.events.between(start, end)) for fit in fits)
    return [*(fit for fit in held if len(fit.events)), *beyond]


def _as_stated(packets: Events, gaps: Gaps, stated: Hint) -> Fit | None:
    """If the wall clock was stepped, what the captures state holds at one end only."""
    third = len(packets) // 3
    parts = packets, packets[:third], packets[len(packets) - third :]
    return next(filter(None, (confirm(part, gaps, stated, _STANDARD) for part in parts)), None)


def _held_span(fit: Fit, gaps: Gaps) -> tuple[float, float]:
    """Find the run of packets in which twins are common. Outside it they are chance."""
    times = fit.events.times
    has_twin = depths(gaps.locate(fit.line(times), fit.events.lanes)[1]) <= 0
    scores = np.r_[0, np.cumsum(has_twin - _LEAST_TWIN_SHARE)]
    end = max(int((scores - np.minimum.accumulate(scores)).argmax()), 1)
    return float(times[scores[:end].argmin()]), float(times[end - 1])


def _gaps(traced: Events, window: float) -> Gaps:
    """A packet cannot lie anywhere but just before a tracepoint of its length."""
    order = np.argsort(traced.lanes, kind="stable")
    names, firsts = np.unique(traced.lanes[order], return_index=True)
    by_lane = dict(zip(names.tolist(), np.split(traced.times[order], firsts[1:]), strict=True))
    first, last = float(traced.times[0] - window), float(traced.times[-1] + window)
    gaps = {
        lane: complement(some - window, some, first, last)
        for lane, some in (by_lane | {ANY_LANE: traced.times}).items()
    }
    return Gaps(gaps, first, last)
