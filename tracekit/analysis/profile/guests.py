"""The samples that a KVM host takes in a guest's threads, which count as that guest's.

They show what KVM, vhost and QEMU did for it. Those that interrupt the guest itself count only if
it has no samples of its own, so that its time is there once.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tracekit.analysis.profile.attribution import RunTime, SampledEvent
from tracekit.analysis.profile.hosts import Domain
from tracekit.analysis.profile.hypervisor import exit_summary
from tracekit.analysis.profile.tally import tally
from tracekit.columns.arrow import Int64s
from tracekit.columns.groups import find
from tracekit.columns.rows import NONE
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology


class GuestThreads:
    """The guest, by name, that each thread of a source works for."""

    def __init__(self, tables: Tables, prefix: str) -> None:
        topology = Topology(tables)
        self.of_source: dict[str, dict[int, str]] = defaultdict(dict)
        for row in tables.rows("_guest_threads"):
            name = topology.unique_name(row["machine"], row["domain"], prefix)
            self.of_source[row["source"]][row["tid"]] = name

    def rows(self, source: str, tids: Int64s) -> Int64s:
        """Return each thread's place in `of_source[source]`, or `NONE`."""
        known = np.array(list(self.of_source[source]), np.int64)
        return find(tids.astype(np.int64), known) if len(known) else np.full(len(tids), NONE)


def with_host_samples(
    tables: Tables,
    guests: GuestThreads,
    domains: Mapping[str, Domain],
    events: Sequence[SampledEvent],
    run_times: Sequence[RunTime],
) -> tuple[list[SampledEvent], list[RunTime]]:
    """Give each guest a copy of its host's events, and the run time that those are to divide."""
    self_sampled = {each.machine for each in events if each.ns_per_period}
    copies, budgets = [], Counter[tuple[str, int | None]]()
    budgets.update({(each.machine, each.cpu): each.ran_ns for each in run_times})
    handling = _exit_costs(tables) if guests.of_source else {}
    for source, threads in list(guests.of_source.items()):
        keys = ["event", "tid", "mode"]
        seen = tally(tables.batches("samples", keys, source), keys)
        sees_guests = any(mode.startswith("guest") for *_, mode in seen if mode)
        sampled = {(threads[tid], event) for event, tid, _ in seen if tid in threads}
        for name in sorted({name for name, _ in sampled}):
            own = [
                replace(each, machine=name, omits_guests=name in self_sampled, has_cpus=False)
                for each in events
                if each.source == source and (name, each.event) in sampled
            ]
            if (domain := domains.get(name)) is None:
                copies += [e if e.kind == "clock" else replace(e, ns_per_period=None) for e in own]
                continue
            copies += own
            costs = handling.get((domain.host.name, domain.domain), Counter())
            budgets[name, None] += domain.cpu_ns
            if name in self_sampled or not sees_guests:
                # The host's samples are left with exits, polling, QEMU and vhost.
                budgets[name, None] -= domain.ns_by_state["running"] - costs.total()
            if name in self_sampled:
                # The guest's own are left with the time between entries and exits.
                for vcpu, cost in costs.items():
                    key = name, vcpu if (name, vcpu) in budgets else None
                    budgets[key] = max(budgets[key] - cost, 0)
    return [*events, *copies], [RunTime(*key, ns) for key, ns in budgets.items()]


def _exit_costs(tables: Tables) -> dict[tuple[str, int | None], Counter[int]]:
    """By host and domain, the time that each vCPU ran outside its guest."""
    costs: dict[tuple[str, int | None], Counter[int]] = defaultdict(Counter)
    for row in exit_summary(tables).to_pylist():
        costs[row["host"], row["domain"]][row["vcpu"]] += row["cpu_ns"] or 0
    return costs
