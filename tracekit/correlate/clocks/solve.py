"""From decoded tables to the placement of every clock: gather evidence, solve, place."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracekit.correlate.clocks.links import Link
from tracekit.correlate.clocks.machines import Machine, Machines
from tracekit.correlate.clocks.solver.groups import (
    between_timebases,
    by_timebase,
    solve_groups,
    spanning_tree,
)
from tracekit.correlate.clocks.solver.placement import Placement
from tracekit.correlate.clocks.state import Clock, SyncState
from tracekit.errors import UsageError
from tracekit.model.clocks import ClockPiece
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.options import Options
from tracekit.model.tables import Tables


@dataclass(frozen=True)
class Alignment:
    """The rows of `clocks` and `machines`. A clock's pieces cover all its raw times."""

    pieces: Sequence[ClockPiece]
    machines: Sequence[Machine]
    machine_of_source: Mapping[str, str]


def solve_clocks(tables: Tables, options: Options, log: DiagnosticLog) -> Alignment:
    """Align the clocks of the decoded tables, which have raw times only."""
    clocks = {row["clock"]: Clock.from_row(row) for row in tables.rows("_stated_clocks")}
    state = SyncState(tables, log, clocks, Machines(tables, options.domain))
    _check_sources(state, options)
    if len(clocks) > 1:
        from tracekit.correlate.clocks.evidence import order

        for gather in order.STATED if options.no_correlate else order.ALL:
            gather(state)
    machines = state.machines.rows()
    pieces: list[ClockPiece] = []
    if clocks:
        timebases, links = state.timebases(), between_timebases(state)
        ranked = _by_authority(state, links, options)
        groups = solve_groups(state, links, [timebases[clock.name][0] for clock in ranked])
        pieces = Placement(state, options, ranked, groups).pieces()
    return Alignment(pieces, machines, state.machines.of_source)


def _check_sources(state: SyncState, options: Options) -> None:
    timed = list(dict.fromkeys(clock.source for clock in state.clocks.values()))
    named = [("--offset", source) for source in options.offset]
    for flag, name in [*named, ("--reference", options.reference)]:
        if name is None or name in timed or name in state.clocks:
            continue
        if name in state.machines.of_source:
            raise UsageError(f"{flag}: {name} has no record with a time")
        among = " among those selected" if options.only or options.skip else ""
        choices = ", ".join(timed)
        raise UsageError(f"{flag}: there is no source {name}{among}; choose from {choices}")


def _by_authority(state: SyncState, links: Sequence[Link], options: Options) -> list[Clock]:
    """Rank the clocks as references. The first defines the timeline."""
    timebases, links_of = state.timebases(), by_timebase(links)
    group_of: dict[str, str] = {}
    for leader, _ in timebases.values():
        if leader not in group_of:
            group_of |= dict.fromkeys(spanning_tree(leader, links_of), leader)
    groups = {name: group_of[leader] for name, (leader, _) in timebases.items()}
    sizes = Counter(groups.values())
    moved = [c.name for c in state.clocks.values() if {c.name, c.source} & options.offset.keys()]
    set_back = {timebases[clock.name][0] for clock in state.clocks.values() if clock.set_back}
    hosts = state.machines.hosts()

    def rank(clock: Clock) -> tuple[int, ...]:
        return (
            options.reference not in (clock.name, clock.source),
            clock.wall_start is None,
            clock.name in moved,
            timebases[clock.name][0] in set_back,
            state.machine_of(clock) not in hosts,
            groups[clock.name] in map(groups.get, moved),
            -sizes[groups[clock.name]],
            clock.stated.kind not in ("wall", "tsc"),
        )

    return sorted(state.clocks.values(), key=rank)
