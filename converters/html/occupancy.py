"""How each vCPU spent each stretch of a trace."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.hosts import VCPU, batches_in_state
from tracekit.analysis.profile.tally import Key
from tracekit.columns.arrow import Array, Int64s, to_numpy
from tracekit.columns.groups import rows_by_group
from tracekit.columns.intervals import Coverage
from tracekit.model.topology import Topology

_STATES = ("running", "runnable", "lost")
# A stretch is then about five pixels wide, and the plot fits one screen.
_STRETCHES = 150
_MOST_VCPUS = 16


@dataclass(frozen=True)
class VcpuShares:
    """The part of each stretch that one vCPU spent in each state. The rest was idle.

    `traced` is the part that the host's trace covers, which is less in a selection.
    """

    machine: str
    vcpu: int
    shares: dict[str, Array]
    traced: Array


@dataclass(frozen=True)
class Occupancy:
    """The vCPUs that are plotted. Of too many, those that waited longest, then the busiest."""

    edges: Int64s
    lanes: list[VcpuShares]
    vcpu_count: int


def vcpu_occupancy(profile: Profile) -> Occupancy | None:
    hosts = {host.name: host.spans for host in profile.hosts}
    spans = [span for own in hosts.values() for span in own]
    if not spans:
        return None
    start, end = min(span[0] for span in spans), max(span[1] for span in spans)
    edges = start + np.unique(np.linspace(0, end - start, _STRETCHES + 1).astype(np.int64))
    times: dict[Key, Int64s] = defaultdict(
        lambda: np.zeros((len(_STATES), len(edges) - 1), np.int64)
    )
    for row, state in enumerate(_STATES):
        for batch in batches_in_state(profile.tables, state):
            starts, durations = to_numpy(batch["ts"]), to_numpy(batch["dur"], 0)
            for vcpu, rows in rows_by_group(batch, VCPU):
                coverage = Coverage(starts[rows], starts[rows] + durations[rows])
                times[vcpu][row] += coverage.within(edges[:-1], edges[1:])
    times = {vcpu: own for vcpu, own in times.items() if vcpu[0] in hosts}
    if not times or start == end:
        return None

    def importance(vcpu: Key) -> tuple[int, int]:
        running, waiting, _ = times[vcpu].sum(axis=1)
        return waiting, running

    topology, lengths = Topology(profile.tables), np.diff(edges)
    traced = {
        host: Coverage.of(own).within(edges[:-1], edges[1:]) / lengths
        for host, own in hosts.items()
    }
    lanes = []
    for host, domain, number in sorted(sorted(times, key=importance)[-_MOST_VCPUS:]):
        shares = dict(zip(_STATES, times[host, domain, number] / lengths, strict=True))
        lanes.append(VcpuShares(topology.unique_name(host, domain), number, shares, traced[host]))
    return Occupancy(edges, lanes, len(times))
