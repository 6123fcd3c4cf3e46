"""What vCPUs and threads did, as columns of numbers indexed by time.

Each set of rows ends in one that is all `NONE`, so that `NONE` can be used as an index.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cached_property
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, Mask, filtered, is_in, is_valid, to_numpy
from tracekit.columns.intervals import (
    FOREVER,
    MICROSECOND,
    MILLISECOND,
    Stretches,
    Timeline,
    key_of,
)
from tracekit.columns.rows import NONE, Rows
from tracekit.columns.spool import Spool, SpooledRows
from tracekit.columns.strings import Names, map_to_ids
from tracekit.model.clocks import RelativeErrors
from tracekit.model.tables import Tables
from tracekit.model.topology import VCPU_TABLES, Topology

STATE_TABLES = (*VCPU_TABLES, "thread_states")

# The longest gap between two holders of a CPU that is only the switch, which takes a few µs.
SWITCH_NS = 20 * MICROSECOND
# How far apart the records of one scheduling decision lie at most, or a timer and its effect.
DECISION_NS = 100 * MICROSECOND
# The longest that an effect may follow its cause, such as a wake-up its packet. That takes tens of
# µs on an idle machine, and the shortest waits that are worth a finding take 1 ms.
PROMPT_NS = 500 * MICROSECOND
# Xen's default for `sched_ratelimit_us`.
_DEFAULT_RATE_LIMIT_NS = MILLISECOND
# Sets the keys of Xen's physical CPUs apart from those of dom0's kernel, which are vCPUs.
_XEN_CPUS = 1 << 24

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

    def runs_by_cpu(self, cpus: Int64s) -> Timeline:
        """Index the runs by the keys of their CPUs. Each lasts through the switch to the next."""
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

    def is_held_up(self, rows: Int64s) -> Mask:
        """Tell whether a vCPU had work in these rows, and no physical CPU."""
        return np.isin(self.state[rows], (State.RUNNABLE, State.OFFLINE))


@dataclass(frozen=True)
class ThreadRows(Intervals):
    pid: Int64s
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


@dataclass(frozen=True)
class Holders(Intervals):
    """Runs on a CPU. Under KVM, the `machine` and `domain` of QEMU's threads are their guest's."""

    domain: Int64s
    vcpu: Int64s
    tid: Int64s
    name: Int64s


class StateIndex:
    """Reads each table once, and keeps it in blocks that can be fetched by time."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.topology = tables, Topology(tables)
        # By machine and source: the clock error between the machine's packets and the source, or
        # `NONE` if nothing bounds it.
        self.errors = _clock_errors(tables, self.topology)
        self._spool = Spool()
        self._blocks: dict[tuple[str, ...], list[tuple[int, Int64s, SpooledRows]]] = {}

    def read(
        self, table: str, columns: Sequence[str], stretches: Stretches
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Stream `ts` and `columns` of the rows in some stretches of time, with their source."""
        if (key := (table, *columns)) not in self._blocks:
            self._blocks[key] = list(self._read_blocks(table, ["ts", *columns]))
        for source, span, block in self._blocks[key]:
            for batch in block if stretches.touch(*span) else ():
                if (wanted := stretches.touch(*spans_of(batch))).any():
                    yield source, filtered(batch, wanted)

    def _read_blocks(
        self, table: str, columns: Sequence[str]
    ) -> Iterator[tuple[int, Int64s, SpooledRows]]:
        """Leave out sources that are tied to no packets, and rows without a time."""
        for source in np.flatnonzero(self.errors.max(axis=0) != NONE).tolist():
            for batch in self.tables.batches(table, columns, self.topology.sources[source]):
                starts, ends = spans_of(batch)
                # The few long sleeps go apart, or each block would span the whole capture.
                is_long = (starts < ends.min()) | (ends > starts.max())
                for half in (is_long, ~is_long):
                    if (kept := half & is_valid(batch["ts"])).any():
                        rows = SpooledRows(batch.schema, [filtered(batch, kept)], self._spool)
                        yield source, np.array([starts[kept].min(), ends[kept].max()]), rows


class Scheduling:
    """The states during some stretches of time. Each part is fetched when it is first used."""

    def __init__(self, index: StateIndex, stretches: Stretches) -> None:
        self._index, self._topology, self._stretches = index, index.topology, stretches
        # Numbers the names of threads and holders. The machines come first, by their own numbers.
        self.names = Names(index.topology.names)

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
        columns = ["dur", "cpu", "state", "pid", "tid", "comm", "waker_tid", "_waker_cpu"]
        parts = [
            ThreadRows(
                *_interval(rows, source),
                np.full(len(rows), self._topology.machine_of_source[source]),
                _integers(rows["cpu"]),
                _states(rows["state"]),
                _integers(rows["pid"]),
                _integers(rows["tid"]),
                self.names.encode(rows["comm"]).astype(np.int64),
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
                map_to_ids(kinds.index, rows["kind"]),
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

    def slices(self, category: str) -> Intervals:
        """Return the rows of `slices` in one category."""
        return self._intervals("slices", category=category)

    def net_events(self, *kinds: str) -> NetEvents:
        machines = self._topology.machine_of_source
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
    def by_thread(self) -> Timeline:
        return self.threads.timeline(key_of(self.threads.machine, self.threads.tid))

    @cached_property
    def holders(self) -> Holders:
        """The runs of Xen's vCPUs and of threads. Here `cpu` is the CPU's key."""
        topology, vcpus, threads = self._topology, self.vcpus, self.threads
        vcpus = vcpus[(vcpus.state == State.RUNNING) & ~topology.is_on_kvm[vcpus.machine]]
        threads = threads[threads.state == State.RUNNING]
        kvm_hosts = np.where(topology.is_on_kvm[threads.machine], threads.machine, NONE)
        guests = topology.guest_numbers(kvm_hosts, threads.pid)
        of_vcpus = Holders(
            *(vcpus.start, vcpus.end, vcpus.source, vcpus.machine),
            *(self.physical_cpu(vcpus.machine, vcpus.cpu), vcpus.state),
            *(topology.domain[vcpus.machine], vcpus.vcpu, np.full(len(vcpus), NONE), vcpus.machine),
        )
        of_threads = Holders(
            *(threads.start, threads.end, threads.source),
            np.where(guests == NONE, threads.machine, guests),
            *(key_of(threads.machine, threads.cpu), threads.state),
            *(topology.domain[guests], np.full(len(threads), NONE), threads.tid),
            np.where(guests == NONE, threads.comm, guests),
        )
        return _with_none(Holders, [of_vcpus, of_threads])

    @cached_property
    def holders_by_cpu(self) -> Timeline:
        return self.holders.runs_by_cpu(self.holders.cpu)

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
        """Return the keys of the CPUs that guests run on. Under KVM they are the host kernel's."""
        is_xen = ~self._topology.is_on_kvm[machines]
        return key_of(self._topology.host[machines], cpus | _XEN_CPUS * is_xen)

    @cached_property
    def _cpu_coverage(self) -> list[Timeline]:
        hypervisors = [self._topology.sources.index(s) for s in self._topology.hypervisor_of_source]
        return [
            rows.timeline(
                self.physical_cpu(rows.machine, rows.cpu), np.isin(rows.source, hypervisors)
            )
            for rows in map(self._intervals, ("_physical_cpus", "losses"))
        ]

    def _intervals(self, table: str, category: str | None = None) -> Intervals:
        parts = []
        for source, batch in self._read(table, ["dur", "cpu", *(["category"] if category else [])]):
            rows = filtered(batch, is_in(batch["category"], category)) if category else batch
            machines = np.full(len(rows), self._topology.machine_of_source[source])
            cpus, states = _integers(rows["cpu"]), np.full(len(rows), NONE)
            parts.append(Intervals(*_interval(rows, source), machines, cpus, states))
        return _with_none(Intervals, parts)

    def _domains(self, source: int, rows: pa.RecordBatch) -> Int64s:
        hosts = np.full(len(rows), self._topology.machine_of_source[source])
        return self._topology.guest_numbers(hosts, to_numpy(rows["domain"]))

    def _read(self, table: str, columns: Sequence[str]) -> Iterator[tuple[int, pa.RecordBatch]]:
        return self._index.read(table, columns, self._stretches)


def spans_of(rows: pa.RecordBatch) -> tuple[Int64s, Int64s]:
    """Return the starts and ends of rows. One without a `dur` ends as it starts."""
    starts = to_numpy(rows["ts"], 0)
    return starts, starts + to_numpy(rows["dur"], 0) if "dur" in rows.schema.names else starts


def _clock_errors(tables: Tables, topology: Topology) -> Int64s:
    pieces, sources = tables.rows("clocks"), topology.sources
    relative = RelativeErrors(pieces)
    clocks = [{p["clock"] for p in pieces if p["source"] == name} for name in sources]
    errors = np.full((len(topology.names) + 1, len(sources) + 1), NONE, np.int64)
    for machine in set(topology.machine_of_source[:-1].tolist()):
        own = np.flatnonzero(topology.machine_of_source[:-1] == machine).tolist()
        # Without a pcap, a machine's packets are timed by its tracepoints.
        timing = [source for source in own if tables.has_rows("packets", sources[source])] or own
        timers = set().union(*(clocks[source] for source in timing))
        for source, others in enumerate(clocks):
            bounds = [relative.between(timer, other) for timer in timers for other in others]
            if bounds and None not in bounds:
                errors[machine, source] = max(filter(None, bounds), default=0)
    return errors


def _interval(rows: pa.RecordBatch, source: int) -> tuple[Int64s, Int64s, Int64s]:
    return *spans_of(rows), np.full(len(rows), source)


def _integers(column: pa.Array) -> Int64s:
    return to_numpy(column).astype(np.int64, copy=False)


def _states(column: pa.Array) -> Int64s:
    return map_to_ids(lambda name: State.__members__.get(str(name).upper(), NONE), column)


def _with_none(kind: type[AnyRows], parts: list[AnyRows]) -> AnyRows:
    return kind.joined([*parts, kind(*(np.full(1, NONE) for _ in fields(kind)))])
