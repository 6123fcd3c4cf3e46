"""What is known about the clocks so far. Each kind of evidence reads it and adds to it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import filtered, is_in, is_valid, to_numpy
from tracekit.correlate.clocks.links import Floats, Line, Link
from tracekit.correlate.clocks.machines import Machines
from tracekit.model.clocks import StatedClock
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.tables import Tables

# Two clocks that disagree by more on when their machine booted are of two boots: none is quicker.
_SAME_BOOT_NS = 10**9


class BackwardStep(NamedTuple):
    """After the raw time `last`, from `frame` on, a capture's times count as `ns` later."""

    frame: int
    last: int
    ns: int


@dataclass(frozen=True)
class Clock:
    """A row of `_stated_clocks`. A source's only clock has the source's name."""

    name: str
    source: str
    raw_first: int
    raw_last: int
    stated: StatedClock
    set_back: BackwardStep | None = None

    @classmethod
    def from_row(cls, row: dict[str, Any]) -> "Clock":
        stated = StatedClock(**{part.name: row[part.name] for part in fields(StatedClock)})
        return cls(row["clock"], row["source"], row["raw_first"], row["raw_last"], stated)

    @property
    def duration(self) -> float:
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
class Estimate:
    """Roughly how one clock maps onto another, to within `error` ns."""

    line: Line
    error: float = 0.0


@dataclass
class SyncState:
    """The clocks, the links found between them, and what one kind of evidence tells the next."""

    tables: Tables
    log: DiagnosticLog
    clocks: dict[str, Clock]
    machines: Machines
    links: list[Link] = field(default_factory=list)
    # Captures whose packets have shown a step or wander.
    uneven: set[str] = field(default_factory=set)
    # For each capture of packets, the clocks whose tracepoints match them.
    tracers: dict[str, set[str]] = field(default_factory=dict)
    # Clocks that are tied by what their files state, which a step may have outdated.
    as_stated: set[str] = field(default_factory=set)
    # Pairs of clocks that fit each other in more than one way, and what would settle it.
    ambiguities: dict[tuple[str, str], str] = field(default_factory=dict)
    has_only_spans: bool = False

    def clocks_with(self, table: str) -> list[Clock]:
        """List the clocks of the sources that have one clock, and rows in `table`."""
        lone = (clock for clock in self.clocks.values() if clock.name == clock.source)
        return [clock for clock in lone if self.tables.has_rows(table, clock.source)]

    def packets(
        self, clock: Clock, columns: Sequence[str]
    ) -> Iterator[tuple[pa.RecordBatch, Floats]]:
        """Stream the packets of a capture that have a time, with that time as links hold it."""
        for batch in self.tables.batches("packets", ["frame", "raw_ts", *columns], clock.source):
            if len(batch := filtered(batch, is_valid(batch["raw_ts"]))):
                times = clock.elapsed(batch["raw_ts"])
                if back := clock.set_back:
                    times += back.ns * (to_numpy(batch["frame"]) >= back.frame)
                yield batch, times

    def intervals(
        self, clock: Clock, table: str, columns: Sequence[str], kinds: Sequence[str]
    ) -> Iterator[tuple[pa.RecordBatch, Floats]]:
        """Stream finished rows whose first column is one of `kinds`, with their starts and ends."""
        for batch in self.tables.batches(table, [*columns, "raw_ts", "_raw_end"], clock.source):
            batch = filtered(batch, is_in(batch[columns[0]], *kinds) & is_valid(batch["_raw_end"]))
            yield batch, np.array([clock.elapsed(batch[end]) for end in ("raw_ts", "_raw_end")])

    def machine_of(self, clock: Clock) -> str:
        return self.machines.of_source[clock.source]

    def timebases(self) -> dict[str, tuple[str, float]]:
        """Map each clock to its timebase, the first that ticks as one with it, and its start."""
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

    def estimate(self, start: Clock, goal: Clock) -> Estimate | None:
        """Follow the links that are two-sided and straight from one clock to another."""
        edges = [(n, lead, Line(0.0, at), 0.0) for n, (lead, at) in self.timebases().items()]
        edges += [
            (link.b, link.a, link.band.line, abs(link.band.margin) + link.noise)
            for link in self.links
            if link.band and link.is_straight
        ]
        onward = defaultdict(list)
        for origin, target, line, error in edges:
            onward[origin].append((target, line, error))
            onward[target].append((origin, line.inverse(), error))
        found = {start.name: Estimate(Line(start.duration / 2, 0.0))}
        for name in (queue := [start.name]):
            for target, line, error in onward[name]:
                if target not in found:
                    found[target] = Estimate(found[name].line.then(line), found[name].error + error)
                    queue.append(target)
        return found.get(goal.name)


def _tick_as_one(one: Clock, other: Clock) -> bool:
    """Compare two clocks of one kind on one machine."""
    boots = one.stated.wall_minus_raw_ns, other.stated.wall_minus_raw_ns
    if boots[0] is not None and boots[1] is not None and abs(boots[0] - boots[1]) > _SAME_BOOT_NS:
        return False
    return one.stated.kind != "unknown" and one.stated.ns_per_tick == other.stated.ns_per_tick
