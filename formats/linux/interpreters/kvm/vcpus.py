"""A KVM vCPU's states and exits, from its thread's states and its `kvm:*` hits."""

from enum import IntEnum

import numpy as np

from tracekit.columns.arrow import Int64s, labels, null_if_negative
from tracekit.columns.intervals import Coverage, Timeline
from tracekit.columns.rows import NONE, Fields, join, take
from tracekit.columns.strings import Names
from tracekit.formats.linux.interpreters.thread_states import State
from tracekit.model.reading import Columns

_STATES = ("running", "runnable", "blocked", "lost", "polling")
_RUNNING, _RUNNABLE, _BLOCKED, _LOST, _POLLING = range(len(_STATES))
_OF_THREAD_STATE = np.full(len(State), _BLOCKED, np.int8)
_OF_THREAD_STATE[[State.RUNNING, State.RUNNABLE, State.LOST]] = _RUNNING, _RUNNABLE, _LOST
# The exits with which a guest goes idle, on Intel and AMD, in lower case.
_HALTS = ("hlt", "idle-halt")


class Edge(IntEnum):
    EXIT = 0
    ENTRY = 1
    # `kvm_vcpu_wakeup`: the end of a halt.
    WAKEUP = 2


def halts(edges: Fields, reasons: Names) -> tuple[Int64s, Int64s]:
    """Return when each halt began and ended. A halt with an interrupt pending is only an exit."""
    is_halt = np.array([name.lower() in _HALTS for name in reasons.all] + [False])
    rows = np.flatnonzero(is_halt[edges["reason"][:-1]])
    end = Edge.WAKEUP if (edges["edge"] == Edge.WAKEUP).any() else Edge.ENTRY
    rows = rows[edges["edge"][rows + 1] == end]
    return edges["time"][rows], edges["time"][rows + 1]


def with_first_run(threads: Fields, edges: Fields) -> Fields:
    """A thread has no state until it first switches, which on a CPU of its own may be never."""
    if not len(times := edges["time"]):
        return threads
    end = threads["time"].min() if len(threads["time"]) else times[-1]
    if end <= times[0]:
        return threads
    run = {"time": times[0], "end": end, "state": State.RUNNING, "cpu": edges["cpu"][0]}
    return join([{name: np.array([value]) for name, value in run.items()}, threads])


def vcpu_states(threads: Fields, halt_starts: Int64s, halt_ends: Int64s) -> Fields:
    """A vCPU is in its thread's state, but polls from a halt until that ends or it is switched out.

    The host's CPU is busy meanwhile, and the guest idle.
    """
    threads = take(threads, np.argsort(threads["time"], kind="stable"))
    starts, ends = threads["time"], threads["end"]
    one_key = np.zeros(len(starts), np.int64)
    runs = Timeline(np.where(threads["state"] == State.RUNNING, 0, NONE), starts, ends)
    run = runs.at(np.zeros(len(halt_starts), np.int64), halt_starts)
    halt_ends = np.minimum(halt_ends, np.append(ends, 0)[run])
    pieces = Timeline(np.minimum(run, 0), halt_starts, halt_ends).cut(one_key, starts, ends)
    states = np.where(
        pieces.row == NONE, _OF_THREAD_STATE[threads["state"][pieces.whole]], _POLLING
    )
    cpus = threads["cpu"][pieces.whole]
    return {"time": pieces.start, "end": pieces.end, "state": states, "cpu": cpus}


def state_columns(states: Fields) -> Columns:
    has_cpu = np.isin(states["state"], (_RUNNING, _RUNNABLE, _POLLING))
    return {
        "raw_ts": states["time"],
        "_raw_end": states["end"],
        "cpu": null_if_negative(np.where(has_cpu, states["cpu"], NONE)),
        "state": labels(states["state"], _STATES),
        "prev_state": labels(np.append(NONE, states["state"][:-1]), _STATES),
    }


def exit_columns(edges: Fields, states: Fields, reasons: Names) -> Columns:
    """An exit lasts to the next entry. Its end is unknown if records were lost meanwhile."""
    edges = take(edges, edges["edge"] != Edge.WAKEUP)
    rows = np.flatnonzero(edges["edge"] == Edge.EXIT)
    starts = edges["time"][rows]
    ends = np.append(np.where(edges["edge"] == Edge.ENTRY, edges["time"], NONE), NONE)[rows + 1]
    lost = take(states, states["state"] == _LOST)
    ends[Coverage(lost["time"], lost["end"]).within(starts, np.maximum(ends, starts)) > 0] = NONE
    return {
        "raw_ts": starts,
        "_raw_end": null_if_negative(ends),
        "category": "vmexit",
        "name": reasons.column(edges["reason"][rows]),
        "cpu": null_if_negative(edges["cpu"][rows]),
    }
