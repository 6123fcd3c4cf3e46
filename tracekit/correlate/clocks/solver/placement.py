"""Putting the solved groups on one timeline, and saying how far each clock can be trusted."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, isfinite

from tracekit.correlate.clocks.solver.groups import Group
from tracekit.correlate.clocks.solver.pieces import Piece, pieces_of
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
ADVICE_PACKETS = "capture the same traffic, in both directions, on both machines: a ping is enough"
ADVICE_PERF = (
    "run `perf record` with `-k CLOCK_MONOTONIC`, and capture traffic that its machine exchanges "
    "with the other on both"
)


_LATEST_NS = (1 << 63) - 1


@dataclass(frozen=True)
class _Anchor:
    """Where a group's root starts on the timeline, and how that was chosen."""

    origin: int
    how: str
    # The clock that `--offset` moved, taking the group along.
    moved: Clock | None = None


class Placement:
    """The groups on one timeline. The first of the `ranked` clocks is the reference, in group 0."""

    def __init__(
        self, state: SyncState, options: Options, ranked: Sequence[Clock], groups: Sequence[Group]
    ) -> None:
        self._state, self._options, self._groups = state, options, groups
        self._reference = ranked[0]
        self._timebases = state.timebases()
        number_of = {name: n for n, group in enumerate(groups) for name in group.members}
        self._number = {name: number_of[leader] for name, (leader, _) in self._timebases.items()}
        self._pieces = {
            clock.name: pieces_of(clock, *self._timebases[clock.name], self._group_of(clock))
            for clock in ranked
        }
        self._ranked = ranked
        self._members: list[list[Clock]] = [[] for _ in groups]
        for clock in ranked:
            self._members[self._number[clock.name]].append(clock)
        self._anchors: list[_Anchor] = []
        for members in self._members:
            self._anchors.append(self._moved(self._anchor(members), members))

    def pieces(self) -> list[ClockPiece]:
        """List every clock's pieces, and report those that are in doubt."""
        mutual = [self._mutual_errors(number) for number in range(len(self._groups))]
        pieces = []
        for clock in self._state.clocks.values():
            own = self._pieces_of(clock, mutual[self._number[clock.name]])
            self._report(clock, {piece.status for piece in own})
            pieces += own
        return pieces

    def _group_of(self, clock: Clock) -> Group:
        return self._groups[self._number[clock.name]]

    def _offset(self, clock: Clock) -> int | None:
        return self._options.offset.get(clock.name, self._options.offset.get(clock.source))

    def _origin_for(self, clock: Clock, start: int) -> int:
        """Return the origin of a clock's group that puts its first record at `start`."""
        return start - round(self._pieces[clock.name][0].start)

    def _start(self, clock: Clock) -> int:
        origin = self._anchors[self._number[clock.name]].origin
        return origin + round(self._pieces[clock.name][0].start)

    def _anchor(self, members: Sequence[Clock]) -> _Anchor:
        """Use a wall clock of the group; else start with a neighbour, or with the reference."""
        lead, machine_of = members[0], self._state.machine_of
        dated = sorted(members, key=lambda clock: machine_of(clock) != machine_of(lead))
        if wall := next((clock for clock in dated if clock.wall_start is not None), None):
            how = "by its own wall clock" if len(members) == 1 else f"by {wall.source}'s wall clock"
            return _Anchor(self._origin_for(wall, wall.wall_start or 0), how)
        if not self._anchors:
            starts = (clock.wall_start for clock in self._ranked if clock.wall_start is not None)
            own = round(lead.raw_first * lead.stated.ns_per_tick)
            own = lead.raw_first if lead.stated.ns_per_tick == 1 else own
            return _Anchor(self._origin_for(lead, next(starts, own)), "")
        placed = [c for c in self._ranked if self._number[c.name] < len(self._anchors)]
        neighbour = next((c for c in placed if machine_of(c) == machine_of(lead)), self._reference)
        origin = self._origin_for(lead, self._start(neighbour))
        return _Anchor(origin, f"to start with {neighbour.source}")

    def _moved(self, anchor: _Anchor, members: Sequence[Clock]) -> _Anchor:
        """Apply `--offset`, which takes a whole group along unless the reference holds it."""
        movable = members if self._anchors else members[:1]
        for clock in movable:
            if (offset := self._offset(clock)) is not None:
                wall = clock.wall_start
                origin = anchor.origin if wall is None else self._origin_for(clock, wall)
                return _Anchor(origin + offset, anchor.how, clock)
        return anchor

    def _mutual_errors(self, number: int) -> list[list[int | None]]:
        group = self._groups[number]
        to_root = dict.fromkeys(group.members, 0.0)
        for clock in self._members[number]:
            leader = self._timebases[clock.name][0]
            to_root[leader] = max(to_root[leader], *(s.error for s in self._pieces[clock.name]))
        errors = group.errors.mutual(list(to_root.values())).tolist() if group.program else [[0]]
        return [[_bound(error) for error in row] for row in errors]

    def _pieces_of(self, clock: Clock, mutual: list[list[int | None]]) -> list[ClockPiece]:
        number, (leader, _) = self._number[clock.name], self._timebases[clock.name]
        group, anchor, pieces = (
            self._groups[number],
            self._anchors[number],
            self._pieces[clock.name],
        )
        timebase = group.members.index(leader)
        origin, method = anchor.origin, group.methods(leader) if timebase or number else "stated"
        if (offset := self._offset(clock)) is not None:
            method, pieces = "flag", [replace(piece, error=0.0) for piece in pieces]
            if clock.wall_start is not None:
                origin = clock.wall_start + offset
                pieces = [Piece(clock.raw_first, clock.raw_last, 0.0, 1.0, 0.0)]
            elif clock is not anchor.moved:
                origin += offset
        elif number and anchor.moved:
            error = mutual[timebase][group.members.index(self._timebases[anchor.moved.name][0])]
            method = "flag" if method == "stated" else f"flag+{method}"
            pieces = [replace(s, error=float("inf") if error is None else error) for s in pieces]
        return [
            ClockPiece(
                clock.name,
                clock.source,
                piece.raw_from,
                piece.raw_to,
                max(-_LATEST_NS, min(origin + round(piece.start), _LATEST_NS)),
                float(piece.ns_per_tick),
                method,
                status := self._status(clock, piece),
                _bound(piece.error) if status in ("reference", "aligned") else None,
                number,
                timebase,
                mutual[timebase],
                bool(piece.step),
            )
            for piece in pieces
        ]

    def _status(self, clock: Clock, piece: Piece) -> ClockStatus:
        number = self._number[clock.name]
        if clock is self._reference:
            return "reference"
        if number == 0 or self._anchors[number].moved:
            return "aligned" if isfinite(piece.error) else "one_sided"
        return "ambiguous" if self._doubt(number) else "unaligned"

    def _doubt(self, number: int) -> str | None:
        """Say why a group could be tied to the reference's in several ways, if it could."""
        doubts = self._state.ambiguities.items()
        return next(
            (why for pair, why in doubts if {*map(self._number.get, pair)} == {0, number}), None
        )

    def _report(self, clock: Clock, statuses: set[ClockStatus]) -> None:
        state, source, number = self._state, clock.source, self._number[clock.name]
        log = state.log
        group, pieces, how = (
            self._groups[number],
            self._pieces[clock.name],
            self._anchors[number].how,
        )
        if "unaligned" in statuses:
            untied = SERVICES_UNALIGNED if state.has_only_spans else UNALIGNED
            problem = UNCORRELATED if self._options.no_correlate else untied
            details = {"reference": self._reference.source, "advice": self._advice(clock)}
            log.report(problem, 1, source, how=how, name=source, **details)
        if "ambiguous" in statuses:
            log.report(AMBIGUOUS, 1, source, how=how, doubt=self._doubt(number))
        if "one_sided" in statuses:
            is_guess = any(link.is_guess for links in group.links_of.values() for link in links)
            log.report(GUESSED_WAY if is_guess else ONE_SIDED, 1, source)
        if self._offset(clock) is None:
            steps, root = [piece.step / 1e9 for piece in pieces if piece.step], group.members[0]
            largest = max(steps, key=abs, default=0)
            log.report(STEPPED, len(steps), source, root=root, seconds=largest)
            if self._timebases[clock.name][0] in group.wandering:
                log.report(WANDERS, len(pieces), source, root=root)

    def _advice(self, clock: Clock) -> str:
        pair = clock.stated, self._reference.stated
        if any(stated.rate_error_ppm is None for stated in pair):
            return ADVICE_RATE
        if any(stated.kind == "tsc" for stated in pair):
            return ADVICE_XENTRACE
        dated = all(stated.wall_minus_raw_ns is not None for stated in pair)
        return ADVICE_PACKETS if dated else ADVICE_PERF


def _bound(error: float) -> int | None:
    return min(ceil(error), _LATEST_NS) if isfinite(error) else None
