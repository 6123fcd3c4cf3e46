"""Cut legs wherever a state changes, and say what each part was spent on."""

from dataclasses import dataclass, fields, replace

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.columns.intervals import Timeline, key_of
from tracekit.columns.rows import NONE, Rows, changes
from tracekit.correlate.waits.legs import Custody, Legs
from tracekit.correlate.waits.roster import Roster
from tracekit.correlate.waits.senders import PROMPT_NS
from tracekit.correlate.waits.states import Intervals, Scheduling, State
from tracekit.model.catalog.waits import KINDS, REASONS

KIND = {name: code for code, name in enumerate(KINDS)}
REASON = {name: code for code, name in enumerate(REASONS)}


@dataclass(frozen=True)
class Charges(Rows):
    """Rows of `waits`, as numbers. `hop` is the row of the hop."""

    start: Int64s
    end: Int64s
    error: Int64s
    hop: Int64s
    kind: Int64s
    reason: Int64s
    machine: Int64s
    vcpu: Int64s
    tid: Int64s
    comm: Int64s
    cpu: Int64s
    holder_machine: Int64s
    holder_tid: Int64s
    holder_comm: Int64s

    def merged(self) -> "Charges":
        """Join neighbours that differ in nothing but their times."""
        labels = (getattr(self, field.name) for field in fields(self)[3:])
        is_first = np.logical_or.reduce([changes(column) for column in labels])
        return replace(self[is_first], end=self.end[np.roll(is_first, -1)])


@dataclass(frozen=True)
class _Parts(Rows):
    """Each layer adds the row of its own states that covers the part, or `NONE`."""

    start: Int64s
    end: Int64s
    leg: Int64s
    thread: Int64s
    vcpu: Int64s
    vcpu_holder: Int64s
    thread_holder: Int64s
    rate_limit: Int64s

    def cut(self, timeline: Timeline, keys: Int64s) -> tuple["_Parts", Int64s]:
        pieces = timeline.cut(keys, self.start, self.end)
        parts = self if len(pieces.whole) == len(self) else self[pieces.whole]
        return replace(parts, start=pieces.start, end=pieces.end), pieces.row


class Charger:
    """`unknown` holds, for each machine, the reason to give where none of its states is known."""

    def __init__(self, legs: Legs, roster: Roster, scheduling: Scheduling, unknown: Int64s) -> None:
        self._legs, self._roster, self._scheduling = legs, roster, scheduling
        self._threads, self._vcpus = scheduling.threads, scheduling.vcpus
        self._unknown = unknown

    def charges(self) -> Charges:
        legs = self._legs
        parts = _Parts(legs.start, legs.end, np.arange(len(legs)), *[np.full(len(legs), NONE)] * 5)
        # The thread comes first only because it tells which vCPU to look at.
        for layer in (self._lay_thread, self._lay_vcpu, self._lay_other_vcpu, self._lay_holders):
            parts = layer(parts)
        return self._label(parts).merged()

    def _lay_thread(self, parts: _Parts) -> _Parts:
        legs = self._legs
        parts, rows = parts.cut(self._scheduling.by_thread, key_of(legs.machine, legs.tid))
        custody, states = legs.custody[parts.leg], self._threads
        is_idle = (custody != Custody.SURE) & (states.state[rows] >= State.BLOCKED)
        too_early = states.end[rows] < legs.end[parts.leg] - PROMPT_NS
        rows[is_idle | ((custody == Custody.ARRIVING) & too_early)] = NONE
        return replace(parts, thread=self._if_aligned(parts, states, rows))

    def _lay_vcpu(self, parts: _Parts) -> _Parts:
        legs, threads = self._legs, self._threads
        asleep = threads.state[parts.thread] >= State.BLOCKED
        sleepers = np.where(asleep, key_of(threads.machine, threads.tid)[parts.thread], NONE)
        wakes = self._scheduling.by_thread.at(sleepers, threads.end[parts.thread])
        cpus = np.where(asleep, threads.waker_cpu[wakes], threads.cpu[parts.thread])
        cpus = np.where(cpus == NONE, legs.cpu[parts.leg], cpus)
        parts, rows = parts.cut(self._scheduling.by_vcpu, key_of(legs.machine[parts.leg], cpus))

        # Where it is unknown when the packet, or what its thread sleeps on, became ready, only
        # the wait that ended just before it moved on can have held it.
        sleeps_on = self._sleeps_on_something_else(parts)
        moved_on = np.where(sleeps_on, threads.end[parts.thread], legs.end[parts.leg])
        is_unsure = sleeps_on | (legs.custody[parts.leg] == Custody.ARRIVING)
        too_early = self._vcpus.end[rows] < moved_on - PROMPT_NS
        rows[is_unsure & too_early & self._is_held_up(rows)] = NONE
        return replace(parts, vcpu=self._if_aligned(parts, self._vcpus, rows))

    def _lay_other_vcpu(self, parts: _Parts) -> _Parts:
        """The other machine is to blame only if it had to run again before the packet moved on."""
        legs = self._legs
        keys = key_of(legs.other, legs.other_cpu)[parts.leg]
        is_busy = (self._vcpus.state[parts.vcpu] == State.RUNNING) & (
            legs.custody[parts.leg] == Custody.SURE
        )
        keys[self._is_held_up(parts.vcpu) | is_busy] = NONE
        parts, rows = parts.cut(self._scheduling.by_vcpu, keys)
        rows = self._if_aligned(parts, self._vcpus, rows)
        error = self._roster.errors[legs.observer[parts.leg], self._vcpus.source[rows]]
        blamed = self._is_held_up(rows) & (self._vcpus.end[rows] <= legs.end[parts.leg] + error)
        return replace(parts, vcpu=np.where(blamed, rows, parts.vcpu))

    def _lay_holders(self, parts: _Parts) -> _Parts:
        scheduling, vcpus, threads = self._scheduling, self._vcpus, self._threads
        queued = vcpus.state == State.RUNNABLE
        physical = np.where(queued, scheduling.physical_cpu(vcpus.machine, vcpus.cpu), NONE)
        parts, rows = parts.cut(scheduling.by_physical_cpu, physical[parts.vcpu])
        # The switch away from the waiting vCPU belongs to the one that follows it.
        names = key_of(vcpus.machine, vcpus.vcpu)
        switching = np.flatnonzero((rows != NONE) & (names[rows] == names[parts.vcpu]))
        waiters = parts.vcpu[switching]
        following = scheduling.by_physical_cpu.at(physical[waiters], parts.end[switching])
        rows[switching] = np.where(names[following] == names[waiters], NONE, following)
        parts = replace(parts, vcpu_holder=rows)

        woken = (vcpus.previous[parts.vcpu] == State.BLOCKED) & (parts.vcpu_holder != NONE)
        parts, rows = parts.cut(scheduling.rate_limits, np.where(woken, physical[parts.vcpu], NONE))
        parts = replace(parts, rate_limit=rows)

        own = np.where(threads.state == State.RUNNABLE, key_of(threads.machine, threads.cpu), NONE)
        keys = np.where(self._is_held_up(parts.vcpu), NONE, own[parts.thread])
        parts, rows = parts.cut(scheduling.by_kernel_cpu, keys)
        return replace(parts, thread_holder=rows)

    def _label(self, parts: _Parts) -> Charges:
        legs, vcpu, thread = (
            self._legs[parts.leg],
            self._vcpus[parts.vcpu],
            self._threads[parts.thread],
        )
        is_lost = (vcpu.state == State.LOST) | (thread.state == State.LOST)
        kind = _first_true(
            KIND["unexplained"],
            (vcpu.state == State.RUNNABLE, KIND["vcpu_runnable"]),
            (vcpu.state == State.OFFLINE, KIND["vcpu_offline"]),
            (is_lost, KIND["unexplained"]),
            (thread.state == State.RUNNABLE, KIND["thread_runnable"]),
            (thread.state >= State.BLOCKED, KIND["thread_blocked"]),
            (thread.state == State.RUNNING, KIND["running"]),
        )
        of_vcpu, of_thread = kind == KIND["vcpu_runnable"], kind == KIND["thread_runnable"]
        is_unexplained = kind == KIND["unexplained"]
        # That clears Xen's scheduler, but does not say that the vCPU worked on this packet.
        had_cpu = (vcpu.state == State.RUNNING) & (legs.custody == Custody.SURE)
        reason = _first_true(
            NONE,
            (of_vcpu, self._why_vcpu_waited(parts)),
            (of_thread, self._why_thread_waited(parts)),
            (kind == KIND["thread_blocked"], self._why_thread_slept(parts)),
            (is_unexplained & is_lost, REASON["lost"]),
            (is_unexplained & (legs.custody != Custody.SURE), REASON["in_transit"]),
            (is_unexplained & had_cpu, REASON["vcpu_running"]),
            (is_unexplained & (legs.machine == NONE), REASON["beyond_captures"]),
            (is_unexplained, self._unknown[legs.machine]),
        )
        by_vcpu = self._is_held_up(parts.vcpu)
        has_thread = ~is_unexplained & ~(by_vcpu & (vcpu.machine != legs.machine))
        has_vcpu = (~is_unexplained | had_cpu) & (kind != KIND["thread_blocked"])
        is_located = ~is_unexplained | (legs.custody == Custody.SURE)
        rival = self._threads[np.where(of_thread, parts.thread_holder, NONE)]
        source = np.where(by_vcpu | (parts.thread == NONE), vcpu.source, thread.source)
        return Charges(
            parts.start,
            parts.end,
            np.where(is_unexplained, NONE, self._roster.errors[legs.observer, source]),
            legs.hop,
            kind,
            reason,
            _first_true(NONE, (by_vcpu, vcpu.machine), (is_located, legs.machine)),
            np.where(has_vcpu, vcpu.vcpu, NONE),
            np.where(has_thread, thread.tid, NONE),
            np.where(has_thread, thread.comm, NONE),
            _first_true(NONE, (of_vcpu, vcpu.cpu), (of_thread, thread.cpu)),
            np.where(of_vcpu, self._vcpus.machine[parts.vcpu_holder], rival.machine),
            rival.tid,
            rival.comm,
        )

    def _why_vcpu_waited(self, parts: _Parts) -> Int64s:
        vcpus = self._vcpus
        previous = vcpus.previous[parts.vcpu]
        cpus = self._scheduling.physical_cpu(vcpus.machine, vcpus.cpu)[parts.vcpu]
        cpus[(parts.vcpu_holder != NONE) | (vcpus.state[parts.vcpu] != State.RUNNABLE)] = NONE
        return _first_true(
            NONE,
            (parts.rate_limit != NONE, REASON["rate_limit"]),
            (self._scheduling.was_traced(cpus, parts.start, parts.end), REASON["idle_cpu"]),
            (previous == State.RUNNING, REASON["preempted"]),
            (previous == State.BLOCKED, REASON["woken"]),
            (previous == State.OFFLINE, REASON["resumed"]),
        )

    def _why_thread_waited(self, parts: _Parts) -> Int64s:
        """A holder can be missing from a recording of some processes only, so none is not idle."""
        was_woken = self._threads.waker_tid[parts.thread] != NONE
        return np.where(was_woken, REASON["woken"], REASON["preempted"])

    def _why_thread_slept(self, parts: _Parts) -> Int64s:
        return _first_true(
            REASON["not_yet_woken"],
            (self._threads.state[parts.thread] == State.UNINTERRUPTIBLE, REASON["uninterruptible"]),
            (self._sleeps_on_something_else(parts), REASON["sleeping"]),
        )

    def _sleeps_on_something_else(self, parts: _Parts) -> Mask:
        """A thread that falls asleep with the packet in its machine is not waiting for it."""
        threads = self._threads
        fell_asleep: Mask = threads.start[parts.thread] > self._legs.start[parts.leg]
        return fell_asleep & (threads.state[parts.thread] >= State.BLOCKED)

    def _is_held_up(self, rows: Int64s) -> Mask:
        states = self._vcpus.state[rows]
        held_up: Mask = (states == State.RUNNABLE) | (states == State.OFFLINE)
        return held_up

    def _if_aligned(self, parts: _Parts, states: Intervals, rows: Int64s) -> Int64s:
        errors = self._roster.errors[self._legs.observer[parts.leg], states.source[rows]]
        return np.where(errors == NONE, NONE, rows)


def _first_true(default: int, *cases: tuple[Mask, Int64s | int]) -> Int64s:
    return np.select([test for test, _ in cases], [value for _, value in cases], default)
