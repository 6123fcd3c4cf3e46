"""What a capture says about its clock, and the one function that puts raw times on the timeline."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tracekit.model.arrays import Int64s

ClockKind = Literal["wall", "monotonic", "monotonic_raw", "boottime", "tai", "perf", "tsc"]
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


def place(raw: Int64s, pieces: Sequence[ClockPiece]) -> Int64s:
    """Put the raw times of one clock on the timeline, given its pieces in order of `raw_from`.

    The first and last pieces extend without end. Only the distance from a piece's start passes
    through floating point, whose step at epoch size would be 256 ns.
    """
    if len(pieces) == 1:
        return _place_on_piece(raw, pieces[0])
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
