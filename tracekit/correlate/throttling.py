"""Derive `_throttles`: the times at which a cgroup had used up its CPU quota.

The kernel logs no event for that. Its threads are runnable while their CPU idles, or runs what it
would not prefer, and they all resume when the next period begins.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, Mask, is_in, null_if_negative, to_numpy
from tracekit.columns.groups import distinct_by_hash, rows_by_key
from tracekit.columns.intervals import MILLISECOND, Stretches, key_of
from tracekit.columns.rows import NO_ROWS, NONE, Rows
from tracekit.correlate.scheduling import (
    SLOWEST_WAKE_NS,
    SWITCH_NS,
    Scheduling,
    State,
    StateIndex,
    spans_of,
)
from tracekit.model.tables import DerivedSink

# The kernel's default period, and the others that people set. It allows 1 ms to 1 s.
_DEFAULT_PERIOD_NS = 100 * MILLISECOND
_PERIODS_NS = np.array([1000, 500, 250, 200, 100, 50, 40, 25, 20, 10, 5]) * MILLISECOND
# How late a period's timer can be: 6 ms on a loaded emulator. For a short period, an eighth of it.
_LATEST_TIMER_NS = 6 * MILLISECOND
# The share of the intervals between ends that must be whole periods, and how many of them rule out
# chance: for the default period, for any other, and where no CPU was ever idle.
_ON_GRID = 0.85
_FEWEST_AT_DEFAULT, _FEWEST_AT_OTHER, _FEWEST_IF_BUSY = 1, 6, 4
# A cgroup overruns its quota by up to a tick on each CPU. The lab's 20 ms came to 18.5 to 21.5, and
# a quota as small as the usual tick of 4 ms can come to twice itself.
_QUOTA_SPREAD, _TICK_NS = 0.3, 4 * MILLISECOND
# These bound the work and the memory.
_PERIODS_MEASURED, _BATCH_WAITS = 32, 1 << 14


@dataclass(frozen=True)
class _Waits(Rows):
    """Long waits of threads, up to when any thread of their `group` got that CPU."""

    start: Int64s
    end: Int64s
    source: Int64s
    tid: Int64s
    group: Int64s
    cgroup: Int64s
    comm: Int64s
    was_idle: Mask
    # It lost its CPU to the idle task, which nothing but a limit explains.
    is_proof: Mask
    # The CPU was taken from another thread for it. A neighbour's burst ends in a sleep instead.
    displaced: Mask


def derive_throttles(index: StateIndex, sink: DerivedSink) -> None:
    if not (parts := list(_long_waits(index))):
        return
    every, topology = _Waits.joined(parts), index.topology
    for _, rows in rows_by_key(distinct_by_hash(every.source, every.group)[0]):
        waits = every[rows]
        is_throttled, period, quota = _judge(waits, index)
        if is_throttled.any():
            waits, source = waits[is_throttled], int(waits.source[0])
            cgroup, comm = int(waits.cgroup[0]), int(waits.comm[0])
            machine, name = topology.machine_of_source[source], index.names[comm]
            if cgroup != NONE:
                name = topology.container_label(topology.names[machine], index.names[cgroup])
            guests, vcpus = topology.guests_of_threads(np.full(len(waits), machine), waits.tid)
            if guests[0] != NONE and (guests == guests[0]).all():
                name = topology.names[guests[0]]
            ids = {"tid": waits.tid, "domain": topology.domain[guests], "vcpu": vcpus}
            columns = {"ts": waits.start, "dur": waits.end - waits.start}
            columns |= {key: null_if_negative(each.astype(np.int32)) for key, each in ids.items()}
            origin = {"source": topology.sources[source], "machine": topology.names[machine]}
            limit = {"name": name, "period_ns": period, "quota_ns": quota}
            sink.emit("_throttles", {**columns, **limit, **origin})


def _judge(waits: _Waits, index: StateIndex) -> tuple[Mask, int | None, int | None]:
    """Tell which of a group's waits were throttling, and the period and quota if they show."""
    idle, is_long = waits.was_idle, waits.end - waits.start > _TICK_NS
    if idle.any():
        # A short wait may be a late wake-up, and would only blur the grid.
        ends = waits.end[idle & is_long]
        fewest = np.where(_PERIODS_NS == _DEFAULT_PERIOD_NS, _FEWEST_AT_DEFAULT, _FEWEST_AT_OTHER)
        periods = [
            p for p, n in zip(_PERIODS_NS.tolist(), fewest, strict=True) if _fits(ends, p, n)
        ]
    else:
        ends = waits.end[is_long]
        fits = _fits(ends, _DEFAULT_PERIOD_NS, _FEWEST_IF_BUSY) and waits.displaced.mean() > 0.5
        periods = [_DEFAULT_PERIOD_NS] * int(fits)
    if not periods:
        return idle & waits.is_proof.any(), None, None
    ends = np.unique(ends)
    quota = _quota(waits, ends[-_PERIODS_MEASURED:], periods[0], index)
    since: Int64s = ends[np.searchsorted(ends, waits.end).clip(max=len(ends) - 1)]
    since -= waits.end
    chosen = idle | _is_whole_periods(since, periods[0])
    # A guest's idle vCPU that waits for its host can look the same, but has no steady quota.
    return chosen & (quota is not None or waits.is_proof.any()), periods[0], quota


def _fits(ends: Int64s, period: int, fewest: int) -> bool:
    steps = np.diff(np.sort(ends)).astype(np.int64)
    steps = steps[steps > min(_LATEST_TIMER_NS, period // 2)]
    return len(steps) >= fewest and _is_whole_periods(steps, period).mean() >= _ON_GRID


def _is_whole_periods(times: Int64s, period: int) -> Mask:
    offsets = (times + period // 2) % period - period // 2
    is_whole: Mask = abs(offsets) <= min(_LATEST_TIMER_NS, period // 8)
    return is_whole


def _quota(waits: _Waits, ends: Int64s, period: int, index: StateIndex) -> int | None:
    """Return the CPU time that the group had in the period before each end, if that is steady."""
    threads = Scheduling(index, Stretches(ends - period, ends)).threads
    is_own = (threads.group == waits.group[0]) & (threads.source == waits.source[0])
    runs = threads[is_own & (threads.state == State.RUNNING)]
    used = [
        (runs.end.clip(end - period, end) - runs.start.clip(end - period, end)).sum()
        for end in ends
    ]
    low, median, high = np.percentile(used, (20, 50, 80))
    # Only the default period is likely enough to need no more proof than that.
    spread = max(_QUOTA_SPREAD * median, _TICK_NS * (period == _DEFAULT_PERIOD_NS))
    return int(median) if high - low < spread else None


def _long_waits(index: StateIndex) -> Iterator[_Waits]:
    """Only a recording of whole CPUs shows that one idled. In it, the idle task wakes threads."""
    spans, whole = [(NO_ROWS, NO_ROWS)], set()
    for source, name in enumerate(index.topology.sources):
        for batch in index.tables.batches(
            "thread_states", ["ts", "dur", "state", "waker_tid"], name
        ):
            starts, ends = spans_of(batch)
            is_long = is_in(batch["state"], "runnable") & (ends - starts >= SLOWEST_WAKE_NS)
            spans.append((starts[is_long], ends[is_long]))
            if not to_numpy(batch["waker_tid"]).all():
                whole.add(source)
    starts, ends = map(np.concatenate, zip(*spans, strict=True))
    order = np.argsort(starts)
    for first in range(0, len(order) if whole else 0, _BATCH_WAITS):
        rows = order[first : first + _BATCH_WAITS]
        scheduling = Scheduling(index, Stretches(starts[rows], ends[rows]))
        threads = scheduling.threads
        chosen = (threads.state == State.RUNNABLE) & np.isin(threads.start, starts[rows])
        yield _without_own_runs(scheduling, chosen & np.isin(threads.source, list(whole)))


def _without_own_runs(scheduling: Scheduling, chosen: Mask) -> _Waits:
    """Once a thread of the group runs on a CPU, the others there only queue behind it."""
    threads, holders = scheduling.threads, scheduling.holders_by_cpu
    cpus = key_of(threads.machine, threads.cpu)
    queues, _ = distinct_by_hash(cpus, threads.group)
    rows = np.flatnonzero(chosen & (cpus >= 0))
    own_runs = threads.timeline(queues, threads.state == State.RUNNING)
    pieces = own_runs.cut(queues[rows], threads.start[rows], threads.end[rows])
    kept = (pieces.row == NONE) & (pieces.end - pieces.start >= SLOWEST_WAKE_NS)
    rows, starts, ends = rows[pieces.whole[kept]], pieces.start[kept], pieces.end[kept]
    waiter, cpus = threads[rows], cpus[rows]
    before, last = (scheduling.holders[holders.at(cpus, times - 1)] for times in (starts, ends))
    fell_idle = holders.covered(cpus, starts, starts + SLOWEST_WAKE_NS) <= SWITCH_NS
    last_state = threads.state[scheduling.by_thread.at(key_of(waiter.machine, last.tid), ends)]
    return _Waits(
        *(starts, ends, waiter.source, waiter.tid, waiter.group, waiter.cgroup, waiter.comm),
        ends - starts - holders.covered(cpus, starts, ends) >= SLOWEST_WAKE_NS,
        fell_idle & (before.tid == waiter.tid),
        last_state == State.RUNNABLE,
    )
