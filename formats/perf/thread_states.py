"""Each thread's states, as intervals between its transitions."""

from collections.abc import Mapping

import numpy as np

from tracekit.columns.arrow import Array, Int64s, labels, null_if_negative, nullable
from tracekit.columns.groups import distinct
from tracekit.columns.rows import Fields, join, take
from tracekit.formats.perf import problems
from tracekit.formats.perf._scheduling import End, Step, follow
from tracekit.formats.perf.losses import Gaps
from tracekit.formats.perf.threads import IDLE_TID, Threads
from tracekit.formats.perf.tracepoints import Hits
from tracekit.formats.perf.transitions import (
    SWITCH,
    State,
    from_switches,
    from_wakeups,
    transitions,
    wakeup_tracepoints,
)
from tracekit.model.reading import Sink

_STATE_NAMES = [state.name.lower() for state in State]
_AFTER_ALL = 1 << 62


class ThreadStates:
    """States that are still open after a window are replayed at the start of the next.

    A state is `lost` from where a gap begins until the thread is next seen. So is the whole of a
    state whose end the file misses, as it does for threads that were not being recorded.
    """

    def __init__(self, tracepoints: set[str], threads: Threads, gaps: Gaps, sink: Sink) -> None:
        """Give the tracepoints to follow. Without `sched_switch`, `add` needs switch records."""
        self.drawn = wakeup_tracepoints(tracepoints) | ({SWITCH} & tracepoints)
        self._threads, self._gaps, self._sink = threads, gaps, sink
        self._open = transitions(np.zeros(0, np.int64))
        self._gaps_done = 0

    def add(self, hits: Mapping[str, Hits], switch_records: Fields | None) -> None:
        parts = [] if switch_records is None else [switch_records]
        for name in sorted(self.drawn & hits.keys()):
            if name == SWITCH:
                parts += from_switches(hits[name], self._threads)
            else:
                parts.append(from_wakeups(hits[name], self._threads))
        if parts and any(len(part["time"]) for part in parts):
            latest = max(part["time"].max(initial=0) for part in parts)
            self._advance(join([*parts, self._gaps_before(latest)]))

    def finish(self, last_time: int) -> None:
        """End the open states with the recording."""
        self._advance(self._gaps_before(last_time))
        count = len(self._open["time"])
        self._emit(self._open, np.full(count, last_time), np.full(count, -1))

    def _gaps_before(self, time: int) -> Fields:
        due = slice(self._gaps_done, int(np.searchsorted(self._gaps.starts, time)))
        self._gaps_done = max(due.start, due.stop)
        starts, cpus = self._gaps.starts[due], self._gaps.cpus[due]
        return transitions(starts, rank=_AFTER_ALL, step=Step.GAP, state=State.LOST, cpu=cpus)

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
        self._sink.report(problems.MISSING_SWITCHES, int(missed.sum()))

        # What follows a gap is a state of its own. Other lost states just last to the next row.
        split = np.flatnonzero(at_gap & ~was_lost)
        remainder = take(states, split) | {"time": rows["time"][enders[split]]}
        _mark_lost(remainder, np.arange(len(split)))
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
            "_end_state": labels(np.where(states == State.RUNNING, next_states, -1), _STATE_NAMES),
            "_priority": null_if_negative(rows["priority"]),
        }
        self._sink.emit("thread_states", columns)


def _mark_lost(states: Fields, rows: Int64s) -> None:
    states["state"][rows], states["step"][rows] = State.LOST, Step.WAIT
    states["waker_tid"][rows] = states["waker_cpu"][rows] = -1
