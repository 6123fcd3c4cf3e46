"""How each vCPU spent each stretch of a trace."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.domains import DomainNames
from tracekit.analysis.profile.hosts import batches_in_state
from tracekit.analysis.profile.spans import Coverage
from tracekit.analysis.profile.tally import Key, rows_by_vcpu
from tracekit.model.arrays import Array, Int64s, numbers

_STATES = ("running", "runnable", "lost")
_STRETCHES = 240
_MOST_VCPUS = 16


@dataclass(frozen=True)
class Lane:
    """`shares` holds, for each state but idle ones, its share of each stretch."""

    machine: str
    vcpu: int
    shares: dict[str, Array]


@dataclass(frozen=True)
class Occupancy:
    """Of too many vCPUs, `lanes` keeps those that waited longest, and then the busiest."""

    edges: Int64s
    lanes: list[Lane]
    vcpu_count: int


def vcpu_occupancy(profile: Profile) -> Occupancy | None:
    spans = [span for host in profile.hosts for span in host.spans]
    if not spans:
        return None
    start, end = min(span[0] for span in spans), max(span[1] for span in spans)
    edges = start + np.unique(np.linspace(0, end - start, _STRETCHES + 1).astype(np.int64))
    times: dict[Key, Int64s] = defaultdict(
        lambda: np.zeros((len(_STATES), len(edges) - 1), np.int64)
    )
    for row, state in enumerate(_STATES):
        for batch in batches_in_state(profile.tables, state):
            starts, durations = numbers(batch["ts"]), numbers(batch["dur"], 0)
            for vcpu, rows in rows_by_vcpu(batch):
                coverage = Coverage(starts[rows], starts[rows] + durations[rows])
                times[vcpu][row] += coverage.within(edges[:-1], edges[1:])
    if not times or start == end:
        return None

    def importance(vcpu: Key) -> tuple[int, int]:
        running, waiting, _ = times[vcpu].sum(axis=1)
        return waiting, running

    names = DomainNames(profile.tables)
    lanes = []
    for host, domain, number in sorted(sorted(times, key=importance)[-_MOST_VCPUS:]):
        shares = dict(zip(_STATES, times[host, domain, number] / np.diff(edges), strict=True))
        lanes.append(Lane(names.of(host, domain), number, shares))
    return Occupancy(edges, lanes, len(times))
