"""Cutting a solved clock into the linear pieces of the `clocks` table."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tracekit.correlate.clocks.case import Clock
from tracekit.correlate.clocks.groups import Group
from tracekit.correlate.clocks.program import Program

# Beyond its evidence a clock gets a piece of its own if the error there is this much larger.
_TAIL_ERROR_RATIO = 2.0
_TAIL_ERROR_NS = 250e3


@dataclass(frozen=True)
class Span:
    """A piece relative to its group: `start` is in ns after the first record of the root."""

    raw_from: int
    raw_to: int
    start: float
    ns_per_tick: float
    error: float
    # By how much the clock jumps forward within this piece.
    step: float = 0.0


def spans_of(clock: Clock, timebase: str, start: float, group: Group) -> list[Span]:
    """`start` is where the clock's first record lies on its timebase."""
    tick = clock.stated.ns_per_tick
    if group.program is None or timebase == group.members[0]:
        return [Span(clock.raw_first, clock.raw_last, start, tick, 0.0)]
    program, shape = group.program, group.program.shapes[timebase]
    ticks = _cuts(program, timebase, start, clock)
    times = start + np.array(ticks) * tick
    if len(ticks) == 1:
        ticks, times = ticks * 2, np.r_[times, times + 1e9]
    placed = program.place(timebase, times)
    errors = [program.error(timebase, start + elapsed * tick) for elapsed in ticks]
    segments = shape.segments((times[:-1] + times[1:]) / 2)
    spans = []
    for index, (first, last) in enumerate(pairwise(ticks)):
        stated, taken = times[index + 1] - times[index], placed[index + 1] - placed[index]
        step = stated - taken if shape.knots[segments[index]] in shape.steps else 0.0
        error = max(errors[index : index + 2]) + min(abs(step), abs(taken))
        is_last = index == len(ticks) - 2
        raw = clock.raw_first + first, clock.raw_first + last - (not is_last)
        # Time runs backwards only where the root's own clock was set back.
        spans.append(Span(*raw, placed[index], max(taken / stated, 1e-9) * tick, error, step))
    return spans


def _cuts(program: Program, timebase: str, start: float, clock: Clock) -> list[int]:
    """List the ticks since the clock's first record at which pieces start, and the last."""
    knots = program.shapes[timebase].knots
    cuts = knots[1:-1].tolist()
    for knot, edge in ((knots[0], start), (knots[-1], start + clock.span)):
        if start < knot < start + clock.span:
            limit = max(_TAIL_ERROR_RATIO * program.error(timebase, knot), _TAIL_ERROR_NS)
            cuts += [knot] if program.error(timebase, edge) > limit else []
    length = clock.raw_last - clock.raw_first
    ticks = {round((cut - start) / clock.stated.ns_per_tick) for cut in cuts}
    return sorted({0, length} | {cut for cut in ticks if 0 < cut < length})
