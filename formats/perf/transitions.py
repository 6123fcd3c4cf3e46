"""The moments at which threads change state, from tracepoints or from SWITCH records."""

from collections.abc import Mapping
from enum import IntEnum

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct
from tracekit.columns.rows import Fields
from tracekit.formats.perf import constants, layouts, problems
from tracekit.formats.perf._scheduling import Step
from tracekit.formats.perf.constants import Record
from tracekit.formats.perf.fields import EventSet
from tracekit.formats.perf.ordering import Window
from tracekit.formats.perf.print_format import value_names
from tracekit.formats.perf.threads import Threads
from tracekit.formats.perf.tracepoints import Hits

SWITCH = "sched:sched_switch"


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
    **dict.fromkeys(("tid", "cpu", "name", "priority", "waker_tid", "waker_cpu"), np.int32),
}


def transitions(time: Int64s, **given: Array | int) -> Fields:
    """Make rows in which each column that is not given is -1. `rank` orders equal times."""
    given["time"] = time
    rows = {name: np.empty(len(time), kind) for name, kind in _COLUMN_TYPES.items()}
    for name, column in rows.items():
        column[:] = given.get(name, -1)
    rows["cpu"][rows["cpu"] >= problems.MAX_CPUS] = -1
    return rows


def wakeup_tracepoints(recorded: set[str]) -> set[str]:
    """`sched_waking` runs in the waker, whereas `sched_wakeup` may run on the woken CPU."""
    preferred = "sched:sched_waking" if "sched:sched_waking" in recorded else "sched:sched_wakeup"
    return {preferred, "sched:sched_wakeup_new"} & recorded


def from_wakeups(hits: Hits, threads: Threads) -> Fields:
    return transitions(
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
    )


def from_switches(hits: Hits, threads: Threads) -> list[Fields]:
    """Return a row for the thread that leaves the CPU, and one for the thread that takes it."""
    letters = value_names(hits.tracepoint.print_format, "prev_state") or _COMMON_LETTERS
    bits = hits.integers("prev_state")
    ids, firsts = distinct(bits)
    left_in = np.array([_state(value, letters) for value in bits[firsts].tolist()])[ids]
    return [
        transitions(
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


def from_switch_records(window: Window, events: EventSet, threads: Threads) -> Fields:
    """These records tell only whether a thread was preempted. An exit is its last switch."""
    window = window.take(window.chunk.is_a(Record.SWITCH, Record.SWITCH_CPU_WIDE, Record.EXIT))
    chunk = window.chunk
    misc = chunk.read(layouts.RECORD_HEADER)["misc"]
    states = np.select(
        [
            chunk.is_a(Record.EXIT),
            misc & constants.MISC_SWITCH_OUT == 0,
            misc & constants.MISC_SWITCH_PREEMPTED != 0,
        ],
        [State.DEAD, State.RUNNING, State.RUNNABLE],
        State.SLEEPING,
    )
    tids = events.common("tid", chunk)
    return transitions(
        window.times,
        step=_steps(states),
        state=states,
        tid=tids,
        cpu=events.common("cpu", chunk),
        name=threads.names_at(tids, window.times),
    )


def _steps(states: Array) -> Array:
    steps = np.full(len(State), Step.WAIT, np.int8)
    steps[[State.RUNNING, State.RUNNABLE]] = Step.RUN, Step.QUEUE
    return steps.take(states)


def _state(bits: int, letters: Mapping[int, str]) -> State:
    """A bit with no letter marks preemption, which leaves the thread runnable."""
    printed = {letter for bit, letter in letters.items() if bits & bit}
    matches = (state for needed, state in _STATES_BY_LETTERS if printed.issuperset(needed))
    return next(matches, State.RUNNABLE)
