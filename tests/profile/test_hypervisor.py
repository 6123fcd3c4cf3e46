"""The summary of a xentrace, beside `xenalyze`."""

import re
from collections import defaultdict

import numpy as np
import pytest

from tests.support.environment import shared
from tests.support.internals import patch
from tests.support.profiles import profile_of
from tests.support.xentrace import (
    BLOCKED,
    IDLE,
    RUNNABLE,
    RUNNING,
    change,
    record,
    truth_of,
    window,
    xenalyze,
)
from tracekit.analysis.profile.hypervisor import exit_summary, hypercall_summary, vcpu_summary
from tracekit.pipeline.load import load_trace

HVM = "captures/extras/xentrace-hvm/xentrace.bin"
LOST = "captures/extras/xentrace-lost/xentrace.bin"
CORPUS = "corpus/xentrace/credit2-hvm.bin"
SETS = [
    f"captures/{name}/captures/dom0/xentrace.bin"
    for name in ("sample", "contended-credit", "tcp-http")
]


def tables_of(path):
    """At this rate, our nanoseconds are xenalyze's cycles."""
    return load_trace([path], {"tsc_hz": 1e9}).tables


def summary_lines(name, pattern):
    """Yield the domain, the vCPU and the pattern's groups, of the lines about real vCPUs."""
    domain = vcpu = None
    for line in xenalyze(name, "--summary").splitlines():
        if found := re.match(r"\|-- Domain (\d+)", line):
            domain, vcpu = int(found[1]), None
        elif found := re.match(r"-- v(\d+)", line):
            vcpu = int(found[1])
        elif vcpu is not None and domain < IDLE and (found := re.match(pattern, line)):
            yield domain, vcpu, *found.groups()


def keyed(table, *keys):
    return {tuple(row[key] for key in ("domain", "vcpu", *keys)): row for row in table.to_pylist()}


@pytest.mark.parametrize("name", [*SETS, HVM, LOST, CORPUS])
def test_states_and_wakes(name):
    ours = keyed(vcpu_summary(tables_of(shared(name))))
    pattern = r" +(running|runnable|blocked|offline|wake|preempt): +(\d+) +(\S+)s +(\d+)"
    lines = list(summary_lines(name, pattern))
    assert {line[:2] for line in lines} == ours.keys()
    for domain, vcpu, state, count, seconds, mean in lines:
        row = ours[domain, vcpu]
        if state in ("wake", "preempt"):
            assert row["wakes" if state == "wake" else "preemptions"] == int(count)
        elif state == "running":
            # xenalyze counts a run again at each decision to continue, and assumes 2.4 GHz.
            hz = 2.4e9 if name == CORPUS else truth_of(name)["tsc_hz"]
            assert row["running_ns"] / hz == pytest.approx(float(seconds), abs=0.005)
        else:
            assert row[f"{state}_ns"] // int(count) == int(mean)


@pytest.mark.parametrize("name", [HVM, *SETS[:2]])
def test_wake_percentiles_are_those_of_the_records(name):
    woken, latencies = {}, defaultdict(list)
    pattern = r"^\* +21(\d\d)1 \d +(\d+) \[ *([0-9a-f]+)"
    has_run = set()
    for states, time, word in re.findall(pattern, xenalyze(name, "--dump-raw-process"), re.M):
        vcpu = divmod(int(word, 16), 1 << 16)
        if states == "21" and vcpu in has_run:
            woken[vcpu] = int(time)
        elif "0" in states:
            has_run.add(vcpu)
            if vcpu in woken:
                latencies[vcpu].append(int(time) - woken.pop(vcpu))
    ours = keyed(vcpu_summary(tables_of(shared(name))))
    assert latencies.keys() == ours.keys()
    for vcpu, own in latencies.items():
        expected = np.percentile(own, [50, 90, 99], method="inverted_cdf")
        found = [ours[vcpu][f"wake_p{rank}_ns"] for rank in (50, 90, 99)]
        assert found == pytest.approx(expected, rel=1e-3)
        assert ours[vcpu]["wake_max_ns"] == max(own)


def test_exits_in_many_rounds_add_up_to_the_same(monkeypatch):
    whole = exit_summary(tables_of(shared(HVM)))
    patch(monkeypatch, buffer_batch_rows=200, exit_summary_bytes=lambda: 0)
    assert sum(whole["count"].to_pylist()) > 5 * 200
    assert exit_summary(tables_of(shared(HVM))) == whole


@pytest.mark.parametrize("name", [HVM, CORPUS])
def test_exits(name):
    pattern = r" (?:VMEXIT_)?([A-Z_]+) +(\d+) +\S+s +\S+% +(\d+) cyc"
    expected = {line[:3]: (int(line[3]), int(line[4])) for line in summary_lines(name, pattern)}
    ours = keyed(exit_summary(tables_of(shared(name))), "reason")
    assert {k: (r["count"], r["elapsed_ns"] // r["count"]) for k, r in ours.items()} == expected


def test_hypercalls():
    pattern = r"    (\w+) +\[ ?\d+\]: +(\d+)"
    expected = {
        (domain, vcpu, call.replace("evtchn", "event_channel")): int(count)
        for domain, vcpu, call, count in summary_lines(LOST, pattern)
    }
    ours = keyed(hypercall_summary(tables_of(shared(LOST))), "hypercall")
    assert {key: row["count"] for key, row in ours.items() if key[0] is not None} == expected
    batched = sum(row["in_multicall"] for row in ours.values())
    assert batched == sum(int(n) for *_, n in summary_lines(LOST, r".*\(subcall\) +(\d+)")) > 0


def test_a_halt_costs_only_the_time_on_a_cpu(tmp_path):
    exit_event, entry_event, halt = 0x81102, 0x81001, 12
    (tmp_path / "xentrace.bin").write_bytes(
        window(
            0,
            change(1000, 1, 0, RUNNABLE, RUNNING),
            record(exit_event, 2000, halt, 0, 0),
            change(2030, 1, 0, RUNNING, BLOCKED),
            change(7000, 1, 0, BLOCKED, RUNNABLE),
            change(7500, 1, 0, RUNNABLE, RUNNING),
            record(entry_event, 7504),
        )
    )
    [row] = exit_summary(tables_of(tmp_path)).to_pylist()
    assert (row["machine"], row["cpu_ns"], row["elapsed_ns"]) == ("dom1", 34, 5000)


def test_domains_without_samples_keep_their_time():
    trace = load_trace([shared(HVM).parent], {})
    profile = profile_of(trace)
    running = {row["machine"]: row["running_ns"] for row in vcpu_summary(trace.tables).to_pylist()}
    assert running.keys() == {"dom0", "pvh"}
    assert {each.machine: each.cpu_ns for each in profile.machines} == pytest.approx(
        running, rel=1e-3
    )
    assert all(each.unattributed_ns == each.cpu_ns for each in profile.machines)
