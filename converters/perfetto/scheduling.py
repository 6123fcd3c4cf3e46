"""Thread states as the kernel events from which Perfetto builds its own CPU and thread tracks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, filtered, is_in, is_valid, nullable, to_numpy
from tracekit.columns.strings import map_to_ids, used_text
from tracekit.converters.perfetto.packets import Job, packets
from tracekit.converters.protobuf.columns import Fields, Repeated
from tracekit.converters.timeline.canvas import Canvas
from tracekit.model.diagnostics import Problem

OVERLAPPING_RUNS = Problem(
    "thread_runs_not_drawn",
    "warning",
    "{count} runs of threads on {machine} are not drawn, because their CPU is already busy;"
    " if two captures cover the same time, choose one with --only",
)

_IDLE_TID = 0
_IDLE_NAME = "swapper"
_NORMAL_PRIORITY = 120
# `prev_state` as Perfetto reads it when a trace states no kernel version.
_TASK_STATES = {
    "runnable": 0,
    "running": 0,
    "sleeping": 0x1,
    "uninterruptible": 0x2,
    "stopped": 0x4,
    "dead": 0x10,
    "idle": 0x402,
}
# Perfetto has no unknown state. It shows this one, which no thread is really in, as "No Load".
_UNKNOWN_STATE = 0x400


@dataclass(frozen=True)
class _RunEnd:
    ts: int
    state: int


class Scheduler:
    """One machine's switches. On each CPU, a batch's runs must follow those of the batch before.

    The switch that ends a CPU's latest run is held back, since the next run may begin with it.
    """

    def __init__(self, canvas: Canvas, machine: str, header: Fields, origin: int) -> None:
        self._report = partial(canvas.report, OVERLAPPING_RUNS, machine=machine)
        self._header = header
        self._origin = origin
        self._ends: dict[int, _RunEnd] = {}

    def add(self, states: pa.RecordBatch) -> Iterator[Job]:
        woken = is_in(states["state"], "runnable") & is_valid(states["waker_tid"])
        if woken.any():
            yield partial(self._wakings, filtered(states, woken))
        cpu, ts, dur = to_numpy(states["cpu"]), to_numpy(states["ts"]), to_numpy(states["dur"], 0)
        rows = np.flatnonzero(is_in(states["state"], "running") & (cpu >= 0))
        rows = rows[np.lexsort((dur[rows], ts[rows], cpu[rows]))]
        for of_cpu in np.split(rows, np.flatnonzero(np.diff(cpu[rows])) + 1):
            if len(of_cpu):
                yield from self._add_runs(int(cpu[of_cpu[0]]), states.take(nullable(of_cpu)))

    def finish(self) -> list[memoryview]:
        return [self._switch_to_idle(cpu, end) for cpu, end in self._ends.items()]

    def _add_runs(self, cpu: int, runs: pa.RecordBatch) -> Iterator[Job]:
        starts = to_numpy(runs["ts"]) - self._origin
        ends = starts + to_numpy(runs["dur"], 0)
        if cpu not in self._ends:
            # A compact switch names no previous thread, so the importer would skip the first.
            first = self._ends[cpu] = _RunEnd(int(starts[0]), _TASK_STATES["runnable"])
            yield lambda: [self._first_switch(cpu, first.ts)]
        before = self._ends[cpu]
        free = starts >= np.maximum.accumulate(np.append(before.ts, ends[:-1]))
        if not free.all():
            self._report(len(free) - int(free.sum()))
            runs, starts, ends = filtered(runs, free), starts[free], ends[free]
        if len(runs):
            states = map_to_ids(lambda s: _TASK_STATES.get(s, _UNKNOWN_STATE), runs["_end_state"])
            self._ends[cpu] = _RunEnd(int(ends[-1]), int(states[-1]))
            ends, states = np.append(before.ts, ends[:-1]), np.append(before.state, states[:-1])
            yield partial(self._switches, cpu, runs, ends, states)

    def _switches(
        self, cpu: int, runs: pa.RecordBatch, ends_before: Array, states_before: Array
    ) -> list[memoryview]:
        """Switch to each run, by way of the idle task if the run before it ended earlier."""
        starts = to_numpy(runs["ts"]) - self._origin
        after_gap = starts > ends_before
        wanted = np.column_stack([after_gap, np.ones_like(after_gap)])

        def interleaved(to_idle: Array | int, to_run: Array) -> Array:
            return np.column_stack(np.broadcast_arrays(to_idle, to_run))[wanted]

        name_codes, names = used_text(runs["comm"])
        priorities = to_numpy(runs["_priority"], _NORMAL_PRIORITY)
        columns = {
            "switch_timestamp": np.diff(interleaved(ends_before, starts), prepend=0),
            "switch_prev_state": interleaved(states_before, np.where(after_gap, 0, states_before)),
            "switch_next_pid": interleaved(_IDLE_TID, to_numpy(runs["tid"])),
            "switch_next_prio": interleaved(_NORMAL_PRIORITY, priorities),
            "switch_next_comm_index": interleaved(0, name_codes + 1),
        }
        compact = {
            "intern_table": [_IDLE_NAME, Repeated.in_one_row(len(names), names)],
            **{name: Repeated.in_one_row(len(values), values) for name, values in columns.items()},
        }
        return [self._bundles({"cpu": cpu, "compact_sched": compact})]

    def _first_switch(self, cpu: int, ts: int) -> memoryview:
        switch = {
            "prev_comm": _IDLE_NAME,
            "prev_pid": _IDLE_TID,
            "next_comm": _IDLE_NAME,
            "next_pid": _IDLE_TID,
            "next_prio": _NORMAL_PRIORITY,
        }
        event = {"timestamp": ts, "pid": _IDLE_TID, "sched_switch": switch}
        return self._bundles({"cpu": cpu, "event": event})

    def _switch_to_idle(self, cpu: int, end: _RunEnd) -> memoryview:
        compact = {
            "intern_table": _IDLE_NAME,
            "switch_timestamp": end.ts,
            "switch_prev_state": end.state,
            "switch_next_pid": _IDLE_TID,
            "switch_next_prio": _NORMAL_PRIORITY,
            "switch_next_comm_index": 0,
        }
        return self._bundles({"cpu": cpu, "compact_sched": compact})

    def _wakings(self, rows: pa.RecordBatch) -> list[memoryview]:
        """Write whole events: a compact one is credited to whoever seems to be on its CPU."""
        waking = {
            "comm": rows["comm"].dictionary_decode(),
            "pid": rows["tid"],
            "prio": rows["_priority"],
            "target_cpu": rows["cpu"],
        }
        ts = to_numpy(rows["ts"]) - self._origin
        event = {"timestamp": ts, "pid": rows["waker_tid"], "sched_waking": waking}
        return [self._bundles({"cpu": to_numpy(rows["_waker_cpu"], 0), "event": event}, len(rows))]

    def _bundles(self, bundle: Fields, rows: int = 1) -> memoryview:
        return packets({**self._header, "ftrace_events": bundle}, rows)
