"""The profile of a trace: totals from the time that each vCPU ran, divided by samples."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property

import numpy as np
import pyarrow as pa

from tracekit.analysis.profile.attribution import (
    SampledEvent,
    plan_attribution,
    sampled_events,
    sampled_spans,
)
from tracekit.analysis.profile.guests import GuestThreads, with_host_samples
from tracekit.analysis.profile.hosts import SAVED_PREFIX, THREADS, Domain, Host, traced_domains
from tracekit.analysis.profile.sites import KEYS, SITES, find_sites
from tracekit.analysis.profile.stacks import CallStacks
from tracekit.analysis.profile.tally import Key, tally
from tracekit.columns.arrow import codes_and_names, is_valid, nullable, to_numpy
from tracekit.columns.intervals import length
from tracekit.errors import TracekitError
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.tables import Tables

# It stands in every key but `machine`, for CPU time that no sample accounts for.
UNATTRIBUTED = "[unattributed]"

# Measured time varies between runs too. It is taken to vary as if it were sampled, at this period
# on a machine that has no samples. That is 500 Hz, near the 499 Hz that the manual advises.
_USUAL_PERIOD_NS = 2_000_000


@dataclass(frozen=True)
class MachineTime:
    """A machine's times. `cpu_ns` includes `unattributed_ns`, and None was not measured."""

    machine: str
    dur: int
    # Where `cpu_ns` is from: `vcpu_states`, `thread_states` or `samples`.
    method: str | None = None
    host: str | None = None
    domain: int | None = None
    vcpus: int | None = None
    cpu_ns: int | None = None
    unattributed_ns: int | None = None
    steal_ns: int | None = None
    idle_ns: int | None = None
    lost_ns: int | None = None


MACHINE_TIMES = pa.schema(
    (each.name, pa.string() if each.name in ("machine", "method", "host") else pa.int64())
    for each in fields(MachineTime)
)


@dataclass(frozen=True)
class Profile:
    tables: Tables
    hosts: Sequence[Host]
    # The busiest first.
    machines: Sequence[MachineTime]
    events: Sequence[SampledEvent]
    # As `SITES`. Their `cpu_ns` add up to that of their machine, thanks to a site with no event.
    sites: pa.Table
    functions: pa.Table
    stacks: CallStacks
    log: DiagnosticLog
    # The part of each KVM guest's time that its vhost workers and QEMU's other threads took.
    helpers_ns: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def build_ids(self) -> dict[Key, str]:
        """Map a machine and a module to the build id, where one was recorded."""
        keys = ["machine", "module", "_build_id"]
        found = sorted(key for key in tally(self.tables.batches("stacks", keys), keys) if all(key))
        return {(machine, module): build_id for machine, module, build_id in found}

    @property
    def has_hypervisor(self) -> bool:
        return self.tables.has_rows("_physical_cpus")

    @property
    def cpu_ns(self) -> int:
        return sum(machine.cpu_ns or 0 for machine in self.machines)


def build_profile(tables: Tables, prefix: str = SAVED_PREFIX, by_tid: bool = False) -> Profile:
    """Weigh every sample. A domain that has no name is called `prefix` and its id."""
    log, domains = DiagnosticLog(), traced_domains(tables, prefix)
    events, run_times = plan_attribution(tables, sampled_events(tables), domains, log)
    guests = GuestThreads(tables, prefix)
    events, run_times = with_host_samples(tables, guests, domains, events, run_times)
    sites = find_sites(tables, events, run_times, set(domains), guests, by_tid)
    rows = _with_rounding_returned(sites.rows, domains)
    keys = ["machine", "event", "is_idle"]
    totals = tally(rows.select([*keys, "samples", "period", "cpu_ns"]).to_batches(), keys)
    machines = _machine_times(domains, events, totals)
    rest = [_unattributed_site(each, events, totals) for each in machines if each.unattributed_ns]
    rows = pa.concat_tables([rows, pa.Table.from_pylist(rest, SITES)])
    hosts = {domain.host.name: domain.host for domain in domains.values()}
    helpers = {name: each.ns_by_state[THREADS] for name, each in domains.items() if each.domain}
    return Profile(
        tables,
        list(hosts.values()),
        machines,
        events,
        rows,
        sites.functions,
        sites.stacks,
        log,
        helpers,
    )


def require_content(profile: Profile) -> None:
    if not profile.machines:
        raise TracekitError(
            "there is nothing to profile: it takes perf's samples, or the vCPU states of a Xen or "
            "KVM host, in the selected time; `tracekit info` shows what there is"
        )


def _with_rounding_returned(sites: pa.Table, domains: Mapping[str, Domain]) -> pa.Table:
    """Give each machine's largest site the nanoseconds that rounding the sites down left over."""
    times, stacks = to_numpy(sites["cpu_ns"], 0).copy(), to_numpy(sites["stack"])
    codes, names = codes_and_names(sites["machine"])
    for code, name in enumerate(names):
        rows = np.flatnonzero((codes == code) & (times > 0))
        if name in domains and len(rows):
            rest = domains[name].cpu_ns - times[rows].sum()
            largest = rows[times[rows] == times[rows].max()]
            times[largest[stacks[largest].argmin()]] += rest * (rest <= len(rows))
    column = nullable(times, is_valid(sites["cpu_ns"]))
    return sites.set_column(SITES.get_field_index("cpu_ns"), "cpu_ns", column)


def _machine_times(
    domains: Mapping[str, Domain],
    events: Sequence[SampledEvent],
    totals: Mapping[Key, Counter[str]],
) -> list[MachineTime]:
    attributed: Counter[str] = Counter()
    for (machine, _, _), total in totals.items():
        attributed[machine] += total["cpu_ns"]
    machines = [_from_states(name, domain, attributed[name]) for name, domain in domains.items()]
    others = defaultdict(list)
    for each in events:
        if each.machine not in domains:
            others[each.machine].append(each)
    machines += [_from_samples(name, own, attributed[name], totals) for name, own in others.items()]
    return sorted(machines, key=lambda machine: (-(machine.cpu_ns or 0), machine.machine))


def _from_states(name: str, domain: Domain, attributed_ns: int) -> MachineTime:
    times, own = domain.ns_by_state, {"cpu_ns": domain.cpu_ns}
    own["unattributed_ns"] = domain.cpu_ns - attributed_ns
    if domain.domain is None:
        return MachineTime(name, domain.host.dur, "thread_states", name, None, None, **own)
    return MachineTime(
        name,
        domain.host.dur,
        "vcpu_states",
        domain.host.name,
        domain.domain,
        len(domain.vcpus),
        **own,
        steal_ns=times["runnable"],
        idle_ns=times["blocked"],
        lost_ns=times["lost"],
    )


def _from_samples(
    name: str, events: Sequence[SampledEvent], cpu_ns: int, totals: Mapping[Key, Counter[str]]
) -> MachineTime:
    dur = length(sampled_spans(events))
    if not (clocks := {each.event for each in events if each.ns_per_period}):
        return MachineTime(name, dur)
    idle_ns = sum(totals.get((name, clock, True), Counter())["period"] for clock in clocks)
    # A recording of chosen threads does not see the idle task.
    return MachineTime(name, dur, "samples", cpu_ns=cpu_ns, idle_ns=idle_ns or None)


def _unattributed_site(
    machine: MachineTime, events: Sequence[SampledEvent], totals: Mapping[Key, Counter[str]]
) -> dict[str, object]:
    sampled: Counter[str] = Counter()
    for each in events:
        if each.machine == machine.machine and each.ns_per_period:
            sampled += totals.get((each.machine, each.event, False), Counter())
    period_ns = sampled["cpu_ns"] / max(sampled["samples"], 1) or _USUAL_PERIOD_NS
    return dict.fromkeys(KEYS, UNATTRIBUTED) | {
        "machine": machine.machine,
        "is_idle": False,
        "samples": 0,
        "cpu_ns": machine.unattributed_ns,
        # It is what the samples leave of the whole, and so shares their noise.
        "cpu_ns_variance": float(machine.cpu_ns or 0) * period_ns,
    }
