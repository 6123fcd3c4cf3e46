"""Cutting a solved clock into the linear pieces of the `clocks` table."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from tracekit.correlate.clocks.solver.groups import Group
from tracekit.correlate.clocks.solver.program import Program
from tracekit.correlate.clocks.state import Clock

# Chosen. Beyond its evidence a clock gets another piece if the error there is this much larger.
_TAIL_ERROR_RATIO, _TAIL_ERROR_NS = 2.0, 250e3
# Chosen. A bound that grows less than this beyond the evidence is not worth narrowing.
_TIGHT_RATIO = 1.3


@dataclass(frozen=True)
class Piece:
    """A piece relative to its group: `start` is in ns after the first record of the root."""

    raw_from: int
    raw_to: int
    start: float
    ns_per_tick: float
    error: float
    # By how much the clock jumps forward within this piece.
    step: float = 0.0
    first_frame: int = 0


def pieces_of(clock: Clock, timebase: str, start: float, group: Group) -> list[Piece]:
    """Cut a clock into pieces. `start` is where its first record lies on its timebase."""
    tick = clock.stated.ns_per_tick
    if group.program is None or timebase == group.members[0]:
        return [Piece(clock.raw_first, clock.raw_last, start, tick, 0.0)]
    solved = _SolvedClock(group, group.program, timebase)
    length = clock.raw_last - clock.raw_first
    cuts = {round((cut - start) / tick) for cut in solved.cuts(start, start + clock.duration)}
    edges = [0, *sorted(cut for cut in cuts if 0 < cut < length), length]
    errors = {edge: solved.error(start + edge * tick) for edge in edges}
    pieces = []
    for first, last in pairwise(edges):
        begin, end = start + first * tick, start + max(last, first + 1) * tick
        left, right = solved.place(begin), solved.place(end)
        step = end - begin - (right - left) if solved.is_stepping((begin + end) / 2) else 0.0
        error = max(errors[first], errors[last]) + min(abs(step), abs(right - left))
        raw = clock.raw_first + first, clock.raw_first + last - (last < length)
        piece = Piece(*raw, left, (right - left) / (end - begin) * tick, error, step)
        pieces += [piece] if right > left else _torn(piece, tick, right)
    return pieces


def split_at_set_back(clock: Clock, pieces: list[Piece]) -> list[Piece]:
    """Give the pieces after a set-back their stated raw times again, and their first frame."""
    if not clock.set_back:
        return pieces
    frame, last, ns = clock.set_back
    early = [
        p if p.raw_to <= last else replace(p, raw_to=last, step=0.0)
        for p in pieces
        if p.raw_from <= last
    ]
    late: list[Piece] = []
    for piece in (piece for piece in pieces if piece.raw_to > last):
        skipped = max(last + 1 - piece.raw_from, 0)
        start, step = piece.start + skipped * piece.ns_per_tick, piece.step - (0 if late else ns)
        raw = piece.raw_from + skipped - ns, piece.raw_to - ns
        late.append(Piece(*raw, start, piece.ns_per_tick, piece.error, step, frame))
    return early + late


def _torn(piece: Piece, tick: float, end: float) -> list[Piece]:
    """Halve a piece in which the root was set back. Each half keeps to its own side of the step."""
    middle = (piece.raw_from + piece.raw_to + 1) // 2
    start = end - (piece.raw_to + 1 - middle) * tick
    late = replace(piece, raw_from=middle, start=start, ns_per_tick=tick)
    early = replace(piece, raw_to=middle - 1, ns_per_tick=tick, step=0.0)
    return [early, late] if middle > piece.raw_from else [late]


class _SolvedClock:
    """A solved timebase, carried on beyond the first and last of its evidence."""

    def __init__(self, group: Group, program: Program, name: str) -> None:
        self._group, self._program, self._name = group, program, name
        self._knots = program.knots_of[name]
        self._first, self._last = float(self._knots.times[0]), float(self._knots.times[-1])
        self._wanders = name in group.wandering

    def cuts(self, start: float, end: float) -> list[float]:
        cuts: list[float] = self._knots.times[1:-1].tolist()
        for knot, edge in ((self._first, start), (self._last, end)):
            if start < knot < end:
                limit = max(_TAIL_ERROR_RATIO * self.error(knot), _TAIL_ERROR_NS)
                cuts += [knot] if self._wanders or self.error(edge) > limit else []
        return cuts

    def is_stepping(self, time: float) -> bool:
        return bool(self._knots.is_step[self._knots.segments(np.array([time]))[0]])

    def place(self, time: float) -> float:
        """Map a time onto the root. Beyond its evidence, a wandering clock keeps its mean rate."""
        known = self._nearest(time) if self._wanders else time
        placed = float(self._program.place(self._name, np.array([known]))[0])
        return placed + (time - known) * self._trend[0]

    def error(self, time: float) -> float:
        known = self._nearest(time)
        if known == time:
            return self._group.errors.at(self._name, time)
        at_edge, distance = self._group.errors.at(self._name, known), abs(time - known)
        if self._wanders:
            return at_edge + self._trend[1] * (1 + 2 * distance / (self._last - self._first))
        bound = self._group.errors.at(self._name, time)
        if bound <= _TIGHT_RATIO * at_edge:
            return bound
        return min(bound, at_edge + distance * self._group.errors.of_drifts[self._name])

    def _nearest(self, time: float) -> float:
        return min(max(time, self._first), self._last)

    @cached_property
    def _trend(self) -> tuple[float, float]:
        """The mean rate without the steps, and how far the clock strays from it."""
        knots = self._knots.times
        lengths, taken = np.diff(knots), np.diff(self._program.place(self._name, knots))
        runs = ~self._knots.is_step
        rate = float(taken[runs].sum() / lengths[runs].sum()) if runs.any() else 1.0
        return rate, float(np.ptp(np.r_[0, np.cumsum((taken - rate * lengths)[runs])]))
