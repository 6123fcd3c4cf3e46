"""Layers, events and the division of time, on recordings made up for the cases that we lack."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support import perf_files as perf
from tests.support.internals import patch
from tests.support.profiles import column_by, notes_of, profile_of
from tests.support.xentrace import BLOCKED, RUNNABLE, RUNNING, change, window
from tracekit.analysis.profile.accounting import UNATTRIBUTED, build_profile
from tracekit.analysis.profile.events import label_of, ratios_among, time_events
from tracekit.analysis.profile.layers import with_layers
from tracekit.analysis.profile.paths import CallPaths
from tracekit.columns.intervals import Coverage, union
from tracekit.pipeline.load import load_trace

KERNEL, XEN = 0xFFFFFFFF81000000, 0xFFFF82D040200000
FUNCTIONS = (
    *("_text", "memcpy", "tcp_sendmsg", "xen_hypercall_pv", "gnttab_batch_copy", "xenvif_poll"),
    *("xen_safe_halt", "do_idle", "handle_softirqs", "_etext"),
)


def listing(start, names):
    return "".join(f"{start + 256 * index:016x} T {name}\n" for index, name in enumerate(names))


def layer_of(tmp_path, pid, *stack):
    file = perf.PerfFile()
    chain = [KERNEL + 256 * FUNCTIONS.index(name) for name in stack]
    file.sample(10, pid, chain[0], [perf.CONTEXT_KERNEL, *chain], perf.KERNEL)
    file.write(tmp_path / "perf.data")
    (tmp_path / "kallsyms").write_text(listing(KERNEL, FUNCTIONS))
    [layer] = column_by(profile_of(load_trace([tmp_path], {})), "samples", "layer")
    return layer


@pytest.mark.parametrize(
    ("pid", "stack", "layer"),
    [
        (5, "memcpy", "other kernel"),
        (5, "memcpy tcp_sendmsg", "network stack"),
        (5, "xen_hypercall_pv tcp_sendmsg", "hypercalls"),
        (5, "xen_hypercall_pv gnttab_batch_copy xenvif_poll", "grant tables"),
        (5, "xen_safe_halt", "other kernel"),
        (0, "xen_hypercall_pv", "idle"),
        (0, "xen_hypercall_pv xen_safe_halt do_idle", "idle"),
        (0, "memcpy xenvif_poll handle_softirqs xen_safe_halt do_idle", "netback and netfront"),
        (0, "memcpy handle_softirqs do_idle", "interrupts"),
    ],
)
def test_the_innermost_known_frame_gives_the_layer(pid, stack, layer, tmp_path):
    assert layer_of(tmp_path, pid, *stack.split()) == layer


@pytest.mark.parametrize(
    ("module", "symbol", "layer"),
    [
        ("[xen_netback]", None, "netback and netfront"),
        ("/lib/modules/6.1/xen-netfront.ko.xz", "anything", "netback and netfront"),
        ("[kernel.kallsyms]", "__br_forward", "bridge"),
        ("[kernel.kallsyms]", "ipv4_dst_check", "network stack"),
        ("[kernel.kallsyms]", "iput", None),
        ("[kernel.kallsyms]", "raw_spin_rq_lock_nested", None),
        ("[hypervisor]", "csched2_schedule", "scheduler"),
        ("[hypervisor]", "evtchn_send", "event channels"),
        ("/usr/bin/server", "tcp_connect", "application"),
        ("[vdso]", None, "application"),
        (None, None, None),
    ],
)
def test_rules(module, symbol, layer):
    functions = pa.table(
        {"module": pa.array([module], "string"), "symbol": pa.array([symbol], "string")}
    )
    assert with_layers(functions)["layer"].to_pylist() == [layer]


@pytest.mark.parametrize(("arch", "in_xen"), [("x86_64", True), ("aarch64", False)])
def test_samples_in_xen_and_in_guests(arch, in_xen, tmp_path):
    file = perf.PerfFile(arch=arch)
    for time, mode in enumerate((perf.KERNEL, perf.GUEST_KERNEL, perf.HYPERVISOR)):
        file.sample(time + 1, 0, XEN + 256, mode=mode)
    file.sample(4, 9, KERNEL + 256, mode=perf.GUEST_KERNEL)
    file.sample(5, 9, KERNEL + 512, mode=perf.GUEST_KERNEL)
    file.write(tmp_path / "perf.data")
    (tmp_path / "xen-syms.map").write_text(listing(XEN, ["_stext", "do_grant_table_op", "_etext"]))
    guest = ["_text", "tcp_ack", "default_idle", "_etext"]
    (tmp_path / "guest.kallsyms").write_text(listing(KERNEL, guest))
    samples = column_by(
        profile_of(load_trace([tmp_path], {})), "samples", "mode", "layer", "symbol"
    )
    assert samples["hypervisor", "grant tables", "do_grant_table_op"] == (3 if in_xen else 1)
    assert samples["guest_kernel", "network stack", "tcp_ack"] == 1
    assert samples["guest_kernel", "idle", "default_idle"] == 1


@pytest.mark.parametrize(
    ("event", "label"),
    [
        ("cpu-clock/freq=499/", "cpu-clock"),
        ("cpu-clock:HG", "cpu-clock"),
        ("cycles:ppp", "cycles"),
        ("cycles:uH", "cycles:u"),
        ("cpu_atom/cycles:ppp/", "cycles"),
        ("cpu_core/cycles/u", "cycles:u"),
        ("cpu/instructions,period=9/k", "instructions:k"),
        ("branch-instructions:pp", "branches"),
        ("cpu/event=0x3c,umask=0/", "cpu/event=0x3c,umask=0/"),
        ("raw 0x1a8", "raw 0x1a8"),
    ],
)
def test_labels(event, label):
    assert label_of(event, "counter") == label


def test_which_events_tell_time_and_which_have_ratios():
    hybrid = dict.fromkeys(["cpu_core/cycles/", "cpu_atom/cycles/", "cycles:u"], "counter")
    assert time_events(hybrid) == ["cpu_core/cycles/", "cpu_atom/cycles/"]
    assert time_events(hybrid | {"task-clock": "clock", "cpu-clock": "clock"}) == ["task-clock"]
    assert time_events({"sched:sched_switch": "tracepoint", "instructions": "counter"}) == []
    labels = ["instructions", "dTLB-load-misses", "LLC-loads", "LLC-load-misses", "cycles:u"]
    assert [(ratio.name, ratio.denominator) for ratio in ratios_among(labels)] == [
        ("dTLB-load MPKI", "instructions"),
        ("LLC-load miss %", "LLC-loads"),
    ]


class Recording(perf.PerfFile):
    """Event 0 is of any type. Every sample has the period 7."""

    def __init__(self, event_type):
        super().__init__()
        self.event_type = event_type

    def _attribute(self, event):
        attribute = super()._attribute(event)
        return attribute if event else self.pack("I", self.event_type) + attribute[4:]


class Aligned:
    """Tables that claim to be on one clock."""

    def __init__(self, tables):
        self._tables = tables

    def __getattr__(self, name):
        return getattr(self._tables, name)

    def rows(self, name):
        tied = {"_group": 0, "_timebase": 0, "_errors_to": [0]} if name == "clocks" else {}
        return [row | tied for row in self._tables.rows(name)]


HARDWARE, SOFTWARE = 0, 1


def dom0_times(folder, samples, event_type=SOFTWARE, runs=((0, 0, 1000),)):
    """Profile dom0. A sample is (time, CPU, process), and a run (vCPU, from, to)."""
    file, start = Recording(event_type), 10_000
    file.comm(0, 1, "one")
    file.comm(0, 2, "two")
    for time, cpu, pid in samples:
        file.sample(start + time, pid, cpu=cpu, mode=perf.KERNEL)
    file.write(folder / "perf.data")
    windows = [
        window(
            vcpu,
            change(start + begin, 0, vcpu, RUNNABLE, RUNNING),
            change(start + end, 0, vcpu, RUNNING, BLOCKED),
        )
        for vcpu, begin, end in runs
    ]
    (folder / "xentrace.bin").write_bytes(b"".join(windows))
    trace = load_trace([folder], {"tsc_hz": 1e9, "no_correlate": True})
    profile = build_profile(Aligned(trace.tables))
    return column_by(profile, "cpu_ns", "process"), notes_of(profile)


def test_a_clock_claims_its_period_and_no_more(tmp_path):
    times, notes = dom0_times(tmp_path, [(0, 0, 1), (500, 0, 0), (900, 0, 2), (1000, 0, 1)])
    assert (times, notes) == ({"one": 14, "two": 7, UNATTRIBUTED: 979}, set())


def test_cycles_divide_all_the_time_that_they_cover(tmp_path):
    times, notes = dom0_times(tmp_path, [(0, 0, 1), (1, 0, 1), (2, 0, 0), (400, 0, 2)], HARDWARE)
    assert (times, notes) == ({"one": 200, "two": 100, UNATTRIBUTED: 700}, {"partly_sampled"})


def test_samples_after_the_xentrace_get_no_time(tmp_path):
    times, _ = dom0_times(tmp_path, [(0, 0, 1), (5000, 0, 2)], HARDWARE)
    assert times == {"one": 1000}


def test_each_vcpu_is_divided_by_its_own_samples(tmp_path):
    samples = [(0, 0, 1), (1, 1, 2), (2, 1, 2), (3, 1, 2), (1000, 0, 1)]
    times, _ = dom0_times(tmp_path, samples, runs=((0, 0, 1000), (1, 0, 10)))
    assert times == {"one": 14, "two": 10, UNATTRIBUTED: 986}


def test_tracepoints_are_not_time(tmp_path):
    file = perf.PerfFile()
    event = file.tracepoint("net:tick", [])
    file.sample(1)
    file.sample(2, event=event)
    profile = profile_of(load_trace([file.write(tmp_path / "perf.data")], {}))
    assert column_by(profile, "cpu_ns", "mode") == {"user": 7}
    assert column_by(profile, "period", "mode") == {"user": 14}
    assert not notes_of(profile)


SPANS = st.lists(st.lists(st.integers(-20, 20), min_size=2, max_size=2).map(sorted).map(tuple))


@given(SPANS, SPANS)
def test_coverage_counts_each_moment_once(spans, asked):
    moments = {moment for span in spans for moment in range(*span)}
    starts, ends = np.array(asked, np.int64).reshape(-1, 2).T
    expected = [len(moments & set(range(*span))) for span in asked]
    assert Coverage.of(union(spans)).within(starts, ends).tolist() == expected


def test_long_profiles_are_summed_in_parts(tmp_path, monkeypatch):
    patch(monkeypatch, profile_frames_at_once=16)
    random, file, chains = np.random.default_rng(1), perf.PerfFile(), []
    for time in range(1, 200):
        chains.append(random.integers(1, 5, random.integers(1, 30)).tolist())
        addresses = [KERNEL + 256 * index + time % 2 for index in chains[-1]]
        file.sample(time, 5, addresses[0], [perf.CONTEXT_KERNEL, *addresses], perf.KERNEL)
    file.write(tmp_path / "perf.data")
    (tmp_path / "kallsyms").write_text(listing(KERNEL, FUNCTIONS))
    profile = profile_of(load_trace([tmp_path], {}))
    reached = Counter(FUNCTIONS[index] for chain in chains for index in set(chain))
    assert column_by(profile, "total_samples", "symbol") == reached
    found = CallPaths(profile, profile.sites)
    names, counts = found.frames["name"].to_pylist(), found.totals("samples")
    drawn = {
        tuple(names[frame] for frame in path[2:]): count
        for part, paths in found.parts()
        for path, count in zip(paths.to_pylist(), counts[part], strict=True)
    }
    assert drawn == Counter(tuple(FUNCTIONS[index] for index in chain[::-1]) for chain in chains)
