"""vCPU states and VM exits, and whose records each CPU is writing."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, labels, null_if_negative
from tracekit.columns.strings import name_values
from tracekit.formats.xentrace import problems
from tracekit.formats.xentrace._framing import Numbering
from tracekit.formats.xentrace._tracking import Action, Tracker
from tracekit.formats.xentrace.decoding import Event
from tracekit.formats.xentrace.dialect import Dialect
from tracekit.formats.xentrace.fields import exit_names, state_changes
from tracekit.formats.xentrace.first_pass import FirstPass
from tracekit.formats.xentrace.merging import Chunk
from tracekit.formats.xentrace.names import IDLE_DOMAIN, STATES
from tracekit.model.reading import Sink

_RUNNING = STATES.index("running")
_VCPU_BITS = 16
_INTERRUPTION = np.dtype([(name, np.int64) for name in ("due", "time", "action", "cpu", "vcpu")])


@dataclass(frozen=True)
class Steps:
    """What each row of a chunk means to the tracker. `keys` name a vCPU where `named` is 1."""

    actions: Array
    values: Array
    keys: Array
    named: Array

    def add(self, event: Event, actions: Array | int, domains: Array, vcpus: Array) -> None:
        self.actions[event.rows] = actions
        self.keys[event.rows] = _keys(domains, vcpus)
        self.named[event.rows] = (domains | vcpus) >= 0


def steps_of(chunk: Chunk, events: Sequence[Event]) -> Steps:
    steps = Steps(*(np.zeros(len(chunk), kind) for kind in ("u1", "u4", "u4", "u1")))
    for event in events:
        if event.name == "runstate_change":
            domains, (old, new) = event.ids("domain"), state_changes(event)
            if_idle = np.where(new == _RUNNING, Action.IDLE, Action.NOTHING)
            actions = np.where(domains == IDLE_DOMAIN, if_idle, Action.CHANGE)
            steps.add(event, actions, domains, event.ids("vcpu"))
            steps.values[event.rows] = old << 2 | new
        elif event.name == "runstate_continue":
            domains = event.ids("domain")
            actions = np.where(domains == IDLE_DOMAIN, Action.IDLE, Action.CONTINUE)
            steps.add(event, actions, domains, event.ids("vcpu"))
        elif event.name == "sched_switch":
            steps.add(event, Action.SWITCH, event.ids("next_domain"), event.ids("next_vcpu"))
        elif event.name == "sched_switch_continue":
            steps.add(event, Action.SWITCH, event.ids("domain"), event.ids("vcpu"))
        elif event.name == "vmexit":
            steps.actions[event.rows] = Action.EXIT
            steps.values[event.rows] = event.fields["reason"]
        elif event.name == "vmentry":
            steps.actions[event.rows] = Action.ENTRY
    return steps


def _keys(domains: Array, vcpus: Array) -> Array:
    keys: Array = domains.astype(np.uint32) << _VCPU_BITS | vcpus.astype(np.uint16)
    return keys


class Vcpus:
    """The vCPUs seen so far, by number. Number -1 is an unknown one."""

    def __init__(self) -> None:
        self._numbering = Numbering(problems.MAX_VCPUS)
        self._domains = self._vcpus = np.full(1, -1, np.int16)

    def number(self, keys: Array, named: Array) -> Array:
        numbers = self._numbering.number(keys, named)
        if len(seen := self._numbering.keys()) >= len(self._domains):
            self._domains = np.append(seen >> _VCPU_BITS, -1).astype(np.int16)
            self._vcpus = np.append(seen, -1).astype(np.int16)
        return numbers

    def columns(self, numbers: Array) -> dict[str, pa.Array]:
        return {
            "domain": null_if_negative(self._domains.take(numbers)),
            "vcpu": null_if_negative(self._vcpus.take(numbers)),
        }

    def tracks(self, numbers: Array, cpus: Array, what: str) -> pa.DictionaryArray:
        """Name a track for each row's vCPU, or for its CPU where the vCPU is unknown."""

        def name(place: int) -> str:
            if place < 0:
                return f"pCPU {~place} {what}"
            return f"d{self._domains[place]}v{self._vcpus[place]} {what}"

        return name_values(np.where(numbers >= 0, numbers, ~cpus), name)


class Tracking:
    """Feeds a `Tracker` with chunks in order, and emits what it closes."""

    def __init__(self, found: FirstPass, dialect: Dialect, gaps: Array, sink: Sink) -> None:
        self.vcpus = Vcpus()
        self._found, self._dialect, self._sink = found, dialect, sink
        self._tracker = Tracker(problems.MAX_VCPUS, found.cpus["first"], self._interruptions(gaps))

    def follow(self, chunk: Chunk, steps: Steps) -> Array:
        """Return the number of the vCPU that runs on each row's CPU."""
        numbers = self.vcpus.number(steps.keys, steps.named)
        needs_vcpu = (steps.actions == int(Action.CHANGE)) | (steps.actions == int(Action.CONTINUE))
        self._sink.report(problems.VCPU_LIMIT, int(np.count_nonzero(needs_vcpu & (numbers < 0))))
        owners, intervals, exits = self._tracker.follow(
            chunk.times, chunk.cpus, steps.actions, numbers, steps.values
        )
        self._emit(intervals, exits)
        return owners

    def finish(self) -> None:
        # In a cut file, the records that would have ended the open states may be missing.
        last_time = -1 if self._found.broken[-1] else self._found.last_time
        self._emit(*self._tracker.finish(last_time))
        cause = "records are missing, as when only some CPUs are traced (xentrace -c)"
        if self._tracker.skew:
            cause = f"the CPUs' clocks seem to differ by up to {self._tracker.skew} cycles"
        self._sink.report(problems.STATE_CONFLICT, self._tracker.conflicts, cause=cause)

    def _interruptions(self, gaps: Array) -> Array:
        """A gap starts, and a CPU ends, after the records of that time. A gap ends before them."""
        starts, ends = gaps["start"], gaps["end"]
        named = (gaps["domain"] >= 0) & (gaps["domain"] <= IDLE_DOMAIN) & (gaps["vcpu"] >= 0)
        resumed = self.vcpus.number(_keys(gaps["domain"], gaps["vcpu"]), named.view(np.uint8))
        # Without runstate records, nothing would ever end a state.
        has_states = bool(self._dialect.kinds_of("runstate_change", "runstate_continue"))
        resume = np.where(gaps["domain"] == IDLE_DOMAIN, Action.IDLE, Action.RESUME)
        last_times = self._found.cpus["last"]
        cpus = np.flatnonzero(last_times > 0)
        parts: list[tuple[Array | int, ...]] = [
            (np.minimum(starts + 1, ends), starts, Action.GAP_START, gaps["cpu"], -1),
            (ends, ends, Action.GAP_END, gaps["cpu"], -1),
            (ends, ends, resume if has_states else Action.SWITCH, gaps["cpu"], resumed),
            (last_times[cpus] + 1, last_times[cpus], Action.CPU_END, cpus, -1),
        ]
        rows = np.concatenate([np.stack(np.broadcast_arrays(*part), axis=1) for part in parts])
        steps = rows.astype(np.int64).view(_INTERRUPTION).ravel()
        return steps[np.lexsort((steps["time"], steps["due"]))]

    def _emit(self, intervals: Array, exits: Array) -> None:
        counted = intervals["counted"].astype(np.bool_)
        self._emit_states("vcpu_states", intervals.compress(counted))
        self._emit_states("_vcpu_edge_states", intervals.compress(~counted))
        if len(exits):
            self._sink.emit(
                "slices",
                {
                    "raw_ts": exits["start"].copy(),
                    "_raw_end": null_if_negative(exits["end"]),
                    "track": self.vcpus.tracks(exits["vcpu"], exits["cpu"], "VM exits"),
                    "category": "vmexit",
                    "name": exit_names(exits["reason"], self._dialect),
                    "cpu": exits["cpu"].astype(np.int16),
                    **self.vcpus.columns(exits["vcpu"]),
                },
            )

    def _emit_states(self, table: str, intervals: Array) -> None:
        if len(intervals):
            self._sink.emit(
                table,
                {
                    "raw_ts": intervals["start"].copy(),
                    "_raw_end": intervals["end"].copy(),
                    **self.vcpus.columns(intervals["vcpu"]),
                    "cpu": null_if_negative(intervals["cpu"].astype(np.int16)),
                    "state": labels(intervals["state"], STATES),
                    "prev_state": labels(intervals["prev_state"], STATES),
                },
            )
