"""The times at which a Xen domain had used up its cap.

Xen parks its vCPUs, which reads as `offline`, just as a pause does. But a cap parks a busy vCPU
again and again, and lets it go only when the scheduler next hands out credit.
"""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Int64s, is_in, to_numpy
from tracekit.columns.groups import rows_by_key
from tracekit.columns.intervals import MICROSECOND, MILLISECOND
from tracekit.columns.rows import Rows
from tracekit.correlate.scheduling import StateIndex, spans_of
from tracekit.model.tables import DerivedSink
from tracekit.model.topology import vcpu_state_batches

# Credit hands it out once a time slice, and credit2 once a cap period. The two defaults come first.
_PERIODS_NS = np.array([30, 10, 100, 50, 25, 20, 15, 5]) * MILLISECOND
# Xen's timer is set anew each time. As recorded, it falls behind by 15 µs between two releases.
_LATEST_TIMER_NS = 250 * MICROSECOND
# Moving a vCPU takes it offline for some µs.
_SHORTEST_NS = MILLISECOND
# The share of the intervals between releases that must be whole periods, and how many of them rule
# out chance, which is at most a tenth for each.
_ON_GRID, _FEWEST = 0.8, 3


@dataclass(frozen=True)
class _Parks(Rows):
    start: Int64s
    end: Int64s
    domain: Int64s
    vcpu: Int64s


def derive_caps(index: StateIndex, sink: DerivedSink) -> None:
    for source, hypervisor in index.topology.hypervisor_of_source.items():
        if hypervisor != "xen" or not (parts := _parks(index, source)):
            continue
        every = _Parks.joined(parts)
        host = index.topology.names[
            index.topology.machine_of_source[index.topology.sources.index(source)]
        ]
        for domain, rows in rows_by_key(every.domain):
            parks = every[rows]
            if period := _period(parks.end):
                columns = {"ts": parks.start, "dur": parks.end - parks.start}
                whose = {"domain": domain, "vcpu": parks.vcpu.astype(np.int32)}
                quota = int(period * _cpus_used(index, source, domain, np.unique(parks.end)))
                name = index.topology.guest(host, domain).name
                limit = {"name": name, "period_ns": period, "quota_ns": quota}
                sink.emit(
                    "_throttles", {**columns, **whose, **limit, "source": source, "machine": host}
                )


def _parks(index: StateIndex, source: str) -> list[_Parks]:
    parts = []
    columns = ["ts", "dur", "domain", "vcpu", "state", "prev_state"]
    for batch in vcpu_state_batches(index.tables, columns, source):
        rows = _Parks(*spans_of(batch), to_numpy(batch["domain"]), to_numpy(batch["vcpu"]))
        is_parked = is_in(batch["state"], "offline") & (rows.end - rows.start >= _SHORTEST_NS)
        parts.append(rows[is_parked & is_in(batch["prev_state"], "running", "runnable")])
    return parts


def _period(ends: Int64s) -> int | None:
    steps = np.diff(np.sort(ends))
    steps = steps[steps > _SHORTEST_NS]
    for period in _PERIODS_NS.tolist():
        is_whole = (steps + _LATEST_TIMER_NS) % period <= 2 * _LATEST_TIMER_NS
        if is_whole.sum() >= max(_FEWEST, _ON_GRID * len(steps)):
            return int(period)
    return None


def _cpus_used(index: StateIndex, source: str, domain: int, releases: Int64s) -> float:
    """Measure from one release to the next. Long stretches, in which it idled, do not count."""
    releases = releases[np.append(True, np.diff(releases) > _SHORTEST_NS)]
    used = np.zeros(len(releases) + 1)
    for batch in index.tables.batches("vcpu_states", ["ts", "dur", "domain", "state"], source):
        starts, ends = spans_of(batch)
        ran = is_in(batch["state"], "running") & (to_numpy(batch["domain"]) == domain)
        cycles = np.searchsorted(releases, ends[ran])
        used += np.bincount(cycles, (ends - starts)[ran], len(used))
    cycles = np.diff(releases)
    is_usual = cycles <= 2 * np.median(cycles)
    return float(used[1:-1][is_usual].sum() / cycles[is_usual].sum())
