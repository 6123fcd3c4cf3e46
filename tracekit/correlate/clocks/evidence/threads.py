"""An application's slice can begin or end only while its thread runs.

Most traces do not say what their clock is, and most use CLOCK_MONOTONIC. That guess is tried first,
against the other captures of the machine. If it fails, the threads' schedules are searched.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from tracekit.columns.arrow import is_valid, to_numpy
from tracekit.columns.groups import rows_by_key
from tracekit.correlate.clocks.links import ROUNDING_NS, Floats, Line, Link
from tracekit.correlate.clocks.search.candidates import Acceptance, search
from tracekit.correlate.clocks.search.gaps import Events, Gaps, depths
from tracekit.correlate.clocks.state import Clock, SyncState
from tracekit.model.diagnostics import Problem

ASSUMED = Problem(
    "clock_assumed_monotonic",
    "info",
    "it does not say what its clock is. Its times overlap those of {other}, so it is taken to be "
    "the same CLOCK_MONOTONIC; `perf record -k CLOCK_MONOTONIC -e sched:sched_switch -a` would "
    "check that",
)
CONTRADICTED = Problem(
    "clock_contradicts_threads",
    "warning",
    "on the clock of {other}, {share:.0%} of its slices begin or end while their threads did not "
    "run. Check that both are from one run, and from one PID namespace",
)

_STOPPED = ("runnable", "sleeping", "uninterruptible", "idle", "stopped")
# Tracers round to a microsecond, and some scale the TSC themselves. Tens of µs cover both.
_SLACK_NS = 50e3
# Chosen. Some slices are written after the fact, with times that another thread took.
_WORST_MISS_RATIO = 0.2
# Fewer slice edges than this neither confirm nor contradict anything.
_FEWEST_EDGES = 4
# Budget: 8 MB of edges, of which each batch gives an even spread.
_MOST_EDGES, _EDGES_PER_BATCH = 1 << 19, 1 << 14
# As for a guest's events in its vCPUs' schedule.
_SEARCH_LIMITS = Acceptance(0.02, lead=4)


def tie_applications(state: SyncState) -> None:
    """Link each application's trace that states no wall time to a capture of its machine."""
    applications = state.clocks_with("_tracks")
    for clock in applications:
        if clock.wall_start is not None:
            continue
        others = [
            other
            for other in state.clocks.values()
            if other is not clock and state.machine_of(other) == state.machine_of(clock)
        ]
        schedules = [other for other in state.clocks_with("thread_states") if other in others]
        verdicts = (_check(state, clock, other) for other in schedules)
        if not any(verdicts) and clock.stated.kind == "unknown":
            _assume(state, clock, others)


def _check(state: SyncState, clock: Clock, other: Clock) -> bool:
    """Link the two if the threads' schedules allow it. Tell whether they decided anything."""
    edges = _read_edges(state, clock)
    if not (gaps := _read_gaps(state, other, set(np.unique(edges.keys).tolist()))):
        return False
    edges = edges[gaps.knows(edges.keys)]
    same = Line(0.0, float(clock.raw_first - other.raw_first))
    inside = edges[gaps.covers(same(edges.times))]
    is_testable = other.stated.kind == "monotonic" and len(inside) >= _FEWEST_EDGES
    if is_testable:
        ratio = (depths(gaps.locate(same(inside.times), inside.keys)[1]) > _SLACK_NS).mean()
        if ratio <= _WORST_MISS_RATIO:
            _tie(state, "threads", other, clock)
            return True
    is_stated = clock.stated.kind == other.stated.kind == "monotonic"
    if not is_stated and (fit := search(edges, gaps, _SEARCH_LIMITS).sole_fit):
        placed = fit.line(fit.events.times)
        room = gaps.locate(placed, fit.events.keys)[1]
        starts, ends = placed + room
        link = Link.within("threads", other.name, clock.name, starts, ends, fit.events.times)
        is_firm = (depths(room) <= 0) & gaps.covers(placed + room)
        state.links.append(replace(link[is_firm.ravel()], noise=ROUNDING_NS))
        return True
    if is_testable:
        state.log.report(CONTRADICTED, 1, clock.source, other=other.source, share=ratio)
    return is_testable


def _assume(state: SyncState, clock: Clock, others: list[Clock]) -> None:
    """Tie a clock to a monotonic one that it overlaps."""
    if not _seems_uptime(clock):
        return
    for other in sorted(others, key=lambda other: other.stated.kind != "monotonic"):
        is_alike = other.stated.kind == "unknown" and state.tables.has_rows("_tracks", other.source)
        may_be_monotonic = other.stated.kind == "monotonic" or (is_alike and _seems_uptime(other))
        overlaps = clock.raw_first <= other.raw_last and other.raw_first <= clock.raw_last
        if may_be_monotonic and overlaps and _tie(state, "assumed", other, clock):
            state.log.report(ASSUMED, 1, clock.source, other=other.source)
            return


def _seems_uptime(clock: Clock) -> bool:
    """A trace that counts from its own start begins nearer to 0 than to its end."""
    return clock.raw_first > clock.duration


def _tie(state: SyncState, method: str, other: Clock, clock: Clock) -> bool:
    """Say that two clocks are one, unless something ties them already. Tell whether it did."""
    if state.estimate(clock, other):
        return False
    same, times = Line(0.0, clock.raw_first - other.raw_first), np.array([0.0, clock.duration])
    state.links.append(Link.along(method, other.name, clock.name, same, ROUNDING_NS, times))
    return True


def _read_edges(state: SyncState, clock: Clock) -> Events:
    """Read when the slices on threads' own tracks begin and end, keyed by thread."""
    tracks = state.tables.table("_tracks", ["pid", "tid", "name"], clock.source)
    pids, tids = to_numpy(tracks["pid"]), to_numpy(tracks["tid"])
    # A program with one thread may call it 0.
    threads = np.where(is_valid(tracks["name"]), -1, np.where(tids == 0, pids, tids))
    parts = [Events(np.empty(0), np.empty(0, np.int64))]
    for batch in state.tables.batches("slices", ["raw_ts", "_raw_end", "_track"], clock.source):
        keys = threads[to_numpy(batch["_track"])].astype(np.int64)
        for name in ("raw_ts", "_raw_end"):
            edges = Events(clock.elapsed(batch[name]), keys)[(keys > 0) & is_valid(batch[name])]
            parts.append(edges.at_most(_EDGES_PER_BATCH))
    times, keys = (np.concatenate([getattr(p, name) for p in parts]) for name in ("times", "keys"))
    return Events.sorted(times, keys).at_most(_MOST_EDGES)


def _read_gaps(state: SyncState, clock: Clock, tids: set[int]) -> Gaps | None:
    """Read when each of some threads did not run. In a lost state, it may have."""
    stopped: dict[int, list[Floats]] = defaultdict(list)
    for batch, times in state.intervals(clock, "thread_states", ["state", "tid"], _STOPPED):
        for tid, rows in rows_by_key(to_numpy(batch["tid"])):
            if tid in tids:
                stopped[tid].append(times[:, rows])
    return Gaps.joining(stopped) if stopped else None
