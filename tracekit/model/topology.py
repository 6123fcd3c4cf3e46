"""Which machines are hosts and which are guests, under which hypervisor, and their containers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import find
from tracekit.columns.intervals import key_of
from tracekit.columns.rows import NONE
from tracekit.model.tables import Tables

# The Xen domain that runs the host's drivers and records its xentrace.
DOM0 = 0
# A vCPU's states lie in two tables. The second has those at the edges of a capture.
VCPU_TABLES = ("vcpu_states", "_vcpu_edge_states")
# The host's end of a Xen guest's interface is named after the domain.
XEN_BACKEND = re.compile(r"vif(\d+)\.\d+")

# How runtimes name a container's cgroup, under systemd's driver or cgroupfs. A container may hold
# cgroups of its own. Ids are cut as `docker ps` and `crictl ps` cut them.
_ID = r"([0-9a-f]{12})[0-9a-f]{52}"
_CONTAINERS = {
    rf"kubepods.*?[-/]pod([0-9a-f]{{8}})[\w-]*(?:\.slice)?[/:](?:[a-z-]+[-:])?{_ID}": r"pod:\1/\2",
    r"kubepods.*?[-/]pod([0-9a-f]{8})": r"pod:\1",
    rf"/docker[-/]{_ID}": r"docker:\1",
    rf"/libpod-(?:conmon-|payload-)?{_ID}": r"podman:\1",
    rf"[-/:]{_ID}": r"container:\1",
    r"/lxc(?:\.payload[./]|/)([^/]+)": r"lxc:\1",
    r".*/([^/]+\.(?:service|scope))(?:/|$)": r"\1",
}
# systemd writes a dash in a unit's name as `\x2d`.
_ESCAPED = re.compile(r"\\x([2-7][0-9a-f])")


@lru_cache(maxsize=1 << 12)
def container_name(cgroup: str) -> str:
    """Name the container, or else the systemd unit, that a cgroup is in. Others keep their path."""
    for pattern, name in _CONTAINERS.items():
        if found := re.search(pattern, cgroup):
            return _ESCAPED.sub(lambda code: chr(int(code[1], 16)), found.expand(name))
    return cgroup


def is_kvm_capture(tables: Tables, source: str) -> bool:
    """A source that shows both domains and threads is a Linux kernel's, so its host runs KVM."""
    return any(tables.has_rows(table, source) for table in ("thread_states", "_guest_threads"))


def vcpu_state_batches(
    tables: Tables, columns: Sequence[str], source: str | None = None
) -> Iterator[pa.RecordBatch]:
    """Stream the states of vCPUs, with those at the edges of a capture."""
    for table in VCPU_TABLES:
        yield from tables.batches(table, columns, source)


@dataclass(frozen=True)
class Machine:
    """A kernel. `domain` is its id on `host`: a Xen domain's, or the pid of a KVM guest's QEMU.

    A host is its own `host`. A guest that neither a folder nor its host names is called `d3`.
    """

    name: str
    host: str | None
    domain: int | None
    is_named: bool = True


@dataclass(frozen=True)
class Container:
    """`name` is as `container_name` gives it, and `process` is the name of its main process."""

    machine: str
    name: str
    process: str | None

    @property
    def label(self) -> str:
        """An id says nothing to a reader, so the process comes first."""
        is_id = re.fullmatch(r"\w+:[0-9a-f/]+", self.name)
        return f"{self.process} ({self.name})" if is_id and self.process else self.name


@dataclass(frozen=True)
class GuestThread:
    """A thread of a KVM host. `guest` is a number in the `Topology`."""

    guest: int
    role: str
    vcpu: int | None

    @property
    def title(self) -> str:
        titles = {"vcpu": f"vCPU {self.vcpu}", "vhost": "vhost worker", "main": "QEMU main loop"}
        return titles.get(self.role, "QEMU thread")


class Topology:
    """The rows of `machines`, and then the guests that recorded nothing, numbered from 0.

    The arrays are indexed by those numbers, or by a source's. In each, `NONE` leads to `NONE`.
    """

    def __init__(self, tables: Tables) -> None:
        sources, domains = tables.rows("sources"), tables.rows("_domains")
        self._tables = tables
        self.sources: list[str] = [row["source"] for row in sources]
        kinds: dict[tuple[str, str], Literal["xen", "kvm"]] = {
            (source, host): "kvm" if is_kvm_capture(tables, source) else "xen"
            for source, host in dict.fromkeys(
                (row["source"], row["machine"]) for row in domains + tables.rows("_physical_cpus")
            )
        }
        self.hypervisor_of_host = {host: kind for (_, host), kind in kinds.items()}
        self.hypervisor_of_source = {source: kind for (source, _), kind in kinds.items()}

        self.machines = [
            Machine(name, row["host"] or (name if self.is_host(name) else None), row["domain"])
            for row in tables.rows("machines")
            for name in [row["machine"]]
        ]
        self._numbers = {machine.name: number for number, machine in enumerate(self.machines)}
        # Of two machines that claim one domain, one with samples wins, and else the later.
        sampled = {row["machine"] for row in tables.rows("_sampled_events")}
        claims = sorted(enumerate(self.machines), key=lambda claim: claim[1].name in sampled)
        self._guests = {(m.host, m.domain): number for number, m in claims}
        for row in domains:
            host, domain, name = row["machine"], row["domain"], row["name"]
            if self._guests.setdefault((host, domain), len(self.machines)) == len(self.machines):
                self.machines.append(Machine(name or f"d{domain}", host, domain, bool(name)))

        # By guest, its CPU pool on Xen.
        self.pools = {self._guests[r["machine"], r["domain"]]: r["pool"] for r in domains}
        # Under KVM: by host and tap, its guest; by guest, the threads that carry its packets.
        self._taps: dict[tuple[str, str | None], int] = {}
        self.workers: dict[int, list[int]] = {}
        for row in tables.rows("_guest_taps"):
            guest = self._guests[row["machine"], row["domain"]]
            self._taps[row["machine"], row["interface"]] = guest
            self.workers.setdefault(guest, []).append(row["tid"])
        self.guest_threads = {
            (row["machine"], row["tid"]): GuestThread(
                self._guests[row["machine"], row["domain"]], row["role"], row["vcpu"]
            )
            for row in tables.rows("_guest_threads")
        }

        self.names = [machine.name for machine in self.machines]
        self.host = _by_number([self.number(machine.host) for machine in self.machines])
        self.domain = _by_number([machine.domain for machine in self.machines])
        self.machine_of_source = _by_number([self.number(row["machine"]) for row in sources])
        hypervisors = [self.hypervisor_of_host.get(m.host or "") for m in self.machines]
        self.is_on_kvm = np.array([kind == "kvm" for kind in hypervisors] + [False])

    def number(self, name: str | None) -> int:
        """Return the number of a machine that recorded something, or `NONE`."""
        return self._numbers.get(name or "", NONE)

    def machine(self, name: str) -> Machine:
        number = self.number(name)
        return Machine(name, None, None) if number == NONE else self.machines[number]

    def is_host(self, name: str) -> bool:
        return name in self.hypervisor_of_host

    def guest(self, host: str, domain: int) -> Machine:
        """Return a host's domain, even one that no table lists."""
        number = self._guests.get((host, domain))
        return (
            Machine(f"d{domain}", host, domain, False) if number is None else self.machines[number]
        )

    def guests(self, host: str) -> list[Machine]:
        """List a host's domains by id. On Xen, the first is the host itself."""
        domains = sorted(d for h, d in self._guests if h == host and d is not None)
        return [self.guest(host, domain) for domain in domains]

    def guest_numbers(self, hosts: Array, domains: Array) -> Int64s:
        """Do as `guest` does for columns of numbers. An unknown domain is `NONE`."""
        pairs, rows = np.unique(hosts.astype(np.int64) << 32 | domains, return_inverse=True)
        found = [
            self._guests.get((self.names[pair >> 32], pair & 0xFFFFFFFF)) if pair >= 0 else None
            for pair in pairs.tolist()
        ]
        return _by_number(found)[rows]

    def guest_behind(self, machine: str, interface: str | None) -> int:
        """Return the number of the guest at the other end of a machine's interface, or `NONE`."""
        backend, host = XEN_BACKEND.fullmatch(interface or ""), self.machine(machine).host
        if backend:
            return self._guests.get((host, int(backend[1])), NONE)
        return self._taps.get((machine, interface), NONE)

    def rows_of_threads(self, machines: Array, tids: Array) -> Int64s:
        """Return each thread's place in `guest_threads`, or `NONE`."""
        keys = [self.number(host) << 32 | tid for host, tid in self.guest_threads]
        return find(key_of(machines, tids), np.array(keys, np.int64))

    def guests_of_threads(self, machines: Array, tids: Array) -> tuple[Int64s, Int64s]:
        """Return the KVM guest that each thread works for and the vCPU that it runs, or `NONE`."""
        rows = self.rows_of_threads(machines, tids)
        guests = _by_number([thread.guest for thread in self.guest_threads.values()])
        vcpus = _by_number([thread.vcpu for thread in self.guest_threads.values()])
        return guests[rows], vcpus[rows]

    def threads_of_vcpus(self, guests: Array, vcpus: Array) -> Int64s:
        """Return the key of the host's thread that runs each vCPU of a KVM guest, or `NONE`."""
        known = {key: t for key, t in self.guest_threads.items() if t.vcpu is not None}
        keys = np.array([t.guest << 32 | (t.vcpu or 0) for t in known.values()], np.int64)
        threads = _by_number([self.number(host) << 32 | tid for host, tid in known])
        return threads[find(key_of(guests, vcpus), keys)]

    @cached_property
    def containers(self) -> dict[tuple[str, str], Container]:
        """Map a machine and a `container_name` to that container. The root cgroup is one too."""
        threads = [row for row in self._tables.rows("_threads") if row["cgroup"] and row["tid"]]
        found: dict[tuple[str, str], Container] = {}
        # A container's first process is what it was started to run.
        for row in sorted(threads, key=lambda row: (row["tid"] != row["pid"], row["tid"])):
            key = row["machine"], container_name(row["cgroup"])
            found.setdefault(key, Container(*key, row["comm"]))
        return found

    def container_label(self, machine: str, cgroup: str) -> str:
        """Name a cgroup for people, as in `gunicorn (docker:3d8d659f4d4d)` or `nginx.service`."""
        name = container_name(cgroup)
        return self.containers.get((machine, name), Container(machine, name, None)).label

    def unique_name(self, host: str, domain: int, prefix: str = "d") -> str:
        """Name a domain so that none on another host has the same name, as `h1/d2` does."""

        def spell(machine: Machine) -> str:
            return machine.name if machine.is_named else f"{prefix}{machine.domain}"

        number = self._guests.get((host, domain))
        name = spell(self.guest(host, domain))
        is_unique = Counter(map(spell, self.machines))[name] == 1
        if number is not None and (is_unique or number < len(self._numbers)):
            return name
        return f"{host}/{prefix}{domain}"


def _by_number(values: Sequence[int | None]) -> Int64s:
    return np.array([NONE if value is None else value for value in (*values, None)], np.int64)
