"""From decoded tables to the placement of every clock: gather evidence, solve, place."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tracekit.correlate.clocks.case import Case, Clock
from tracekit.correlate.clocks.groups import between_timebases, by_timebase, reachable, solve_groups
from tracekit.correlate.clocks.links import Link
from tracekit.correlate.clocks.machines import Machine, Machines
from tracekit.correlate.clocks.timeline import Timeline
from tracekit.errors import UsageError
from tracekit.model.clocks import ClockPiece
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.options import Options
from tracekit.model.tables import Tables


@dataclass(frozen=True)
class Alignment:
    """The pieces of each clock run from its first raw time to its last."""

    pieces: Sequence[ClockPiece]
    machines: Sequence[Machine]
    machine_of_source: Mapping[str, str]


def solve_clocks(tables: Tables, options: Options, log: DiagnosticLog) -> Alignment:
    """`tables` are the decoded ones, with raw times only."""
    clocks = {row["clock"]: Clock.from_row(row) for row in tables.rows("_stated_clocks")}
    case = Case(tables, log, clocks, Machines(tables, options.domain))
    _check_sources(case, options)
    if len(clocks) > 1:
        from tracekit.correlate.clocks import evidence

        for gather in evidence.STATED if options.no_correlate else evidence.ALL:
            gather(case)
    machines = case.machines.rows()
    pieces: list[ClockPiece] = []
    if clocks:
        timebases, links = case.timebases(), between_timebases(case)
        ranked = _by_authority(case, links, options)
        groups = solve_groups(case, links, [timebases[clock.name][0] for clock in ranked])
        pieces = Timeline(case, options, ranked, groups).pieces()
    return Alignment(pieces, machines, case.machines.of_source)


def _check_sources(case: Case, options: Options) -> None:
    timed = list(dict.fromkeys(clock.source for clock in case.clocks.values()))
    named = [("--offset", source) for source in options.offset]
    for flag, name in [*named, ("--reference", options.reference)]:
        if name is None or name in timed or name in case.clocks:
            continue
        if name in case.machines.of_source:
            raise UsageError(f"{flag}: {name} has no record with a time")
        among = " among those selected" if options.only or options.skip else ""
        choices = ", ".join(timed)
        raise UsageError(f"{flag}: there is no source {name}{among}; choose from {choices}")


def _by_authority(case: Case, links: Sequence[Link], options: Options) -> list[Clock]:
    """Rank the clocks as references. The first defines the timeline."""
    timebases, links_of = case.timebases(), by_timebase(links)
    group_of: dict[str, str] = {}
    for leader, _ in timebases.values():
        if leader not in group_of:
            group_of |= dict.fromkeys(reachable(leader, links_of), leader)
    groups = {name: group_of[leader] for name, (leader, _) in timebases.items()}
    sizes = Counter(groups.values())
    moved = [c.name for c in case.clocks.values() if {c.name, c.source} & options.offset.keys()]
    domains = {name: case.machines.domain_of(name) for name in case.machines.of_source.values()}

    def rank(clock: Clock) -> tuple[int, ...]:
        domain = domains[case.machine_of(clock)]
        return (
            options.reference not in (clock.name, clock.source),
            clock.wall_start is None,
            clock.name in moved,
            not (domain and domain.domain == 0),
            groups[clock.name] in map(groups.get, moved),
            -sizes[groups[clock.name]],
            clock.stated.kind not in ("wall", "tsc"),
        )

    return sorted(case.clocks.values(), key=rank)
