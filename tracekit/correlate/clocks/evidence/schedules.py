"""What containment compares: a capture's events, and when each vCPU did not run."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import filtered, is_valid, to_numpy
from tracekit.columns.groups import distinct_rows, rows_by_group, rows_by_key
from tracekit.correlate.clocks.links import Floats, Link
from tracekit.correlate.clocks.machines import Domain
from tracekit.correlate.clocks.search.gaps import ANY_KEY, Events, Gaps, depths
from tracekit.correlate.clocks.search.grid import Fit, judge
from tracekit.correlate.clocks.state import Clock, SyncState
from tracekit.model.topology import is_kvm_capture

_VCPU = ["domain", "vcpu"]
_STOPPED = ("runnable", "blocked", "offline", "polling")
# In the KVM recordings, a guest's timer sample comes 8 µs or more after its injection, and 99% of
# them within 23 µs. Chosen: a window of four times that.
_HANDLER_NS = 100e3
# Chosen. Events this close together are a burst, whose inside says no more than its edges.
_BURST_NS = 20e3
# Budget: 8 MB of events for a capture.
_MOST_EVENTS = 1 << 19
# Chosen. An event that is deeper in a gap is misplaced, and says nothing about the others.
_NEAR_MISS_NS = 250e3
# Chosen. A straying clock is followed in blocks of events, each shifted as a whole. None of them
# is left farther from when its vCPU ran than a share of the slack, if that can be helped.
_EVENTS_PER_BLOCK, _MOST_BLOCKS, _FARTHEST_SHARE = 64, 16, 0.6

# Rows with a domain and a vCPU, and their starts and ends.
_Intervals = Iterator[tuple[pa.RecordBatch, Floats]]


@dataclass(frozen=True)
class Schedule:
    """A domain in one trace. Its gaps are when each vCPU did not run, less `slack` at each end."""

    trace: Clock
    domain: Domain
    gaps: Gaps
    # Xen's time strays: its gaps may need slack, and its exits are too short to use.
    may_stray: bool
    slack: float = 0.0

    def with_slack(self, slack: float) -> "Schedule":
        return replace(self, gaps=self.gaps.shrunk(slack), slack=slack)

    def keyed(self, events: Events) -> Events:
        """Key events by vCPU. One on a CPU that matches no vCPU may have been on any."""
        return Events(events.times, np.where(self.gaps.knows(events.keys), events.keys, ANY_KEY))

    def link(self, clock: Clock, fit: Fit, keeps_misses: bool = False) -> Link:
        """Hold each event of a fit between the gaps round it."""
        gaps, slack, times = self.gaps, self.slack, fit.events.times
        after, room = gaps.locate(placed := fit.line(times), fit.events.keys)
        missed_by = depths(room)
        # An event may really belong on the other side of a gap that is shorter than the doubt.
        beside = np.array([after - 1, after]).clip(1, len(gaps))
        is_firm = gaps.ends[beside] - gaps.starts[beside] + slack > fit.region.offset_range
        is_firm &= gaps.covers(placed + room) & (keeps_misses | (missed_by <= slack / 2))
        names = "containment", self.trace.name, clock.name
        if slack:
            outward = np.array([[-slack], [slack]])
            room = np.where(is_firm, room - outward, 2 * outward).clip(-2 * slack, 2 * slack)
            times, shifts, reach, noise = _strays(times, room, slack)
            placed = fit.line(times) + shifts
            return replace(Link.within(*names, placed - reach, placed + reach, times), noise=noise)
        # The few events that miss by a little show how exact the rest are.
        near = missed_by[(missed_by > 0) & (missed_by < _NEAR_MISS_NS)]
        link = Link.within(*names, placed + room[0], placed + room[1], times)[is_firm.ravel()]
        return replace(link, noise=float(np.median(near)) if len(near) else 0.0)

    def strayed(self, clock: Clock, events: Events, fit: Fit) -> list[Link]:
        """Hold the events of one vCPU to its nearest turns, also outside the stretch that fits.

        Each vCPU strays with its physical CPU. The one with the fewest misses has turns that are
        long enough to show by how much.
        """
        first, last = fit.events.times[[0, -1]]
        events = events[(events.times < first) | (events.times > last)]
        fits = [judge(events[rows], self.gaps, fit.region) for _, rows in rows_by_key(events.keys)]
        best = sorted(fits, key=lambda fit: fit.miss_ratio)[:1]
        return [self.link(clock, fit, True) for fit in best if fit.miss_ratio < 1 / 2]


def _strays(times: Floats, room: Floats, slack: float) -> tuple[Floats, Floats, Floats, float]:
    """Find the shift that suits each block of events, given how far each may move either way.

    Return the blocks' times, shifts and doubts, and the noise: events that ran on different
    physical CPUs disagree.
    """
    count = int(np.clip(len(times) // _EVENTS_PER_BLOCK, 1, _MOST_BLOCKS))
    blocks = np.array_split(np.arange(len(times)), count)
    low = np.array([np.quantile(room[0, block], [0.9, 1]) for block in blocks])
    high = np.array([np.quantile(room[1, block], [0.1, 0]) for block in blocks])
    # Nine tenths of a block decide, but no event is left far from when its vCPU ran.
    extremes = (low[:, 1] + high[:, 1]) / 2
    leeway = (_FARTHEST_SHARE * slack - (low[:, 1] - extremes)).clip(min=0)
    shifts = ((low[:, 0] + high[:, 0]) / 2).clip(extremes - leeway, extremes + leeway)
    outside = np.maximum(low[:, 1] - shifts, shifts - high[:, 1]).clip(min=0)
    reach = np.maximum((high[:, 0] - low[:, 0]) / 2, np.quantile(outside, 0.9) / 4)
    # The first and last blocks also speak for the time out to their ends.
    middles = np.r_[times[0], [times[block].mean() for block in blocks], times[-1]]
    return middles, np.pad(shifts, 1, "edge"), np.pad(reach, 1, "edge"), float(outside.max())


def read_events(state: SyncState, clock: Clock, only_interrupts: bool = False) -> Events:
    """Read the times of a capture's samples or packets, keyed by CPU where that is known."""
    batches = state.tables.batches("samples", ["raw_ts", "cpu", "period"], clock.source)
    if only_interrupts:
        # A timer or a counter interrupts for each sample. A tracepoint has a period of 1.
        batches = (filtered(batch, to_numpy(batch["period"]) > 1) for batch in batches)
    timed = (filtered(batch, is_valid(batch["raw_ts"])) for batch in batches)
    found = ((clock.elapsed(batch["raw_ts"]), to_numpy(batch["cpu"])) for batch in timed)
    packets = ((times, np.full(len(times), ANY_KEY)) for _, times in state.packets(clock, []))
    edges = [np.empty((2, 0))]
    for times, cpus in found if only_interrupts else chain(found, packets):
        order = np.lexsort((times, cpus))
        is_edge = np.abs(np.diff(times[order], prepend=-np.inf, append=np.inf)) > _BURST_NS
        edges.append(np.array([times, cpus])[:, order[is_edge[:-1] | is_edge[1:]]])
    return Events.sorted(*np.hstack(edges)).at_most(_MOST_EVENTS)


def read_schedules(state: SyncState, trace: Clock) -> Iterator[Schedule]:
    """Read when each domain could log. In no state, or in a lost one, a vCPU may have run."""
    stopped = state.intervals(trace, "vcpu_states", ["state", *_VCPU], _STOPPED)
    if is_kvm := is_kvm_capture(state.tables, trace.source):
        stopped = chain(stopped, state.intervals(trace, "slices", ["category", *_VCPU], ["vmexit"]))
    return _schedules(trace, stopped, may_stray=not is_kvm)


def read_interrupts(state: SyncState, trace: Clock) -> Iterator[Schedule]:
    """Read when each guest could be handling an interrupt: just after KVM injected one."""

    def lulls() -> _Intervals:
        for batch in state.tables.batches("_vcpu_interrupts", ["raw_ts", *_VCPU], trace.source):
            times, (vcpus, _) = trace.elapsed(batch["raw_ts"]), distinct_rows(batch.select(_VCPU))
            is_lull = (np.diff(times) > _HANDLER_NS) & (np.diff(vcpus) == 0)
            yield (
                filtered(batch[1:], is_lull),
                np.array([times[:-1] + _HANDLER_NS, times[1:]])[:, is_lull],
            )

    return _schedules(trace, lulls(), may_stray=False)


def _schedules(trace: Clock, intervals: _Intervals, may_stray: bool) -> Iterator[Schedule]:
    found: dict[int, dict[int, list[Floats]]] = defaultdict(lambda: defaultdict(list))
    for batch, times in intervals:
        for (domain, vcpu), rows in rows_by_group(batch, _VCPU):
            found[domain][vcpu].append(times[:, rows])
    for domain, parts in sorted(found.items()):
        yield Schedule(
            trace, Domain(trace.source, domain, "containment"), Gaps.joining(parts), may_stray
        )
