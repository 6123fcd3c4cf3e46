"""What is known about the clocks so far. Each kind of evidence reads it and adds to it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any

import pyarrow as pa

from tracekit.columns.arrow import to_numpy
from tracekit.correlate.clocks.links import Floats, Line, Link
from tracekit.correlate.clocks.machines import Machines
from tracekit.model.clocks import StatedClock
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.tables import Tables

# Two clocks that count from boot, and disagree by more on when that was, are of two boots.
_SAME_BOOT_NS = 10**9


@dataclass(frozen=True)
class Clock:
    """A row of `_stated_clocks`. A source's only clock has the source's name."""

    name: str
    source: str
    raw_first: int
    raw_last: int
    stated: StatedClock

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Clock":
        stated = StatedClock(**{part.name: row[part.name] for part in fields(StatedClock)})
        return cls(row["clock"], row["source"], row["raw_first"], row["raw_last"], stated)

    @property
    def span(self) -> float:
        return (self.raw_last - self.raw_first) * self.stated.ns_per_tick

    @property
    def wall_start(self) -> int | None:
        """The Unix time of its first record, as it states it."""
        wall = self.stated.wall_minus_raw_ns
        return None if wall is None else self.raw_first + wall

    def elapsed(self, raw: pa.Array) -> Floats:
        """Turn raw times into the ns since its first record that links hold."""
        times: Floats = (to_numpy(raw, self.raw_first) - self.raw_first) * self.stated.ns_per_tick
        return times


@dataclass(frozen=True)
class Hint:
    """Roughly how one clock maps onto another, to within `reach` ns."""

    line: Line
    reach: float


@dataclass
class Case:
    tables: Tables
    log: DiagnosticLog
    clocks: dict[str, Clock]
    machines: Machines
    links: list[Link] = field(default_factory=list)
    # Pairs of clocks that fit each other in more than one way, and what would settle it.
    doubts: dict[tuple[str, str], str] = field(default_factory=dict)
    has_only_spans: bool = False

    def clocks_with(self, table: str) -> list[Clock]:
        """List the clocks of the sources that have one clock, and rows in `table`."""
        return [
            clock
            for clock in self.clocks.values()
            if clock.name == clock.source and self.tables.has_rows(table, clock.source)
        ]

    def machine_of(self, clock: Clock) -> str:
        return self.machines.of_source[clock.source]

    def has_link(self, clock: Clock, method: str) -> bool:
        """Tell whether `method` has tied `clock`, as a link's `other`."""
        return any((link.method, link.other) == (method, clock.name) for link in self.links)

    def timebases(self) -> dict[str, tuple[str, float]]:
        """Map each clock to the first that ticks as one with it, and its start on that one."""
        leaders: dict[tuple[str, str], list[Clock]] = defaultdict(list)
        timebases = {}
        for clock in self.clocks.values():
            owner = self.machine_of(clock) if clock.name == clock.source else clock.name
            alike = leaders[owner, clock.stated.kind]
            leader = next((other for other in alike if _tick_as_one(other, clock)), None)
            if leader is None:
                alike.append(leader := clock)
            start = (clock.raw_first - leader.raw_first) * clock.stated.ns_per_tick
            timebases[clock.name] = leader.name, start
        return timebases

    def hint(self, start: Clock, goal: Clock) -> Hint | None:
        """Follow the links that are two-sided and straight from one clock to another."""
        steps = defaultdict(list)
        for origin, target, step in self._steps():
            steps[origin].append((target, step))
        hints = {start.name: Hint(Line(start.span / 2, 0.0), 0.0)}
        for name in (queue := [start.name]):
            for target, step in steps[name]:
                if target not in hints:
                    so_far = hints[name]
                    hints[target] = Hint(so_far.line.then(step.line), so_far.reach + step.reach)
                    queue.append(target)
        return hints.get(goal.name)

    def _steps(self) -> Iterator[tuple[str, str, Hint]]:
        forward = [
            (name, leader, Hint(Line(0.0, start), 0.0))
            for name, (leader, start) in self.timebases().items()
        ]
        forward += [
            (link.other, link.one, Hint(link.band.line, abs(link.band.margin) + link.noise))
            for link in self.links
            if link.band and link.is_straight
        ]
        for origin, target, step in forward:
            yield origin, target, step
            yield target, origin, Hint(step.line.inverse(), step.reach)


def _tick_as_one(one: Clock, other: Clock) -> bool:
    """Compare two clocks of one kind on one machine."""
    boots = one.stated.wall_minus_raw_ns, other.stated.wall_minus_raw_ns
    if boots[0] is not None and boots[1] is not None and abs(boots[0] - boots[1]) > _SAME_BOOT_NS:
        return False
    return one.stated.ns_per_tick == other.stated.ns_per_tick
