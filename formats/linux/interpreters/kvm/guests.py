"""Which of a KVM host's threads and taps are one guest's.

No tracepoint names its VM, and every guest has a vCPU 0. A guest is therefore the process of its
vCPU threads. Where a capture has no process ids, who wakes whom groups the threads.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

from tracekit.formats.sidefiles.ps import Processes

# What QEMU with `debug-threads=on`, Firecracker, crosvm and kvmtool call a vCPU's thread.
_VCPU_NAME = re.compile(r"(?:CPU (?=\d+/KVM$)|fc_vcpu |crosvm_vcpu|kvm-vcpu-)(\d{1,5})")
# Named after the thread that made them. Before Linux 6.4 a vhost worker has a pid of its own.
_VHOST_NAME = re.compile(r"vhost-(\d{1,7})$")
_OWNED_NAME = re.compile(r"(?:vhost-|kvm-pit/)(\d{1,7})$")
# The threads that may be a guest's. Proxmox calls QEMU `kvm`.
CANDIDATE_NAME = re.compile(rf"qemu|kvm$|firecracker|{_OWNED_NAME.pattern}|{_VCPU_NAME.pattern}")

# A guest's cgroup under libvirt with systemd, libvirt without, and any other manager of machines.
_CGROUP_NAMES = (
    r"/machine-qemu-\d+-([^/]+)\.scope",
    r"/qemu-\d+-([^/]+)\.libvirt-qemu",
    r"/(?:machine|qemu)\.slice/(?!libpod-)([^/]+)\.(?:scope|service)",
)
# An interrupt runs in whichever thread is current, so a stranger seems to wake a thread or receive
# a packet now and then: under 1% of the time in the lab. This share rules that out.
_STRAY_SHARE = 0.1


@dataclass
class Guest:
    """`pid` is QEMU's. Where nothing gives it, the lowest of the guest's tids stands in."""

    pid: int
    name: str | None = None
    # The number of each vCPU, by its thread.
    vcpus: dict[int, int] = field(default_factory=dict)
    # Each thread's `role` in `_guest_threads`.
    roles: dict[int, str] = field(default_factory=dict)
    # The threads that carry each tap's packets.
    taps: dict[str, list[int]] = field(default_factory=dict)


@dataclass
class Census:
    """What a capture showed of its threads, by tid."""

    names: dict[int, str] = field(default_factory=dict)
    pids: dict[int, int] = field(default_factory=dict)
    cgroups: dict[int, str] = field(default_factory=dict)
    # The threads that ran a guest, with the vCPU's number, or -1.
    vcpus: dict[int, int] = field(default_factory=dict)
    # How often one of two threads woke the other.
    wakes: Counter[tuple[int, int]] = field(default_factory=Counter)
    # By thread and device: the packets that it received, and those with which it began a run.
    receipts: Counter[tuple[int, str]] = field(default_factory=Counter)
    first_receipts: Counter[tuple[int, str]] = field(default_factory=Counter)

    def see_name(self, tid: int, name: str) -> None:
        self.names[tid] = name
        if (found := _VCPU_NAME.match(name)) and self.vcpus.get(tid, -1) < 0:
            self.vcpus[tid] = int(found[1])

    def guests(self, listed: Processes) -> list[Guest]:
        owners = listed.pid_of_thread | self.pids
        for tid, name in self.names.items():
            if owned := _OWNED_NAME.match(name):
                owners[tid] = owners.get(int(owned[1]), int(owned[1]))
        owners = self._group_the_rest(owners)
        guests = {pid: Guest(pid) for pid in sorted({owners[tid] for tid in self.vcpus})}
        for tid, pid in sorted(({pid: pid for pid in guests} | owners).items()):
            if pid in guests:
                self._add_thread(guests[pid], tid)
        self._add_taps(guests, listed)
        names = {
            pid: listed.guest_names.get(pid) or self._cgroup_name(guest.vcpus)
            for pid, guest in guests.items()
        }
        uses = Counter(names.values())
        for pid, guest in guests.items():
            guest.name = names[pid] if uses[names[pid]] == 1 else None
        return list(guests.values())

    def _group_the_rest(self, owners: dict[int, int]) -> dict[int, int]:
        """Join the threads that wake each other most, but never two vCPUs with one number."""
        groups: dict[int, set[int]] = {}
        by_owner: dict[int, set[int]] = {}
        for tid in {*self.vcpus, *(tid for pair in self.wakes for tid in pair)}:
            groups[tid] = by_owner.setdefault(owners.get(tid, -tid), set())
            groups[tid].add(tid)

        def join(one: int, other: int) -> None:
            both = groups[one] | groups[other]
            numbers = [self.vcpus[tid] for tid in both if self.vcpus.get(tid, -1) >= 0]
            pids = {owners[tid] for tid in both if tid in owners}
            if len(pids) <= 1 and len(set(numbers)) == len(numbers):
                groups.update(dict.fromkeys(both, both))

        most: dict[int, int] = {}
        for pair, count in self.wakes.most_common():
            if count >= _STRAY_SHARE * min(most.setdefault(tid, count) for tid in pair):
                join(*pair)
        # A guest's vCPUs are started in order, so one that woke nobody follows its predecessor.
        for earlier, later in pairwise(sorted(self.vcpus)):
            if self.vcpus[later] > self.vcpus[earlier] >= 0:
                join(earlier, later)
        return owners | {
            tid: next((owners[other] for other in group if other in owners), min(group))
            for tid, group in groups.items()
        }

    def _add_thread(self, guest: Guest, tid: int) -> None:
        if tid in self.vcpus:
            number = self.vcpus[tid]
            guest.vcpus[tid] = number if number >= 0 else len(guest.vcpus)
            guest.roles[tid] = "vcpu"
        elif _VHOST_NAME.match(self.names.get(tid, "")):
            guest.roles[tid] = "vhost"
        else:
            guest.roles[tid] = "main" if tid == guest.pid else "other"

    def _add_taps(self, guests: dict[int, Guest], listed: Processes) -> None:
        """What a guest sends enters the stack at its tap, in the thread that woke to carry it.

        That thread goes on to receive the same packet on bridges and veths, but never first.
        """
        carriers = {
            tid: guest
            for guest in guests.values()
            for tid, role in guest.roles.items()
            if role != "vcpu"
        }
        strangers: Counter[str] = Counter()
        for (tid, device), count in self.receipts.items():
            strangers[device] += -count if tid in carriers else count
        most: dict[int, int] = {}
        owners = {tap: pid for tap, pid in listed.pid_of_tap.items() if pid in guests}
        for (tid, device), count in self.first_receipts.most_common():
            is_usual = count >= _STRAY_SHARE * most.setdefault(tid, count)
            if tid in carriers and is_usual and strangers[device] < 0:
                guest = carriers[tid]
                if owners.setdefault(device, guest.pid) == guest.pid:
                    guest.taps.setdefault(device, []).append(tid)
        for tap, pid in owners.items():
            workers = [tid for tid, role in guests[pid].roles.items() if role == "vhost"]
            guests[pid].taps.setdefault(tap, workers or [pid])

    def _cgroup_name(self, tids: Iterable[int]) -> str | None:
        paths = [self.cgroups[tid].replace(r"\x2d", "-") for tid in tids if tid in self.cgroups]
        found = (re.search(form, path) for form in _CGROUP_NAMES for path in paths)
        return next((match[1] for match in found if match), None)
