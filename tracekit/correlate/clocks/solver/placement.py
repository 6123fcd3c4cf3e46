"""Putting the solved groups on one timeline, and saying how far each clock can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from math import ceil, inf, isfinite

import numpy as np

from tracekit.correlate.clocks.links import Floats
from tracekit.correlate.clocks.solver.groups import Group
from tracekit.correlate.clocks.solver.pieces import Piece, pieces_of, split_at_set_back
from tracekit.correlate.clocks.state import Clock, SyncState
from tracekit.model.clocks import ClockPiece, ClockStatus
from tracekit.model.diagnostics import Problem
from tracekit.model.options import Options

UNALIGNED = Problem(
    "clock_unaligned",
    "warning",
    "nothing ties its clock to that of {reference}, so it is placed {how}. Next time, {advice}; "
    "for now, --offset {name}=DURATION moves it",
)
SERVICES_UNALIGNED = Problem(
    UNALIGNED.code,
    "info",
    "no call ties some of its services to the rest, so their times are taken as stated",
)
UNCORRELATED = Problem(
    "clock_as_stated", "info", "with --no-correlate it is not aligned, but placed {how}"
)
AMBIGUOUS = Problem("clock_ambiguous", "warning", "it is only placed {how}: {doubt}")
ONE_SIDED = Problem(
    "clock_one_sided",
    "warning",
    "the evidence bounds its clock from one side only, so it is placed as if the fastest packet "
    "took no time. Next time, capture traffic in both directions: one ping is enough",
)
GUESSED_WAY = Problem(
    "clock_one_sided",
    "warning",
    "packets went one way only, and nothing says which. It is placed by a guess from their "
    "delays, and may be early or late by as long as one took. Next time, capture traffic in both "
    "directions: one ping is enough",
)
STEPPED = Problem(
    "clock_stepped",
    "warning",
    "its clock, or that of {root}, was stepped {count} time(s), by up to {seconds:+.6f} s; records "
    "next to a step have a larger error, which the table `clocks` gives",
)
CONTRADICTED = Problem(
    "clock_offset_conflict",
    "warning",
    "--offset puts it {ms:+,.3f} ms from where the {method} evidence does, which breaks causality: "
    "effects seem to come before their causes, and requests may not be followed. Try without it",
)
WANDERS = Problem(
    "clock_wanders",
    "info",
    "its clock wanders against that of {root}, and is placed in {count} pieces",
)

# What would have tied a source to the rest.
ADVICE_RATE = "save `xl info` beside the xentrace, or give the counter's rate with --tsc-hz"
ADVICE_XENTRACE = (
    "record scheduler events (`xentrace -e 0x2f000`) and, at the same time in dom0, "
    "`perf record -a -k CLOCK_MONOTONIC`"
)
ADVICE_APPLICATION = (
    "run `perf record -a -k CLOCK_MONOTONIC -e sched:sched_switch` while the application is "
    "traced, and keep both files in one folder"
)
ADVICE_PACKETS = "capture the same traffic, in both directions, on both machines: a ping is enough"
ADVICE_PERF = (
    "run `perf record` with `-k CLOCK_MONOTONIC`, and capture traffic that its machine exchanges "
    "with the other on both"
)


_LATEST_NS = (1 << 63) - 1
# Chosen. An `--offset` this near to what the evidence says, beyond its error, agrees with it.
_AGREEING_NS = 10**6


@dataclass
class _Anchor:
    """A group, and its clocks by authority. Its root starts at `origin`, chosen as `how` says."""

    group: Group
    clocks: list[Clock]
    origin: int = 0
    how: str = ""
    # The clock that `--offset` moved, taking the group along.
    moved: Clock | None = None


class Placement:
    """The groups on one timeline. The first of the `ranked` clocks is the reference, in group 0."""

    def __init__(
        self, state: SyncState, options: Options, ranked: Sequence[Clock], groups: Sequence[Group]
    ) -> None:
        self._state, self._options, self._ranked = state, options, ranked
        self._anchors = [_Anchor(group, []) for group in groups]
        number_of = {name: n for n, group in enumerate(groups) for name in group.members}
        self._timebase: dict[str, str] = {}
        self._number: dict[str, int] = {}
        self._pieces: dict[str, list[Piece]] = {}
        timebases = state.timebases()
        for clock in ranked:
            timebase, start = timebases[clock.name]
            self._timebase[clock.name], self._number[clock.name] = timebase, number_of[timebase]
            self._pieces[clock.name] = pieces_of(
                clock, timebase, start, groups[number_of[timebase]]
            )
            self._anchor_of(clock).clocks.append(clock)
        for anchor in self._anchors:
            self._date(anchor)
            # `--offset` takes a whole group along, unless the reference holds the group in place.
            movable = ranked[:1] if anchor is self._anchors[0] else anchor.clocks
            if moved := next((c for c in movable if self._offset(c) is not None), None):
                anchor.origin += self._flagged_start(moved) - self._start(moved)
                anchor.moved = moved

    def pieces(self) -> list[ClockPiece]:
        """List every clock's pieces, and report those that are in doubt."""
        # A group that `--offset` moved is tied to the reference's, through the moved clock.
        tied = [a for a in self._anchors if a.moved or a is self._anchors[0]]
        rows: dict[str, tuple[int, int, list[int | None]]] = {}
        for number, anchor in enumerate(self._anchors):
            if not (number and anchor.moved):
                anchors = [anchor] if number else tied
                names = [name for each in anchors for name in each.group.members]
                for index, errors in enumerate(self._mutual_errors(anchors).tolist()):
                    rows[names[index]] = number, index, [_bound(error) for error in errors]
        clocks = self._state.clocks.values()
        return [row for c in clocks for row in self._rows(c, *rows[self._timebase[c.name]])]

    def _anchor_of(self, clock: Clock) -> _Anchor:
        return self._anchors[self._number[clock.name]]

    def _offset(self, clock: Clock) -> int | None:
        return self._options.offset.get(clock.name, self._options.offset.get(clock.source))

    def _start(self, clock: Clock) -> int:
        return self._anchor_of(clock).origin + round(self._pieces[clock.name][0].start)

    def _neighbour(self, clock: Clock, among: Sequence[Clock]) -> Clock:
        """Find the clock that an unaligned one starts with: on its machine, or the reference."""
        machine_of = self._state.machine_of
        return next((c for c in among if machine_of(c) == machine_of(clock)), self._ranked[0])

    def _date(self, anchor: _Anchor) -> None:
        """Set a group's origin by one of its wall clocks, or else by a neighbour."""
        lead, machine_of = anchor.clocks[0], self._state.machine_of
        dated = sorted(anchor.clocks, key=lambda clock: machine_of(clock) != machine_of(lead))
        if wall := next((clock for clock in dated if clock.wall_start is not None), None):
            lead, start = wall, wall.wall_start or 0
            anchor.how = f"by {wall.source}'s wall clock" if dated[1:] else "by its own wall clock"
        elif number := self._number[lead.name]:
            other = self._neighbour(
                lead, [c for c in self._ranked if self._number[c.name] < number]
            )
            start, anchor.how = self._start(other), f"to start with {other.source}"
        else:
            starts = (clock.wall_start for clock in self._ranked if clock.wall_start is not None)
            tick = lead.stated.ns_per_tick
            start = next(starts, lead.raw_first if tick == 1 else round(lead.raw_first * tick))
        anchor.origin = start - round(self._pieces[lead.name][0].start)

    def _flagged_start(self, clock: Clock) -> int:
        """Return where `--offset` puts a clock's first record."""
        offset, start = self._offset(clock) or 0, self._start(clock)
        if clock.wall_start is not None:
            return clock.wall_start + offset
        # An offset that was worked out while the clock was unaligned must not move it twice.
        others = [other for other in self._anchor_of(clock).clocks if other is not clock]
        unaligned = self._start(self._neighbour(clock, others)) + offset
        near = self._pieces[clock.name][0].error + _AGREEING_NS
        return start if others and abs(unaligned - start) <= near < abs(offset) else start + offset

    def _mutual_errors(self, anchors: Sequence[_Anchor]) -> Floats:
        """Bound the error between each two timebases of some groups that are tied."""
        blocks, outward = [], []
        for anchor in anchors:
            to_root = dict.fromkeys(anchor.group.members, 0.0)
            for clock in anchor.clocks:
                errors = (piece.error for piece in self._pieces[clock.name])
                to_root[self._timebase[clock.name]] = max(
                    to_root[self._timebase[clock.name]], *errors
                )
            group, via = anchor.group, anchor.moved or anchor.clocks[0]
            blocks.append(
                group.errors.mutual([*to_root.values()]) if group.program else np.zeros((1, 1))
            )
            outward.append(blocks[-1][group.members.index(self._timebase[via.name])])
        return np.block(
            [
                [
                    blocks[i] if i == j else np.add.outer(one, other)
                    for j, other in enumerate(outward)
                ]
                for i, one in enumerate(outward)
            ]
        )

    def _rows(
        self, clock: Clock, number: int, timebase: int, errors_to: list[int | None]
    ) -> list[ClockPiece]:
        anchor, pieces = self._anchor_of(clock), self._pieces[clock.name]
        origin, method = anchor.origin, anchor.group.methods(self._timebase[clock.name])
        if self._offset(clock) is not None:
            shift = 0 if clock is anchor.moved else self._flagged_start(clock) - self._start(clock)
            if method != "stated" and abs(shift) > pieces[0].error + _AGREEING_NS:
                self._state.log.report(CONTRADICTED, 1, clock.source, ms=shift / 1e6, method=method)
            if clock.wall_start is not None:
                pieces = [Piece(clock.raw_first, clock.raw_last, round(pieces[0].start), 1.0, 0.0)]
            origin, method, pieces = origin + shift, "flag", [replace(p, error=0.0) for p in pieces]
        elif anchor.moved and anchor is not self._anchors[0]:
            method = "flag" if method == "stated" else f"flag+{method}"
            pieces = [
                replace(p, error=inf if errors_to[0] is None else errors_to[0]) for p in pieces
            ]
        elif not (number or timebase):
            method = "stated"
        pieces = split_at_set_back(clock, pieces)
        self._report(clock, pieces, {self._status(clock, number, piece) for piece in pieces})
        return [
            ClockPiece(
                clock.name,
                clock.source,
                piece.raw_from,
                piece.raw_to,
                max(-_LATEST_NS, min(origin + round(piece.start), _LATEST_NS)),
                float(piece.ns_per_tick),
                method,
                self._status(clock, number, piece),
                None if number else _bound(piece.error),
                number,
                timebase,
                errors_to,
                bool(piece.step),
                piece.first_frame,
            )
            for piece in pieces
        ]

    def _status(self, clock: Clock, number: int, piece: Piece) -> ClockStatus:
        if number:
            return "ambiguous" if self._ambiguity(clock) else "unaligned"
        if clock is self._ranked[0]:
            return "reference"
        return "aligned" if isfinite(piece.error) else "one_sided"

    def _ambiguity(self, clock: Clock) -> str | None:
        """Say why a clock's group could be tied to the reference's in several ways, if it could."""
        ends, found = {0, self._number[clock.name]}, self._state.ambiguities.items()
        return next((why for pair, why in found if {*map(self._number.get, pair)} == ends), None)

    def _report(self, clock: Clock, pieces: list[Piece], statuses: set[ClockStatus]) -> None:
        log, source, anchor = self._state.log, clock.source, self._anchor_of(clock)
        group, root = anchor.group, anchor.group.members[0]
        if "unaligned" in statuses:
            untied = SERVICES_UNALIGNED if self._state.has_only_spans else UNALIGNED
            problem = UNCORRELATED if self._options.no_correlate else untied
            details = {"reference": self._ranked[0].source, "advice": self._advice(clock)}
            log.report(problem, 1, source, how=anchor.how, name=source, **details)
        if "ambiguous" in statuses:
            log.report(AMBIGUOUS, 1, source, how=anchor.how, doubt=self._ambiguity(clock))
        if "one_sided" in statuses:
            is_guess = any(link.is_guess for links in group.links_of.values() for link in links)
            log.report(GUESSED_WAY if is_guess else ONE_SIDED, 1, source)
        if self._offset(clock) is None:
            steps = [
                sum(run) for jumps, run in groupby((p.step / 1e9 for p in pieces), bool) if jumps
            ]
            log.report(
                STEPPED, len(steps), source, root=root, seconds=max(steps, key=abs, default=0)
            )
            if self._timebase[clock.name] in group.wandering:
                log.report(WANDERS, len(pieces), source, root=root)

    def _advice(self, clock: Clock) -> str:
        pair = clock.stated, self._ranked[0].stated
        if any(stated.rate_error_ppm is None for stated in pair):
            return ADVICE_RATE
        if clock.wall_start is None and self._state.tables.has_rows("_tracks", clock.source):
            return ADVICE_APPLICATION
        if any(stated.kind == "tsc" for stated in pair):
            return ADVICE_XENTRACE
        dated = all(stated.wall_minus_raw_ns is not None for stated in pair)
        return ADVICE_PACKETS if dated else ADVICE_PERF


def _bound(error: float) -> int | None:
    return min(ceil(error), _LATEST_NS) if isfinite(error) else None
