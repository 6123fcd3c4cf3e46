"""The time that each host was traced, and what its domains did in it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tracekit.analysis.profile.tally import tally
from tracekit.columns.arrow import is_in, to_numpy
from tracekit.columns.groups import rows_by_group
from tracekit.columns.intervals import Coverage, Window, length, union
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology, vcpu_state_batches

# The columns that tell vCPUs apart. `machine` is the host.
VCPU = ("machine", "domain", "vcpu")
# A domain that has no name is `d2` on screens, as in `latency`. Files and rows keep `dom2`.
SHOWN_PREFIX, SAVED_PREFIX = "d", "dom"

# In `ns_by_state`: the time that a KVM host ran threads other than vCPUs for a machine.
THREADS = "threads"


@dataclass(frozen=True)
class Host:
    name: str
    sources: frozenset[str]
    cpus: int
    spans: Sequence[Window]
    runs_kvm: bool

    @property
    def dur(self) -> int:
        return length(self.spans)


@dataclass(frozen=True)
class Domain:
    """A machine whose time is measured. A KVM host's own threads make one with no `domain`."""

    host: Host
    domain: int | None
    vcpus: set[int] = field(default_factory=set)
    ns_by_state: Counter[str] = field(default_factory=Counter)

    @property
    def cpu_ns(self) -> int:
        return sum(self.ns_by_state[state] for state in ("running", "polling", THREADS))


def traced_domains(tables: Tables, prefix: str) -> dict[str, Domain]:
    """Map the name of each machine whose vCPUs have states to its times, edges included."""
    topology = Topology(tables)
    hosts = _hosts(tables, topology)
    keys = [*VCPU, "state"]
    batches = vcpu_state_batches(tables, [*keys, "dur"])
    domains: dict[str, Domain] = {}
    for (host, number, vcpu, state), total in sorted(tally(batches, keys).items()):
        if host in hosts:
            name = topology.unique_name(host, number, prefix)
            domain = domains.setdefault(name, Domain(hosts[host], number))
            domain.vcpus.add(vcpu)
            domain.ns_by_state[state] += total["dur"]
    for host in hosts.values():
        if host.runs_kvm:
            _add_threads(tables, topology, host, domains)
    return domains


def _add_threads(
    tables: Tables, topology: Topology, host: Host, domains: dict[str, Domain]
) -> None:
    """vhost and QEMU work for their guest. The rest is the host's, unless a clock sampled that.

    Samples also see the interrupts that the idle task serves, which no thread's state does.
    """
    guests = {each.domain: each for each in domains.values() if each.host is host}
    clocks = {row["machine"] for row in tables.rows("_sampled_events") if row["kind"] == "clock"}
    if guests and host.name not in clocks:
        guests[None] = domains[host.name] = Domain(host, None)
    for source in host.sources:
        batches = tables.batches("thread_states", ["tid", "state", "dur"], source)
        for (tid, state), total in tally(batches, ["tid", "state"]).items():
            thread = topology.guest_threads.get((host.name, tid))
            owner = guests.get(topology.machines[thread.guest].domain if thread else None)
            if owner and state == "running" and not (thread and thread.role == "vcpu"):
                owner.ns_by_state[THREADS] += total["dur"]


def _hosts(tables: Tables, topology: Topology) -> dict[str, Host]:
    cpus = defaultdict(list)
    for row in tables.rows("_physical_cpus"):
        if row["dur"] is not None:
            cpus[row["machine"]].append(row)
    return {
        name: Host(
            name,
            frozenset(row["source"] for row in rows),
            len({row["cpu"] for row in rows}),
            union((row["ts"], row["ts"] + row["dur"]) for row in rows),
            topology.hypervisor_of_host[name] == "kvm",
        )
        for name, rows in cpus.items()
    }


def running_within(
    tables: Tables, spans: Mapping[tuple[str, int | None], Sequence[Window]]
) -> dict[tuple[str, int | None], Counter[int]]:
    """Given some times for each host and domain, return how long each vCPU ran in them."""
    coverages = {domain: Coverage.of(own) for domain, own in spans.items()}
    ran: dict[tuple[str, int | None], Counter[int]] = {domain: Counter() for domain in spans}
    for batch in batches_in_state(tables, "running") if spans else ():
        starts, durations = to_numpy(batch["ts"]), to_numpy(batch["dur"], 0)
        for (host, domain, vcpu), rows in rows_by_group(batch, VCPU):
            if coverage := coverages.get((host, domain)):
                inside = coverage.within(starts[rows], starts[rows] + durations[rows])
                ran[host, domain][vcpu] += int(np.sum(inside))
    return ran


def batches_in_state(tables: Tables, state: str) -> Iterator[pa.RecordBatch]:
    for batch in vcpu_state_batches(tables, [*VCPU, "state", "ts", "dur"]):
        yield batch.filter(is_in(batch["state"], state))
