"""The scheduling of some stretches of time, read into columns and indexed.

Each set of rows ends in one that is all `NONE`, so that `NONE` can be used as an index.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, Mask, is_in, is_valid, to_numpy
from tracekit.columns.intervals import (
    FOREVER,
    MICROSECOND,
    MILLISECOND,
    Stretches,
    Timeline,
    key_of,
)
from tracekit.columns.rows import NONE, Rows
from tracekit.correlate.waits.roster import Roster, translated
from tracekit.model.tables import Tables

VCPU_TABLES = ("vcpu_states", "_vcpu_edge_states")

# A CPU that is empty for no longer than this is switching from one holder to the next.
SWITCH_NS = 20 * MICROSECOND
# Records of one scheduling decision lie this close together, as do a timer and its effect.
DECISION_NS = 100 * MICROSECOND
_DEFAULT_RATE_LIMIT_NS = MILLISECOND

AnyRows = TypeVar("AnyRows", bound=Rows)


class State(IntEnum):
    RUNNING = 0
    RUNNABLE = 1
    LOST = 2
    OFFLINE = 3
    # This and all that follow are ways of being asleep.
    BLOCKED = 4
    SLEEPING = 5
    UNINTERRUPTIBLE = 6
    IDLE = 7
    STOPPED = 8


@dataclass(frozen=True)
class Intervals(Rows):
    start: Int64s
    end: Int64s
    source: Int64s
    machine: Int64s
    cpu: Int64s
    state: Int64s

    def timeline(self, keys: Int64s, chosen: Mask | bool = True) -> Timeline:
        return Timeline(np.where(chosen, keys, NONE), self.start, self.end)

    def holders(self, cpus: Int64s) -> Timeline:
        """Index the runs by CPU. Each lasts through the switch to the next."""
        runs = np.flatnonzero((self.state == State.RUNNING) & (cpus >= 0))
        runs = runs[np.lexsort((self.start[runs], cpus[runs]))]
        earlier, later = runs[:-1], runs[1:]
        switching = cpus[earlier] == cpus[later]
        switching &= self.start[later] - self.end[earlier] <= SWITCH_NS
        ends = self.end.copy()
        ends[earlier[switching]] = self.start[later[switching]]
        return Timeline(np.where(self.state == State.RUNNING, cpus, NONE), self.start, ends)


@dataclass(frozen=True)
class VcpuRows(Intervals):
    vcpu: Int64s
    previous: Int64s


@dataclass(frozen=True)
class ThreadRows(Intervals):
    tid: Int64s
    comm: Int64s
    waker_tid: Int64s
    waker_cpu: Int64s


@dataclass(frozen=True)
class Marks(Rows):
    """Rows of `_scheduler_marks`. `machine` is the vCPU's; `kind` indexes the kinds asked for."""

    ts: Int64s
    kind: Int64s
    machine: Int64s
    vcpu: Int64s
    cpu: Int64s
    value: Int64s
    is_credit: Int64s

    def by_vcpu(self) -> Timeline:
        """Each mark holds until the vCPU's next."""
        return Timeline(key_of(self.machine, self.vcpu), self.ts, np.full(len(self), FOREVER))


@dataclass(frozen=True)
class NetEvents(Rows):
    ts: Int64s
    thread: Int64s


def has_scheduling(tables: Tables) -> bool:
    return any(map(tables.has_rows, (*VCPU_TABLES, "thread_states")))


class Scheduling:
    """What vCPUs and threads did during `stretches`. Each part is read when first used."""

    def __init__(self, tables: Tables, roster: Roster, stretches: Stretches) -> None:
        self._tables, self._roster, self._stretches = tables, roster, stretches
        # The names that `threads.comm` numbers.
        self.comms: dict[str, int] = {}

    @cached_property
    def vcpus(self) -> VcpuRows:
        """Blocked vCPUs are left out: a packet never waits for one."""
        columns = ["domain", "vcpu", "cpu", "state", "prev_state"]
        parts = [
            VcpuRows(
                *_interval(rows, source),
                self._domains(source, rows),
                _integers(rows["cpu"]),
                _states(rows["state"]),
                _integers(rows["vcpu"]),
                _states(rows["prev_state"]),
            )
            for table in VCPU_TABLES
            for source, batch in self._read(table, ["dur", *columns])
            for rows in [batch.filter(~is_in(batch["state"], "blocked"))]
        ]
        return _with_none(VcpuRows, parts)

    @cached_property
    def threads(self) -> ThreadRows:
        columns = ["dur", "cpu", "state", "tid", "comm", "waker_tid", "_waker_cpu"]
        parts = [
            ThreadRows(
                *_interval(rows, source),
                np.full(len(rows), self._roster.machine_of_source[source]),
                _integers(rows["cpu"]),
                _states(rows["state"]),
                _integers(rows["tid"]),
                translated(rows["comm"], lambda name: self.comms.setdefault(name, len(self.comms))),
                _integers(rows["waker_tid"]),
                _integers(rows["_waker_cpu"]),
            )
            for source, rows in self._read("thread_states", columns)
        ]
        return _with_none(ThreadRows, parts)

    def marks(self, *kinds: str) -> Marks:
        columns = ["kind", "scheduler", "domain", "vcpu", "cpu", "value"]
        parts = [
            Marks(
                to_numpy(rows["ts"]),
                translated(rows["kind"], lambda kind: kinds.index(kind) if kind in kinds else NONE),
                self._domains(source, rows),
                _integers(rows["vcpu"]),
                _integers(rows["cpu"]),
                _integers(rows["value"]),
                is_in(rows["scheduler"], "credit").astype(np.int64),
            )
            for source, batch in self._read("_scheduler_marks", columns)
            for rows in [batch.filter(is_in(batch["kind"], *kinds))]
        ]
        return _with_none(Marks, parts)

    def net_events(self, *kinds: str) -> NetEvents:
        machines = self._roster.machine_of_source
        parts = [
            NetEvents(to_numpy(rows["ts"]), key_of(machines[[source]], to_numpy(rows["tid"])))
            for source, batch in self._read("_net_events", ["kind", "tid"])
            for rows in [batch.filter(is_in(batch["kind"], *kinds))]
        ]
        return _with_none(NetEvents, parts)

    @cached_property
    def by_vcpu(self) -> Timeline:
        return self.vcpus.timeline(key_of(self.vcpus.machine, self.vcpus.vcpu))

    @cached_property
    def runs_by_vcpu(self) -> Timeline:
        rows = self.vcpus
        return rows.timeline(key_of(rows.machine, rows.vcpu), rows.state == State.RUNNING)

    @cached_property
    def by_physical_cpu(self) -> Timeline:
        return self.vcpus.holders(self.physical_cpu(self.vcpus.machine, self.vcpus.cpu))

    @cached_property
    def by_thread(self) -> Timeline:
        return self.threads.timeline(key_of(self.threads.machine, self.threads.tid))

    @cached_property
    def by_kernel_cpu(self) -> Timeline:
        return self.threads.holders(key_of(self.threads.machine, self.threads.cpu))

    @cached_property
    def rate_limits(self) -> Timeline:
        """By physical CPU: the extra time that a holder was given because it had just started."""
        limits = self.marks("rate_limit")
        cpus = self.physical_cpu(limits.machine, limits.cpu)
        # Only credit logs what is left of the limit, as a slice. No logged run exceeds the limit.
        granted = limits.value.max(initial=_DEFAULT_RATE_LIMIT_NS) - limits.value
        if (is_credit := limits.is_credit > 0).any():
            slices = self.marks("slice")
            holders = key_of(limits.machine, limits.vcpu)
            # Time is reversed to find the first one: a short rest is soon followed by a full slice.
            found = slices[replace(slices, ts=-slices.ts).by_vcpu().at(holders, -limits.ts)]
            is_logged = is_credit & (found.ts <= limits.ts + DECISION_NS) & (found.value >= 0)
            granted = np.where(is_logged, found.value, granted)
        return Timeline(cpus, limits.ts - DECISION_NS, limits.ts + granted + DECISION_NS)

    def was_traced(self, cpus: Int64s, starts: Int64s, ends: Int64s) -> Mask:
        """Tell whether a physical CPU's records are whole, so that no run means idle."""
        recorded, lost = self._cpu_coverage
        is_whole: Mask = recorded.covered(cpus, starts, ends) == ends - starts
        is_whole &= lost.covered(cpus, starts, ends) == 0
        return is_whole

    def physical_cpu(self, machines: Int64s, cpus: Int64s) -> Int64s:
        return key_of(self._roster.host[machines], cpus)

    @cached_property
    def _cpu_coverage(self) -> list[Timeline]:
        hypervisors = {source for source, _ in self._read("_physical_cpus", ["dur"])}
        timelines = []
        for table in ("_physical_cpus", "losses"):
            parts = [
                Intervals(*_interval(rows, source), hosts, _integers(rows["cpu"]), hosts)
                for source, rows in self._read(table, ["dur", "cpu"])
                if source in hypervisors
                for hosts in [np.full(len(rows), self._roster.machine_of_source[source])]
            ]
            spans = _with_none(Intervals, parts)
            timelines.append(spans.timeline(key_of(spans.machine, spans.cpu)))
        return timelines

    def _domains(self, source: int, rows: pa.RecordBatch) -> Int64s:
        hosts = np.full(len(rows), self._roster.machine_of_source[source])
        return self._roster.of_domains(hosts, to_numpy(rows["domain"]))

    def _read(self, table: str, columns: Sequence[str]) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Stream the rows in the stretches, of sources that are tied to some machine's packets."""
        for source, name in enumerate(self._roster.sources):
            if self._roster.errors[:, source].max() == NONE:
                continue
            for batch in self._tables.batches(table, ["ts", *columns], name):
                starts = to_numpy(batch["ts"], 0)
                ends = starts + to_numpy(batch["dur"], 0) if "dur" in columns else starts
                wanted = self._stretches.touch(starts, ends) & is_valid(batch["ts"])
                if wanted.any():
                    yield source, batch.filter(wanted)


def _interval(rows: pa.RecordBatch, source: int) -> tuple[Int64s, Int64s, Int64s]:
    starts = to_numpy(rows["ts"])
    return starts, starts + to_numpy(rows["dur"], 0), np.full(len(rows), source)


def _integers(column: pa.Array) -> Int64s:
    return to_numpy(column).astype(np.int64, copy=False)


def _states(column: pa.Array) -> Int64s:
    return translated(column, lambda name: State.__members__.get(name.upper(), NONE))


def _with_none(kind: type[AnyRows], parts: list[AnyRows]) -> AnyRows:
    return kind.joined([*parts, kind(*(np.full(1, NONE) for _ in fields(kind)))])
