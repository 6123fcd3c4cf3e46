"""Reading what containment compares: a capture's events, and when each vCPU did not run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import is_in, is_valid, to_numpy
from tracekit.correlate.clocks.case import Case, Clock
from tracekit.correlate.clocks.gaps import ANY_LANE, Events, Gaps, complement
from tracekit.correlate.clocks.links import Floats

_BURST_NS = 20e3
_MOST_EVENTS = 1 << 19
_STOPPED = ("runnable", "blocked", "offline")


@dataclass(frozen=True)
class Schedule:
    """A domain in one xentrace. Its gaps are the times at which each vCPU did not run."""

    trace: Clock
    domain: int
    gaps: Gaps

    def in_lanes(self, events: Events) -> Events:
        """An event on a CPU that matches no vCPU may have been on any."""
        return Events(events.times, np.where(self.gaps.knows(events.lanes), events.lanes, ANY_LANE))


def read_events(case: Case, clock: Clock) -> Events:
    """Keep the edges of each burst: its inside says nothing more."""
    times, lanes = [], []
    for table, columns in (("samples", ["raw_ts", "cpu"]), ("packets", ["raw_ts"])):
        for batch in case.tables.batches(table, columns, clock.source):
            cpus = to_numpy(batch["cpu"]) if "cpu" in columns else np.full(len(batch), ANY_LANE)
            timed = is_valid(batch["raw_ts"])
            elapsed, cpus = clock.elapsed(batch["raw_ts"])[timed], cpus[timed]
            order = np.lexsort((elapsed, cpus))
            is_edge = np.abs(np.diff(elapsed[order], prepend=-np.inf, append=np.inf)) > _BURST_NS
            kept = order[is_edge[:-1] | is_edge[1:]]
            times.append(elapsed[kept])
            lanes.append(cpus[kept])
    return Events.sorted(np.concatenate(times), np.concatenate(lanes)).at_most(_MOST_EVENTS)


def read_schedules(case: Case, trace: Clock) -> Iterator[Schedule]:
    stopped: dict[int, dict[int, list[Floats]]] = defaultdict(lambda: defaultdict(list))
    columns = ["raw_ts", "_raw_end", "domain", "vcpu", "state"]
    for batch in case.tables.batches("vcpu_states", columns, trace.source):
        rows = np.flatnonzero(is_in(batch["state"], *_STOPPED) & is_valid(batch["_raw_end"]))
        keys = (
            to_numpy(batch["domain"])[rows].astype(np.int64) << 32 | to_numpy(batch["vcpu"])[rows]
        )
        order = np.argsort(keys, kind="stable")
        spans = np.array([trace.elapsed(batch[name])[rows[order]] for name in columns[:2]])
        names, firsts = np.unique(keys[order], return_index=True)
        for key, part in zip(names.tolist(), np.split(spans, firsts[1:], axis=1), strict=False):
            stopped[key >> 32][key & 0xFFFFFFFF].append(part)
    for number, vcpus in sorted(stopped.items()):
        spans_of = {vcpu: np.concatenate(parts, axis=1) for vcpu, parts in vcpus.items()}
        yield Schedule(trace, number, _gaps(spans_of))


def _gaps(stopped: dict[int, Floats]) -> Gaps:
    """Time in no state, or in a lost one, is time in which the vCPU may have run."""
    first = min(float(spans[0].min()) for spans in stopped.values())
    last = max(float(spans[1].max()) for spans in stopped.values())
    free = {vcpu: complement(spans[0], spans[1], first, last) for vcpu, spans in stopped.items()}
    starts, ends = np.concatenate(list(free.values()), axis=1)
    free[ANY_LANE] = starts, ends
    return Gaps(
        {lane: complement(*spans, first, last) for lane, spans in free.items()}, first, last
    )
