"""The guests of a KVM host: their threads and taps, and their vCPUs' states, exits and interrupts.

Whose a thread is may show only at the end of a capture, so each vCPU's rows are held until then.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, null_if_negative, nullable, to_numpy
from tracekit.columns.groups import distinct, distinct_by_hash, rows_by_key
from tracekit.columns.rows import NEVER, NO_ROWS, NONE, Fields, changes, join, take
from tracekit.columns.spool import Kept, Spool
from tracekit.columns.strings import Names, name_values
from tracekit.formats.linux.event_formats import value_names
from tracekit.formats.linux.hits import Hits
from tracekit.formats.linux.interpreters.kvm import vcpus
from tracekit.formats.linux.interpreters.kvm.guests import CANDIDATE_NAME, Census, Guest
from tracekit.formats.linux.interpreters.kvm.vcpus import Edge
from tracekit.formats.linux.interpreters.thread_states import SWITCH, SWITCH_RECORDS, ThreadStates
from tracekit.formats.linux.recording import MAX_CPUS, Interpreter, Recording
from tracekit.formats.sidefiles import ps

_EXIT, _ENTRY, _WAKEUP = "kvm:kvm_exit", "kvm:kvm_entry", "kvm:kvm_vcpu_wakeup"
_EDGES = {_EXIT: Edge.EXIT, _ENTRY: Edge.ENTRY, _WAKEUP: Edge.WAKEUP}
_INJECTION, _SIGNAL = "kvm:kvm_inj_virq", "kvm:kvm_apic_accept_irq"
_RECEIVE = "net:netif_receive_skb"
# The value of `isa` on Intel, whose reasons keep flags above these bits.
_VMX, _BASIC_REASON = 1, 0xFFFF
_SYMBOLIC = re.compile(r"(?=__print_symbolic\w*\(\W*REC->exit_reason\b)")


class _ByThread:
    """Columns of numbers for each thread, kept within the memory budget."""

    def __init__(self, *names: str) -> None:
        self._names, self._spool = names, Spool()
        self._parts: dict[int, list[list[Kept]]] = defaultdict(list)

    def add(self, rows: Fields) -> None:
        for tid, own in rows_by_key(rows["tid"]):
            self._parts[tid].append([self._spool.keep(nullable(rows[n][own])) for n in self._names])

    def pop(self, tid: int) -> Fields:
        parts = [map(to_numpy, map(self._spool.fetch, part)) for part in self._parts.pop(tid, [])]
        rows = [dict(zip(self._names, part, strict=True)) for part in parts]
        return join(rows) if rows else dict.fromkeys(self._names, NO_ROWS)


class Guests(Interpreter):
    """Fills the tables of `model/catalog/xen.py`, and `slices` with exits."""

    tracepoints = (*_EDGES, _INJECTION, _SIGNAL, _RECEIVE, *ThreadStates.tracepoints)

    def __init__(self, recording: Recording) -> None:
        super().__init__(recording)
        if _EXIT in recording.recorded and _ENTRY in recording.recorded:
            self.drawn = (_EXIT, _ENTRY)
        self._has_switches = SWITCH in recording.recorded or SWITCH_RECORDS in recording.recorded
        self._cpus: set[int] = set()
        self._first_time = NEVER
        self._census, self._reasons = Census(), Names()
        self._states = _ByThread("time", "end", "state", "cpu")
        self._edges = _ByThread("time", "edge", "reason", "cpu")
        self._interrupts = _ByThread("time", "vector")

    def add(self, window: Mapping[str, Hits]) -> None:
        if edges := [self._edges_of(window[name]) for name in _EDGES if name in window]:
            rows = join(edges)
            self._edges.add(take(rows, np.argsort(rows["rank"])))
        if hits := window.get(_INJECTION):
            vectors = hits.integers("vector" if "vector" in hits.fields else "irq")
            self._interrupts.add(hits.rows | {"vector": vectors.astype(np.int16)})
        if hits := window.get(_SIGNAL):
            signals = {"raw_ts": hits.rows["time"], "tid": hits.rows["tid"]}
            signals["target"] = hits.integers("apicid")
            from_host = ~np.isin(signals["tid"], list(self._census.vcpus))
            self.recording.sink.emit("_vcpu_signals", take(signals, from_host))
        self._add_states()
        if not self._census.vcpus:
            return
        for hits in filter(len, window.values()):
            self._first_time = min(self._first_time, int(hits.rows["time"][0]))
            self._cpus.update(hits.rows["cpu"][distinct(hits.rows["cpu"])[1]].tolist())
        if _RECEIVE in window:
            self._count_receipts(window[_RECEIVE], window.get(SWITCH))

    def finish(self, last_time: int) -> None:
        self._add_states()
        census, recording = self._census, self.recording
        for tid, (pid, name) in recording.threads.known().items():
            if pid > 0:
                census.pids[tid] = pid
            if name and tid not in census.names:
                census.see_name(tid, name)
        if not census.vcpus:
            return
        if cpus := sorted(cpu for cpu in self._cpus if 0 <= cpu < MAX_CPUS):
            span = {"raw_ts": max(self._first_time, 0), "_raw_end": last_time}
            recording.sink.emit("_physical_cpus", {"cpu": np.array(cpus), **span})
        tids = np.array(list(census.vcpus))
        if cgroups := recording.cgroups.at(tids, np.full(len(tids), last_time)):
            paths = zip(census.vcpus, cgroups.to_pylist(), strict=True)
            census.cgroups = {tid: path for tid, path in paths if path}
        for guest in census.guests(ps.processes(recording.capture)):
            self._emit_guest(guest)
            for tid, number in guest.vcpus.items():
                self._emit_vcpu(tid, guest.pid, number)

    def _edges_of(self, hits: Hits) -> Fields:
        edge = _EDGES[hits.tracepoint.name]
        tids, numbers = hits.rows["tid"], hits.integers("vcpu_id")
        firsts = distinct(tids)[1]
        for tid, number in zip(tids[firsts].tolist(), numbers[firsts].tolist(), strict=True):
            if tid > 0 and self._census.vcpus.get(tid, NONE) == NONE:
                self._census.vcpus[tid] = number if 0 <= number < 1 << 16 else NONE
        reasons = self._reasons.encode(_exit_reasons(hits)) if edge == Edge.EXIT else NONE
        return {name: hits.rows[name] for name in ("time", "rank", "tid", "cpu")} | {
            "edge": np.full(len(hits), edge, np.int8),
            "reason": np.full(len(hits), reasons, np.int32),
        }

    def _add_states(self) -> None:
        """Keep the states of vCPUs, and count the wake-ups between them and their like."""
        census, names = self._census, self.recording.threads.names
        is_candidate = np.append(names.matching(CANDIDATE_NAME), False)
        if not (census.vcpus or is_candidate.any()):
            return
        for rows in self.recording.ended_states:
            named = take(rows, is_candidate[rows["name"]])
            for tid, name in _counts(named["tid"], named["name"]):
                census.see_name(tid, names[name])
            known = list(census.vcpus)
            self._states.add(take(rows, np.isin(rows["tid"], known) & (rows["time"] >= 0)))
            woken = take(rows, (rows["waker_context"] <= 0) & (rows["waker_tid"] != rows["tid"]))
            pairs = np.sort(np.stack([woken["tid"], woken["waker_tid"]]), axis=0)
            counts = np.isin(pairs, known).any(axis=0)
            counts &= np.isin(pairs, [*known, *census.names]).all(axis=0)
            census.wakes += _counts(pairs[0][counts], pairs[1][counts])

    def _count_receipts(self, hits: Hits, switches: Hits | None) -> None:
        devices = Names()
        tids, codes = hits.rows["tid"], devices.encode(hits.text("name"))
        every, ranks = tids.astype(np.int64), hits.rows["rank"]
        if switches:
            every = np.append(every, switches.integers("next_pid"))
            ranks = np.append(ranks, switches.rows["rank"])
        order = np.lexsort((ranks, every))
        follows_switch = np.roll(order >= len(hits), 1) & ~changes(every[order])
        firsts = order[follows_switch & (order < len(hits))]
        census = self._census
        for counter, rows in ((census.receipts, slice(None)), (census.first_receipts, firsts)):
            counts = _counts(tids[rows], codes[rows]).items()
            counter.update({(tid, devices[code]): n for (tid, code), n in counts if code != NONE})

    def _emit_guest(self, guest: Guest) -> None:
        sink, domain = self.recording.sink, {"domain": guest.pid}
        sink.emit("_domains", {"domain": np.array([guest.pid]), "name": guest.name})
        threads = {
            "tid": np.array(list(guest.roles)),
            "role": pa.array(guest.roles.values()),
            "vcpu": null_if_negative(np.array([guest.vcpus.get(t, NONE) for t in guest.roles])),
        }
        sink.emit("_guest_threads", {**domain, **threads})
        for tap, tids in guest.taps.items():
            sink.emit("_guest_taps", {**domain, "interface": tap, "tid": np.array(tids)})

    def _emit_vcpu(self, tid: int, pid: int, number: int) -> None:
        sink, whose = self.recording.sink, {"domain": pid, "vcpu": number}
        edges, interrupts = self._edges.pop(tid), self._interrupts.pop(tid)
        threads = self._states.pop(tid)
        if self._has_switches:
            threads = vcpus.with_first_run(threads, edges)
        states = vcpus.vcpu_states(threads, *vcpus.halts(edges, self._reasons))
        if len(states["time"]):
            sink.emit("vcpu_states", {**vcpus.state_columns(states), **whose})
        if (edges["edge"] == Edge.EXIT).any():
            exits = vcpus.exit_columns(edges, states, self._reasons)
            sink.emit("slices", {**exits, **whose, "track": f"d{pid}v{number} VM exits"})
        if len(times := interrupts["time"]):
            vectors = null_if_negative(interrupts["vector"])
            sink.emit("_vcpu_interrupts", {"raw_ts": times, "vector": vectors, **whose})


def _counts(one: Array, other: Array) -> Counter[tuple[int, int]]:
    groups, firsts = distinct_by_hash(one, other)
    pairs = zip(one[firsts].tolist(), other[firsts].tolist(), strict=True)
    return Counter(dict(zip(pairs, np.bincount(groups).tolist(), strict=True)))


def _exit_reasons(hits: Hits) -> pa.DictionaryArray:
    """Name the reasons as the kernel prints them. Its format has Intel's table, and then AMD's."""
    if "exit_reason" not in hits.fields:
        return hits.text("exit_reason_name")
    calls = _SYMBOLIC.split(hits.tracepoint.print_format)[1:] or [""]
    is_intel = (hits.integers("isa") == _VMX).any()
    mask, call = (_BASIC_REASON, calls[0]) if is_intel else (0xFFFFFFFF, calls[-1])
    names = {value & mask: name for value, name in value_names(call, "exit_reason").items()}
    return name_values(hits.integers("exit_reason") & mask, lambda n: names.get(n, f"{n:#x}"))
