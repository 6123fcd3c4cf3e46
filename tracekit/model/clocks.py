"""What a capture says about its clock, and the one function that puts raw times on the timeline."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tracekit.columns.arrow import Int64s

ClockKind = Literal[
    "wall", "monotonic", "monotonic_raw", "boottime", "tai", "perf", "tsc", "unknown"
]
ClockStatus = Literal["reference", "aligned", "one_sided", "ambiguous", "unaligned"]

# Offsets are held to this, so that a corrupt time cannot overflow on its way to the timeline.
_LONGEST_NS = float(1 << 62)


@dataclass(frozen=True)
class StatedClock:
    """A reader's knowledge of a clock. Whatever the capture does not say is None."""

    kind: ClockKind
    ns_per_tick: float = 1.0
    # The bound on the error of `ns_per_tick`. None means that the rate is only assumed.
    rate_error_ppm: float | None = 0.0
    # Adding this to a raw time gives the machine's Unix time, to within `wall_error_ns`.
    wall_minus_raw_ns: int | None = None
    wall_error_ns: int | None = None
    # raw = raw_at_tsc_zero + tsc * tsc_ns_per_cycle, for the machine's own view of the TSC.
    tsc_ns_per_cycle: float | None = None
    raw_at_tsc_zero: int | None = None


WALL_CLOCK = StatedClock("wall", wall_minus_raw_ns=0, wall_error_ns=0)


@dataclass(frozen=True)
class ClockPiece:
    """A row of `clocks`."""

    clock: str
    source: str
    raw_from: int
    raw_to: int
    ts_at_from: int
    ns_per_tick: float
    method: str
    status: ClockStatus
    error_ns: int | None
    _group: int = 0
    _timebase: int = 0
    _errors_to: Sequence[int | None] = (0,)
    _is_step: bool = False
    _first_frame: int = 0


class RelativeErrors:
    """How far two clocks can be trusted relative to each other, given the rows of `clocks`.

    That can be far better than their `error_ns`: two captures of one machine agree exactly, even
    when both are unaligned. A source with a single clock lends it its name.
    """

    def __init__(self, clocks: Iterable[Mapping[str, Any]]) -> None:
        self._rows = {row["clock"]: row for row in clocks}

    def tied(self, one: str, other: str) -> bool:
        """Tell whether anything relates the two, if only a one-sided bound."""
        rows = self._rows
        return one in rows and other in rows and rows[one]["_group"] == rows[other]["_group"]

    def between(self, one: str, other: str) -> int | None:
        """Bound the error of a time on one clock minus a time on the other. None is no bound."""
        if not self.tied(one, other):
            return None
        error: int | None = self._rows[one]["_errors_to"][self._rows[other]["_timebase"]]
        return error

    def among(self, clocks: Sequence[str]) -> Int64s:
        """Give `between` for each two of `clocks`, with -1 for no bound."""
        rows = [self._rows[clock] for clock in clocks]
        groups, timebases = (
            np.array([row[key] for row in rows]) for key in ("_group", "_timebase")
        )
        errors = np.full((len(rows), len(rows)), -1, np.int64)
        for own, row in zip(errors, rows, strict=True):
            tied = groups == row["_group"]
            bounds = np.array([-1 if bound is None else bound for bound in row["_errors_to"]])
            own[tied] = bounds[timebases[tied]]
        return errors


def place(raw: Int64s, pieces: Sequence[ClockPiece], frames: Int64s | None = None) -> Int64s:
    """Put the raw times of one clock on the timeline, given its pieces in their order.

    The first and last pieces extend without end. Where a clock was set back, `frames` tell which
    of two equal times is which. Only the distance from a piece's start passes through floating
    point, whose step at epoch size would be 256 ns.
    """
    if len(pieces) == 1:
        return _place_on_piece(raw, pieces[0])
    if (frame := pieces[-1]._first_frame) != pieces[0]._first_frame:
        early = [piece for piece in pieces if piece._first_frame < frame]
        is_late = (raw < early[0].raw_from) | (raw > early[-1].raw_to)
        is_late = is_late if frames is None else frames >= frame
        return np.where(is_late, place(raw, pieces[len(early) :]), place(raw, early))
    chosen = np.searchsorted([piece.raw_from for piece in pieces[1:]], raw, side="right")
    placed = np.empty(len(raw), np.int64)
    for index in np.flatnonzero(np.bincount(chosen)).tolist():
        rows = chosen == index
        placed[rows] = _place_on_piece(raw[rows], pieces[index])
    return placed


def _place_on_piece(raw: Int64s, piece: ClockPiece) -> Int64s:
    elapsed = raw - piece.raw_from
    if piece.ns_per_tick != 1.0:
        scaled = elapsed * piece.ns_per_tick
        np.clip(scaled, -_LONGEST_NS, _LONGEST_NS, out=scaled)
        elapsed = np.rint(scaled, out=scaled).astype(np.int64)
    elapsed += piece.ts_at_from
    return elapsed
