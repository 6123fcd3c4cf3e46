"""What vCPUs and threads did, as columns of numbers indexed by time.

Each set of rows ends in one that is all `NONE`, so that `NONE` can be used as an index.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from functools import cached_property
from threading import RLock
from typing import TypeVar

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, Mask, filtered, is_in, is_valid, to_numpy
from tracekit.columns.intervals import (
    FOREVER,
    MICROSECOND,
    MILLISECOND,
    History,
    Stretches,
    Timeline,
    key_of,
)
from tracekit.columns.rows import NONE, Rows
from tracekit.columns.spool import Spool, SpooledRows
from tracekit.columns.strings import Names, map_to_ids
from tracekit.model.clocks import RelativeErrors
from tracekit.model.schema import TEXT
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
# A CPU leaves idle within 0.25 ms in every recording, so it does not idle this long with work.
SLOWEST_WAKE_NS = MILLISECOND
# A wait from this long on is a stall. Recordings of healthy services have up to 2.1 ms.
STALL_NS = 5 * MILLISECOND
# Xen's default for `sched_ratelimit_us`.
_DEFAULT_RATE_LIMIT_NS = MILLISECOND
# Sets the keys of Xen's physical CPUs apart from those of dom0's kernel, which are vCPUs.
_XEN_CPUS = 1 << 24
# Likewise for names and cgroups in place of pids, which are below 2**22.
_NAMED, _CGROUPS = 1 << 29, 1 << 30

AnyRows = TypeVar("AnyRows", bound="Intervals")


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
    """Rows of a table, as numbers. Fields are named after its columns; one it lacks is `NONE`."""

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
    prev_state: Int64s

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
    waker_context: Int64s
    cgroup: Int64s
    first_state: Int64s

    @property
    def process(self) -> Int64s:
        """A key for each row's process. Where pids are unknown, its name stands in."""
        return key_of(self.machine, np.where(self.pid == NONE, self.comm | _NAMED, self.pid))

    @property
    def group(self) -> Int64s:
        """A key for each row's cgroup, or else for its process."""
        return np.where(
            self.cgroup == NONE, self.process, key_of(self.machine, self.cgroup | _CGROUPS)
        )

    def is_same_program(self, others: "ThreadRows") -> Mask:
        """Tell whether two threads are of one process, or of processes with one name."""
        same: Mask = (self.process == others.process) | (self.comm == others.comm)
        return same


@dataclass(frozen=True)
class Marks(Intervals):
    """Rows of `_scheduler_marks`. `machine` is the vCPU's."""

    vcpu: Int64s
    value: Int64s
    kind: Int64s
    scheduler: Int64s

    def by_vcpu(self) -> Timeline:
        """Each mark holds until the vCPU's next."""
        return Timeline(key_of(self.machine, self.vcpu), self.start, np.full(len(self), FOREVER))


@dataclass(frozen=True)
class Holders(Intervals):
    """Runs on a CPU. Under KVM, the `machine` and `domain` of QEMU's threads are their guest's."""

    domain: Int64s
    vcpu: Int64s
    tid: Int64s
    name: Int64s


class Blocks:
    """Batches that are kept within the memory budget, and can be fetched by their time."""

    def __init__(self, spool: Spool | None = None) -> None:
        self._spool = spool or Spool()
        self._blocks: list[tuple[Int64s, SpooledRows]] = []

    def add(self, batch: pa.RecordBatch, starts: Int64s, ends: Int64s) -> None:
        span = np.array([starts.min(), ends.max()])
        self._blocks.append((span, SpooledRows(batch.schema, [batch], self._spool)))

    def during(self, stretches: Stretches) -> Iterator[pa.RecordBatch]:
        """Yield the batches that may have rows in some stretches of time."""
        return (batch for span, rows in self._blocks if stretches.touch(*span) for batch in rows)


class StateIndex:
    """Reads each table once, and keeps it in blocks that can be fetched by time."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.topology = tables, Topology(tables)
        # By machine and source: the clock error between the machine's packets and the source, or
        # `NONE` if nothing bounds it.
        self.errors = _clock_errors(tables, self.topology)
        # Numbers all text. The machines come first, by their own numbers.
        self.names = Names(self.topology.names)
        self._spool, self._keeping = Spool(), RLock()
        self._blocks: dict[tuple[str, ...], dict[int, Blocks]] = {}

    def read(
        self, table: str, columns: Sequence[str], stretches: Stretches
    ) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Stream `ts` and `columns` of the rows in some stretches of time, with their source.

        Sources that are tied to no packets are left out. In a table without sources it is `NONE`.
        """
        with self._keeping:
            if (key := (table, *columns)) not in self._blocks:
                tied = np.flatnonzero(self.errors.max(axis=0) != NONE).tolist()
                sources = tied if "source" in self.tables.schema(table).names else [NONE]
                self._blocks[key] = {own: self._keep(table, columns, own) for own in sources}
        for source, blocks in self._blocks[key].items():
            for batch in blocks.during(stretches):
                if (wanted := stretches.touch(*spans_of(batch))).any():
                    yield source, filtered(batch, wanted)

    def _keep(self, table: str, columns: Sequence[str], source: int) -> Blocks:
        blocks, name = (
            Blocks(self._spool),
            None if source == NONE else self.topology.sources[source],
        )
        for batch in self.tables.batches(table, ["ts", *columns], name):
            starts, ends = spans_of(batch)
            # The few long sleeps go apart, or each block would span the whole capture.
            is_long = (starts < ends.min()) | (ends > starts.max())
            for half in (is_long, ~is_long):
                if (kept := half & is_valid(batch["ts"])).any():
                    blocks.add(filtered(batch, kept), starts[kept], ends[kept])
        return blocks


class Scheduling:
    """The states during some stretches of time. Each part is fetched when it is first used."""

    def __init__(self, index: StateIndex, stretches: Stretches) -> None:
        self._index, self._topology, self._stretches = index, index.topology, stretches
        self.names = index.names

    def read(self, kind: type[AnyRows], /, *tables: str, **wanted: Sequence[str]) -> AnyRows:
        """Fetch the rows of some tables whose text columns have one of the `wanted` values."""
        names, parts = [field.name for field in fields(kind)][4:], []
        for table in tables:
            known = {name.lstrip("_"): name for name in self._index.tables.schema(table).names}
            columns = [known[name] for name in {"dur", "domain", *names, *wanted} & known.keys()]
            for source, batch in self._index.read(table, sorted(columns), self._stretches):
                rows = batch
                for name, values in wanted.items():
                    rows = filtered(rows, is_in(rows[name], *values))
                machines = np.full(len(rows), self._topology.machine_of_source[source])
                if "vcpu" in names:
                    machines = self._topology.guest_numbers(machines, to_numpy(rows["domain"]))
                numbers = (self._numbers(rows, known.get(name)) for name in names)
                parts.append(kind(*spans_of(rows), np.full(len(rows), source), machines, *numbers))
        return _with_none(kind, parts)

    def _numbers(self, rows: pa.RecordBatch, name: str | None) -> Int64s:
        if name is None:
            return np.full(len(rows), NONE)
        if name.endswith("state"):
            numbers = map_to_ids(lambda s: State.__members__.get(str(s).upper(), NONE), rows[name])
        else:
            numbers = (self.names.encode if rows[name].type == TEXT else to_numpy)(rows[name])
        return numbers.astype(np.int64, copy=False)

    @cached_property
    def vcpus(self) -> VcpuRows:
        """Blocked vCPUs are left out: a packet never waits for one."""
        return self.read(VcpuRows, *VCPU_TABLES, state=("running", "runnable", "offline", "lost"))

    @cached_property
    def threads(self) -> ThreadRows:
        """All of a KVM guest's threads count as its QEMU's, even where the kernel owns them."""
        rows = self.read(ThreadRows, "thread_states")
        if not self._topology.guest_threads:
            return rows
        guests, _ = self._topology.guests_of_threads(rows.machine, rows.tid)
        return replace(rows, pid=np.where(guests == NONE, rows.pid, self._topology.domain[guests]))

    def marks(self, *kinds: str) -> Marks:
        return self.read(Marks, "_scheduler_marks", kind=kinds)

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
    def runs_by_thread(self) -> Timeline:
        rows = self.threads
        return rows.timeline(key_of(rows.machine, rows.tid), rows.state == State.RUNNING)

    @cached_property
    def migrations(self) -> ThreadRows:
        """The time up to each move of a thread, in which it was on the `cpu` that it then left."""
        moves = self.read(ThreadRows, "_migrations")
        keys = key_of(moves.machine, moves.tid)
        return replace(moves, start=History(keys, moves.end, moves.end).at(keys, moves.end - 1))

    @cached_property
    def following(self) -> Int64s:
        """For each row of `threads`, that thread's next."""
        return self.by_thread.at(key_of(self.threads.machine, self.threads.tid), self.threads.end)

    @cached_property
    def wakers(self) -> Int64s:
        """For each row of `threads` that is a sleep, the key of the thread that ended it.

        An interrupt wakes in the name of whichever thread it stopped, so that gives `NONE`.
        """
        threads, wakes = self.threads, self.following
        by_thread = threads.waker_context[wakes] == self.names.code("thread")
        by_thread &= (threads.state >= State.BLOCKED) & (threads.waker_tid[wakes] > 0)
        return np.where(by_thread, key_of(threads.machine, threads.waker_tid[wakes]), NONE)

    @cached_property
    def holders(self) -> Holders:
        """The runs of Xen's vCPUs and of threads. Here `cpu` is the CPU's key."""
        topology, vcpus, threads = self._topology, self.vcpus, self.threads
        vcpus = vcpus[(vcpus.state == State.RUNNING) & ~topology.is_on_kvm[vcpus.machine]]
        threads = threads[threads.state == State.RUNNING]
        guests, numbers = topology.guests_of_threads(threads.machine, threads.tid)
        of_vcpus = Holders(
            *(vcpus.start, vcpus.end, vcpus.source, vcpus.machine),
            *(self.physical_cpu(vcpus.machine, vcpus.cpu), vcpus.state),
            *(topology.domain[vcpus.machine], vcpus.vcpu, np.full(len(vcpus), NONE), vcpus.machine),
        )
        of_threads = Holders(
            *(threads.start, threads.end, threads.source),
            np.where(guests == NONE, threads.machine, guests),
            *(key_of(threads.machine, threads.cpu), threads.state),
            *(topology.domain[guests], numbers, threads.tid),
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
        if (is_credit := limits.scheduler == self.names.code("credit")).any():
            slices = self.marks("slice")
            holders = key_of(limits.machine, limits.vcpu)
            # Time is reversed to find the first one: a short rest is soon followed by a full slice.
            found = slices[
                replace(slices, start=-slices.start).by_vcpu().at(holders, -limits.start)
            ]
            is_logged = is_credit & (found.start <= limits.start + DECISION_NS) & (found.value >= 0)
            granted = np.where(is_logged, found.value, granted)
        return Timeline(cpus, limits.start - DECISION_NS, limits.start + granted + DECISION_NS)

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
        recorded, lost = (self.read(Intervals, table) for table in ("_physical_cpus", "losses"))
        return [
            rows.timeline(self.physical_cpu(rows.machine, rows.cpu))
            for rows in (recorded, lost[np.isin(lost.source, recorded.source)])
        ]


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


def _with_none(kind: type[AnyRows], parts: list[AnyRows]) -> AnyRows:
    return kind.joined([*parts, kind(*(np.full(1, NONE) for _ in fields(kind)))])
