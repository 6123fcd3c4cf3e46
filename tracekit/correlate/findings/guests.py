"""Findings about guests that a KVM host kept from a CPU, and about guests under a limit."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import filtered, is_in, is_valid, narrowed, to_numpy
from tracekit.columns.groups import distinct_values
from tracekit.columns.rows import NONE
from tracekit.columns.strings import Names
from tracekit.correlate.findings.cases import (
    SHORTEST_DELAY_NS,
    Cases,
    Delays,
    Finding,
    commonest,
    split_by,
)
from tracekit.model.catalog.waits import GUEST_ADVICE
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology
from tracekit.text import counted, format_latency, format_percent

_CASE = ("ts", "dur", "exchange", "journey")


def kvm_findings(delays: Delays, topology: Topology, names: Names) -> Iterator[Finding]:
    """One for each guest's vCPUs, and one for its workers, naming the holder that cost it most."""
    for own in map(delays.take, split_by(delays.guest, delays.of_vcpu)):
        guest, held = topology.names[own.guest[0]], np.bincount(own.holder_comm, own.dur)
        host, costliest = topology.names[topology.host[own.guest[0]]], int(held.argmax())
        tid = commonest(own.holder_tid[own.holder_comm == costliest])
        holder, thread = names[costliest], topology.guest_threads.get((host, tid))
        if thread is None:
            kind, who = "process", f"{holder}, a process of the host"
        elif thread.guest == own.guest[0]:
            kind, holder = "sibling", f"its own {thread.title}"
            who = holder
        else:
            kind, who = "guest", f"{holder}, another guest"
        if others := int(np.count_nonzero(held)) - 1:
            who += f", and with {counted(others, 'other')}"
        if own.of_vcpu[0]:
            code, waiter = "vcpu_wait", f"vCPU {commonest(own.vcpu)}"
        else:
            code, kind = "worker_wait", "worker"
            waiter = topology.guest_threads[host, commonest(own.tid)].title
        cause = f"{guest}'s {waiter} shares a host CPU with {who}."
        words = GUEST_ADVICE[kind].format(guest=guest, holder=holder)
        yield Finding(code, guest, own, cause, own.toll(), words)


def limit_findings(tables: Tables, topology: Topology) -> Iterator[Finding]:
    """One for each guest that a cap or a quota stopped."""
    names = ["name", "machine", "period_ns", "quota_ns"]
    limits: dict[str, list[Any]] = {}
    for batch in tables.batches("_throttles", ["domain", *names]):
        for guest, *limit in distinct_values(filtered(batch, is_valid(batch["domain"])), names)[1]:
            limits.setdefault(guest, limit)
    if not limits:
        return
    columns = [*_CASE, "kind", "_holder"]
    batches = [filtered(b, is_in(b["kind"], "throttled")) for b in tables.batches("waits", columns)]
    waits = pa.Table.from_batches(batches, narrowed(tables.schema("waits"), columns))
    every = Cases(*(to_numpy(waits[name]) for name in _CASE))
    for guest, (host, period, quota) in limits.items():
        cases = every[is_in(waits["_holder"], guest) & (every.dur >= SHORTEST_DELAY_NS)]
        if not (cases.exchange != NONE).any():
            continue
        if topology.hypervisor_of_host[host] == "xen":
            code = "cap"
            cause = f"{guest} used up its cap of about {format_percent(quota, period)} of a CPU, "
            cause += "so Xen parked it."
        else:
            code = "quota"
            size = (
                f" of about {format_latency(quota)} in every {format_latency(period)}"
                if quota
                else ""
            )
            cause = f"{guest}'s cgroup used up its CPU quota{size}, so the host throttled it."
        yield Finding(
            code, guest, cases, cause, cases.toll(), GUEST_ADVICE[code].format(guest=guest)
        )
