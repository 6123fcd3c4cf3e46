"""What a rule works with: the parts of hops that are still unclaimed, and what is known of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, Mask, to_numpy
from tracekit.columns.intervals import Timeline, key_of
from tracekit.columns.rows import NONE, Fields, Rows, changes, join
from tracekit.correlate.scheduling import Intervals, Scheduling, State, StateIndex
from tracekit.correlate.waits.segments import Segments
from tracekit.correlate.waits.turns import Turns
from tracekit.model.catalog.waits import KINDS, REASONS

KIND = {name: code for code, name in enumerate(KINDS)}
REASON = {name: code for code, name in enumerate(REASONS)}

# Columns of `waits`, each with a number for every part or one for all. `NONE` is null. Text is
# numbered by `KIND`, `REASON`, or else `Scheduling.names`, in which machines keep their numbers.
Labels = dict[str, Int64s | int]


@dataclass(frozen=True)
class Parts(Rows):
    """Disjoint stretches of hops. In each, one thread and one vCPU stay in one state.

    `hop` and `segment` are rows of the `Context`, and `thread` and `vcpu` of its `Scheduling`.
    Where the packet's own thread slept until another woke it, `thread` is that other, and `waiter`
    is the sleep. Elsewhere the two are the same. `whole` is the part's row before the rule at hand
    cut it.
    """

    start: Int64s
    end: Int64s
    whole: Int64s
    hop: Int64s
    segment: Int64s
    waiter: Int64s
    thread: Int64s
    vcpu: Int64s

    @classmethod
    def of(cls, starts: Int64s, ends: Int64s, hops: Int64s) -> "Parts":
        rows, unknown = np.arange(len(hops)), np.full(len(hops), NONE)
        return cls(starts, ends, rows, hops, rows, unknown, unknown, unknown)

    def cut(self, timeline: Timeline, keys: Int64s) -> tuple["Parts", Int64s]:
        """Cut each part wherever the row of its key changes. Also return those rows."""
        pieces = timeline.cut(keys, self.start, self.end)
        parts = self if len(pieces.whole) == len(self) else self[pieces.whole]
        return replace(parts, start=pieces.start, end=pieces.end), pieces.row

    def cut_with(
        self, values: Int64s, timeline: Timeline, keys: Int64s
    ) -> tuple["Parts", Int64s, Int64s]:
        """Do as `cut` does, and carry along a value for each part."""
        pieces = timeline.cut(keys, self.start, self.end)
        parts = replace(self[pieces.whole], start=pieces.start, end=pieces.end)
        return parts, pieces.row, values[pieces.whole]

    def without(self, claimed: "Parts") -> "Parts":
        """Return what is left. `claimed` was cut and chosen from these parts, and is in order."""
        rest, wholes = self, claimed.whole
        if len(claimed):
            since = np.where(changes(wholes), self.start[wholes], np.roll(claimed.end, 1))
            gaps = since != claimed.start
            before = replace(self[wholes[gaps]], start=since[gaps], end=claimed.start[gaps])
            after = replace(self, start=self.start.copy())
            after.start[wholes] = claimed.end
            rest = Parts.joined([before, after[after.start != after.end]])
        return replace(rest, whole=np.arange(len(rest)))


class Claim(NamedTuple):
    """The time that a rule explains, and what to say of it."""

    parts: Parts
    labels: Labels


@dataclass(frozen=True)
class Context:
    """A batch of `hops` that holds whole exchanges, and the states at its time.

    Where no scheduling was recorded, `segments` is empty.
    """

    index: StateIndex
    hops: pa.RecordBatch
    segments: Segments
    scheduling: Scheduling
    # By machine: the reason to give where none of its states is known.
    why_no_state: Int64s

    @cached_property
    def turns(self) -> Turns:
        return Turns(self.segments, to_numpy(self.hops["exchange"]), self.scheduling)

    def clock_error(self, parts: Parts, sources: Int64s) -> Int64s:
        """Bound the error between each part's packets and a source. `NONE` is no bound."""
        return self.index.errors[self.segments.observer[parts.segment], sources]

    def with_queues(
        self, parts: Parts, threads: Int64s, states: Int64s, rows: Intervals
    ) -> tuple[Parts, Int64s]:
        """Cut parts wherever their thread moved as it waited. Also return the CPU it waited for.

        For each part, `threads` has that thread's key and `states` its wait in `rows`.
        """
        moves = self.scheduling.migrations
        by_thread = moves.timeline(key_of(moves.machine, moves.tid))
        parts, moved, states = parts.cut_with(states, by_thread, threads)
        waits, moves = rows[states], moves[moved]
        cpus = np.where((moved != NONE) & (moves.end <= waits.end), moves.cpu, waits.cpu)
        return parts, np.where(waits.state == State.RUNNABLE, cpus, NONE)

    def thread_labels(self, parts: Parts) -> Labels:
        """Say which thread had each part."""
        thread = self.scheduling.threads[parts.thread]
        return {
            "machine": thread.machine,
            "tid": thread.tid,
            "_comm": thread.comm,
            "_error_ns": self.clock_error(parts, thread.source),
        }

    def holder_labels(self, rows: Int64s) -> Labels:
        """Say who held a CPU, given rows of `Scheduling.holders`."""
        holder = self.scheduling.holders[rows]
        return {
            "holder_machine": holder.machine,
            "holder_domain": holder.domain,
            "holder_tid": holder.tid,
            "_holder": holder.name,
        }


def join_waits(batches: Sequence[Mapping[str, Int64s | int]]) -> Fields:
    """Concatenate waits in numbers. A column that a batch lacks is `NONE` there."""
    names = sorted({name for batch in batches for name in batch})
    return join(
        [
            {name: np.broadcast_to(batch.get(name, NONE), np.shape(batch["ts"])) for name in names}
            for batch in batches
        ]
    )


def first_true(default: Int64s | int, *cases: tuple[Mask, Int64s | int]) -> Int64s:
    """Choose for each row the value of the first case that holds."""
    return np.select([test for test, _ in cases], [value for _, value in cases], default)
