"""Each thread's states, as the intervals between the scheduler's transitions."""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from tracekit.columns.arrow import Array, Int64s, labels, null_if_negative, nullable
from tracekit.columns.groups import distinct
from tracekit.columns.rows import NO_ROWS, Fields, join, take
from tracekit.formats.linux.event_formats import value_names
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.interpreters._scheduling import End, Step, follow
from tracekit.formats.linux.recording import IDLE_TID, MAX_CPUS, Interpreter, Recording, Threads
from tracekit.model.diagnostics import Problem

MISSING_SWITCHES = Problem(
    "perf_missing_switches",
    "info",
    "{count} thread states have no recorded end and are marked `lost`; "
    "record all threads (with perf, `-a` or `--switch-events`) to see every switch",
)

SWITCH = "sched:sched_switch"
# Not a tracepoint: perf's `--switch-events`, as hits whose one field, `state`, is a `State`.
SWITCH_RECORDS = "perf:switch"
_WAKING, _WAKEUP, _NEW = "sched:sched_waking", "sched:sched_wakeup", "sched:sched_wakeup_new"


class State(IntEnum):
    RUNNING = 0
    RUNNABLE = 1
    SLEEPING = 2
    UNINTERRUPTIBLE = 3
    IDLE = 4
    STOPPED = 5
    LOST = 6
    DEAD = 7


# The first of these whose letters are all printed decides. Kernels before 4.14 print an idle
# kernel thread as `D|N`, and a dying one as `x`.
_STATES_BY_LETTERS = (
    *((letter, State.DEAD) for letter in "XZx"),
    ("I", State.IDLE),
    ("DN", State.IDLE),
    ("D", State.UNINTERRUPTIBLE),
    *((letter, State.STOPPED) for letter in "TtP"),
    ("S", State.SLEEPING),
)
# The bits that every kernel agrees on, for a print format that cannot be read.
_COMMON_LETTERS = {1: "S", 2: "D", 4: "T", 8: "t", 16: "X", 32: "Z"}
_COLUMN_TYPES = {
    "time": np.int64,
    "rank": np.int64,
    "step": np.int8,
    "state": np.int8,
    "waker_context": np.int8,
    "began_as": np.int8,
    **dict.fromkeys(("tid", "cpu", "name", "priority", "waker_tid", "waker_cpu"), np.int32),
}


_STATE_NAMES = [state.name.lower() for state in State]
_CONTEXTS = ("thread", "softirq", "hardirq")
# The kernel's TRACE_FLAG_HARDIRQ and TRACE_FLAG_SOFTIRQ.
_HARDIRQ, _SOFTIRQ = 0x08, 0x10
# Lost records make one hole each time. Recording one process makes one at nearly every switch.
_MOST_HOLES = 0.1
# A gap's rank: it begins after every record of the same time.
_AFTER_ALL = 1 << 62


class ThreadStates(Interpreter):
    """Fills `thread_states`. States that a window leaves open are replayed before the next.

    A state is `lost` from where a gap begins until the thread is next seen. So is the whole of a
    state whose end the file misses, as it does for threads that were not being recorded.
    """

    tracepoints = (SWITCH, SWITCH_RECORDS, _WAKING, _WAKEUP, _NEW)

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        self._threads, self._gaps, self._sink = recording.threads, recording.gaps, recording.sink
        recorded = recording.recorded
        switch = SWITCH_RECORDS if SWITCH_RECORDS in recorded else SWITCH
        # `sched_waking` runs in the waker, whereas `sched_wakeup` may run on the woken CPU.
        wakeup = _WAKING if _WAKING in recorded else _WAKEUP
        if switch in recorded:
            self.drawn = [name for name in (switch, wakeup, _NEW) if name in recorded]
        self._open = _transitions(np.zeros(0, np.int64))
        self._gaps_done = 0
        # The threads that were seen to leave a CPU, until the idle task shows that all can be.
        self._recorded, self._is_partial = NO_ROWS, False

    def add(self, window: Mapping[str, Hits]) -> None:
        parts = []
        for name in filter(window.__contains__, self.drawn):
            if name == SWITCH:
                parts += _from_switches(window[name], self._threads)
            else:
                read = _from_switch_records if name == SWITCH_RECORDS else _from_wakeups
                parts.append(read(window[name], self._threads))
        if any(len(part["time"]) for part in parts):
            self._hide_unrecorded(window, parts)
            latest = max(part["time"].max(initial=0) for part in parts)
            self._advance(join([*parts, self._gaps_before(latest)]))

    def _hide_unrecorded(self, window: Mapping[str, Hits], parts: list[Fields]) -> None:
        """A recording of some processes names the threads that they wake or yield to.

        It never shows what those did next, so all that is said of them is `lost`.
        """
        if SWITCH_RECORDS in window:
            recorded, is_partial = window[SWITCH_RECORDS].rows["tid"], True
        elif SWITCH in self.drawn and SWITCH in window:
            recorded, is_partial = window[SWITCH].integers("prev_pid"), _has_holes(window[SWITCH])
        else:
            recorded, is_partial = NO_ROWS, self._is_partial
        if IDLE_TID not in self._recorded:
            self._recorded = np.union1d(self._recorded, recorded)
        self._is_partial = is_partial and IDLE_TID not in self._recorded
        for part in parts if self._is_partial else ():
            _mark_lost(part, np.flatnonzero(~np.isin(part["tid"], self._recorded)))

    def finish(self, last_time: int) -> None:
        """End the open states with the recording."""
        self._advance(self._gaps_before(last_time))
        count = len(self._open["time"])
        self._emit(self._open, np.full(count, last_time), np.full(count, -1))

    def _gaps_before(self, time: int) -> Fields:
        due = slice(self._gaps_done, int(np.searchsorted(self._gaps.starts, time)))
        self._gaps_done = max(due.start, due.stop)
        starts, cpus = self._gaps.starts[due], self._gaps.cpus[due]
        return _transitions(starts, rank=_AFTER_ALL, step=Step.GAP, state=State.LOST, cpu=cpus)

    def _advance(self, new: Fields) -> None:
        order = np.lexsort((new["rank"], new["time"]))
        # The idle task has no states of its own, but by running it ends another thread's.
        wanted = (new["tid"] > IDLE_TID) | (new["step"] == Step.RUN) | (new["step"] == Step.GAP)
        new = take(new, order[wanted[order]])
        if len(self._gaps):
            hidden = (new["state"] != State.RUNNING) & (new["state"] != State.DEAD)
            hidden &= self._gaps.cover(new["time"]) & (new["step"] != Step.WAKE)
            new["state"][hidden & (new["step"] != Step.GAP)] = State.LOST
            new["step"][hidden & (new["step"] != Step.GAP)] = Step.WAIT
        rows = join([self._open, new])
        ended_by, followed_by = follow(rows["step"], distinct(rows["tid"])[0], rows["cpu"])
        real = (rows["tid"] > IDLE_TID) & (rows["state"] != State.DEAD) & (ended_by != End.IGNORED)
        self._close(rows, np.flatnonzero(real), ended_by, followed_by)

    def _close(self, rows: Fields, chosen: Int64s, ended_by: Array, followed_by: Array) -> None:
        states = take(rows, chosen)
        enders, followers = ended_by[chosen], followed_by[chosen]
        ended = enders >= 0
        at_gap = ended & (rows["step"][enders] == Step.GAP)
        next_state = rows["state"][enders]
        runs = states["state"] == State.RUNNING
        left_cpu = (enders == followers) & np.isin(rows["step"][enders], (Step.QUEUE, Step.WAIT))
        was_lost = states["state"] == State.LOST
        missed = ended & ~at_gap & ~was_lost & (runs != left_cpu)
        self._sink.report(MISSING_SWITCHES, int(missed.sum()))

        # What follows a gap is a state of its own. Other lost states just last to the next row.
        split = np.flatnonzero(at_gap & ~was_lost)
        remainder = take(states, split) | {"time": rows["time"][enders[split]]}
        _mark_lost(remainder, np.arange(len(split)))
        states["began_as"][missed] = states["state"][missed]
        _mark_lost(states, np.flatnonzero(missed))
        enders = np.where(missed | was_lost, followers, enders)
        waited_for_cpu = (states["state"] == State.RUNNABLE) & ended & (next_state == State.RUNNING)
        states["cpu"][waited_for_cpu] = rows["cpu"][enders[waited_for_cpu]]

        states, enders = join([states, remainder]), np.concatenate([enders, followers[split]])
        self._open = take(states, enders < 0)
        done = enders[enders >= 0]
        self._emit(take(states, enders >= 0), rows["time"][done], rows["state"][done])

    def _emit(self, rows: Fields, ends: Int64s, next_states: Array) -> None:
        if not len(ends):
            return
        self.recording.ended_states.append(rows | {"end": ends})
        states = rows["state"]
        pids = self._threads.pids_at(rows["tid"], ends)
        self._threads.mention(rows["time"], pids, rows["tid"], rows["name"])
        has_cpu = (states <= State.RUNNABLE) & (rows["cpu"] >= 0)
        columns = {
            "raw_ts": null_if_negative(rows["time"]),
            "_raw_end": ends,
            "pid": null_if_negative(pids),
            "tid": rows["tid"],
            "comm": self._threads.names.column(rows["name"]),
            "cpu": nullable(rows["cpu"], has_cpu),
            "state": labels(states, _STATE_NAMES),
            "waker_tid": null_if_negative(rows["waker_tid"]),
            "_waker_cpu": null_if_negative(rows["waker_cpu"]),
            "_waker_context": labels(rows["waker_context"], _CONTEXTS),
            "_first_state": labels(rows["began_as"], _STATE_NAMES),
            "_end_state": labels(np.where(states == State.RUNNING, next_states, -1), _STATE_NAMES),
            "_priority": null_if_negative(rows["priority"]),
            "cgroup": self.recording.cgroups.at(rows["tid"], ends),
        }
        self._sink.emit("thread_states", columns)


def _has_holes(switches: Hits) -> bool:
    """Tell whether the thread that takes a CPU is often not the next to be seen leaving it."""
    order = np.argsort(switches.rows["cpu"], kind="stable")
    cpus, left = switches.rows["cpu"][order], switches.integers("prev_pid")[order]
    holes = (cpus[1:] == cpus[:-1]) & (switches.integers("next_pid")[order][:-1] != left[1:])
    return bool(holes.sum() > _MOST_HOLES * len(holes))


def _mark_lost(states: Fields, rows: Int64s) -> None:
    states["state"][rows], states["step"][rows] = State.LOST, Step.WAIT
    states["waker_tid"][rows] = states["waker_cpu"][rows] = states["waker_context"][rows] = -1


def _transitions(time: Int64s, **given: Array | int) -> Fields:
    """Make rows in which each column that is not given is -1. `rank` orders equal times."""
    given["time"] = time
    rows = {name: np.empty(len(time), kind) for name, kind in _COLUMN_TYPES.items()}
    for name, column in rows.items():
        column[:] = given.get(name, -1)
    rows["cpu"][rows["cpu"] >= MAX_CPUS] = -1
    return rows


def _from_wakeups(hits: Hits, threads: Threads) -> Fields:
    flags = hits.rows.get("flags", np.full(len(hits), -1))
    return _transitions(
        hits.rows["time"],
        rank=2 * hits.rows["rank"],
        step=Step.WAKE,
        state=State.RUNNABLE,
        tid=hits.integers("pid"),
        cpu=hits.integers("target_cpu"),
        name=threads.names.encode(hits.text("comm")),
        priority=hits.integers("prio"),
        waker_tid=hits.rows["tid"],
        waker_cpu=hits.rows["cpu"],
        waker_context=np.select(
            [flags < 0, flags & _HARDIRQ > 0, flags & _SOFTIRQ > 0], [-1, 2, 1]
        ),
    )


def _from_switches(hits: Hits, threads: Threads) -> list[Fields]:
    """Return a row for the thread that leaves the CPU, and one for the thread that takes it."""
    letters = value_names(hits.tracepoint.print_format, "prev_state") or _COMMON_LETTERS
    bits = hits.integers("prev_state")
    ids, firsts = distinct(bits)
    left_in = np.array([_state(value, letters) for value in bits[firsts].tolist()])[ids]
    return [
        _transitions(
            hits.rows["time"],
            rank=2 * hits.rows["rank"] + (side == "next"),
            step=_steps(states),
            state=states,
            tid=hits.integers(f"{side}_pid"),
            cpu=hits.rows["cpu"],
            name=threads.names.encode(hits.text(f"{side}_comm")),
            priority=hits.integers(f"{side}_prio"),
        )
        for side, states in (("prev", left_in), ("next", np.full(len(hits), State.RUNNING)))
    ]


def _from_switch_records(hits: Hits, threads: Threads) -> Fields:
    times, tids, states = hits.rows["time"], hits.rows["tid"], hits.integers("state")
    names, cpus = threads.names_at(tids, times), hits.rows["cpu"]
    return _transitions(times, step=_steps(states), state=states, tid=tids, cpu=cpus, name=names)


def _steps(states: Array) -> Array:
    steps = np.full(len(State), Step.WAIT, np.int8)
    steps[[State.RUNNING, State.RUNNABLE]] = Step.RUN, Step.QUEUE
    return steps.take(states)


def _state(bits: int, letters: Mapping[int, str]) -> State:
    """A bit with no letter marks preemption, which leaves the thread runnable."""
    printed = {letter for bit, letter in letters.items() if bits & bit}
    matches = (state for needed, state in _STATES_BY_LETTERS if printed.issuperset(needed))
    return next(matches, State.RUNNABLE)
