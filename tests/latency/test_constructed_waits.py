"""Who is charged in situations that no recording shows. All states here are constructed."""

import re
from types import ModuleType

import pytest

from tests.latency.staging import XENTRACE, Stage, time_by
from tests.support.environment import ROOT
from tracekit.analysis.latency.waits import described
from tracekit.correlate.waits.parts import KIND
from tracekit.correlate.waits.rules import RULES
from tracekit.model.catalog.waits import KINDS, WaitKind


def preempted_web(stage, start=0, end=10_000):
    stage.vcpu("web", (-5000, "running", 1), (start, "runnable", 1), (end, "running", 1), 99_000)
    stage.vcpu("hog", (start, "running", 1), (end, "runnable", 1), 99_000)
    return stage


def runnable(stage, *columns):
    parts = time_by(stage.derive(), "kind", *columns)
    return {key[1:]: us for key, us in parts.items() if key[0].endswith("runnable")}


def test_a_wait_is_split_where_its_holder_changes():
    stage = Stage()
    stage.vcpu("web", (-50, "blocked", None), (0, "runnable", 1), (9000, "running", 1), 9900)
    stage.vcpu("hog", (-50, "running", 1), (4000, "blocked", None), 9900)
    stage.vcpu("dom0", (4005, "running", 1), (7000, "blocked", None), 9900)
    stage.request_to_web(0, 9050)
    assert runnable(stage, "reason", "holder_machine", "holder_domain") == {
        ("woken", "hog", 2): 4005,
        ("woken", "dom0", 0): 2995,
        ("idle_cpu", None, None): 2000,
    }


def test_states_at_the_edges_of_a_capture_count():
    stage = preempted_web(Stage())
    stage.rows["_vcpu_edge_states"] = stage.rows.pop("vcpu_states")
    stage.request_to_web(1000, 10_050)
    assert runnable(stage, "holder_machine") == {("hog",): 9000}


def test_dom0_is_charged_on_the_way_out():
    stage = Stage()
    stage.vcpu("web", (-50, "running", 1), 9900)
    stage.vcpu("dom0", (0, "blocked", None), (110, "runnable", 0), (5000, "running", 0), 9900)
    stage.vcpu("hog", (0, "running", 0), (5000, "runnable", 0), 9900)
    stage.exchange(("vif1.0", 0), ("web/eth0", 50), ("web/eth0", 100), ("vif1.0", 5020))
    assert runnable(stage, "machine", "cpu", "holder_machine") == {("dom0", 0, "hog"): 4890}


@pytest.mark.parametrize(("arrives", "charged"), [(10_050, {("web",): 10_000}), (5000, {})])
def test_a_sender_is_charged_only_if_it_had_to_run_again(arrives, charged):
    stage = preempted_web(Stage())
    stage.exchange(("vif1.0", -200), ("web/eth0", -100), ("web/eth0", -5), ("vif1.0", arrives))
    assert runnable(stage, "machine") == charged


@pytest.mark.parametrize(
    ("handler", "received", "charged"),
    [
        ((0,), 10_050, {(0,): 9000}),
        ((1,), 10_050, {}),
        ((), 10_050, {(0,): 9000}),
        ((), 15_000, {}),
    ],
)
def test_of_several_vcpus_only_the_one_with_the_packet_is_charged(handler, received, charged):
    """Without a tracepoint, it is the one that got its CPU just before the packet moved."""
    stage = preempted_web(Stage())
    stage.vcpu("web", (-5000, "running", 2), 99_000, vcpu=1)
    stage.exchange(("vif1.0", 1000), ("web/eth0", received, *handler))
    assert runnable(stage, "vcpu") == charged
    notes = {row["code"] for row in stage.derive().rows("diagnostics")}
    assert notes == (set() if handler else {"vcpu_inferred"})


def test_a_thread_takes_its_waits_from_vcpu_to_vcpu():
    stage = preempted_web(Stage(), 1000, 3000)
    stage.vcpu("web", (0, "running", 2), (2000, "runnable", 2), (6000, "running", 2), 9000, vcpu=1)
    stage.thread("web", 7, "nginx", (0, "running", 0), (4000, "running", 1), 9000)
    stage.exchange(("web/socket", 500, 0, 7), ("web/socket", 7000, 1, 7))
    assert runnable(stage, "vcpu", "tid") == {(0, 7): 2000, (1, 7): 2000}


def test_waits_during_a_long_flight_are_not_charged():
    """Only the wait that ends as the packet arrives counts, and only beyond the quickest flight."""
    stage = Stage()
    changes = [(0, "running"), (5000, "runnable"), (9000, "running"), (15_000, "runnable")]
    stage.vcpu("web", *((*change, 1) for change in changes), (30_000, "running", 1), 99_000)
    stage.exchange(("far/eth0", 0), ("web/eth0", 30_050))
    stage.exchange(("far/eth0", 40_000), ("web/eth0", 60_000))
    assert runnable(stage, "exchange") == {(1,): 10_000}


def test_nothing_is_laid_across_lost_records():
    stage = Stage()
    stage.vcpu("web", (0, "runnable", 1), (2000, "lost", None), (8000, "running", 1), 9900)
    stage.thread("web", 7, "nginx", (0, "runnable", 0), (8000, "running", 0), 9900)
    stage.add("losses", XENTRACE, 1000, 8000, cpu=1)
    stage.exchange(("web/socket", 0, 0, 7), ("web/socket", 9000, 0, 7))
    assert time_by(stage.derive(), "kind", "reason") == {
        ("vcpu_runnable", None): 2000,
        ("unexplained", "lost"): 6000,
        ("running", None): 1000,
    }


def test_nothing_is_laid_from_an_unaligned_clock():
    stage = preempted_web(Stage(unaligned=[XENTRACE]))
    stage.exchange(("web/socket", 1000, 0), ("web/socket", 10_050, 0))
    tables = stage.derive()
    assert time_by(tables, "kind", "reason") == {("unexplained", "unaligned"): 9050}
    assert [row["code"] for row in tables.rows("diagnostics")] == ["states_not_aligned"]
    assert not tables.has_rows("findings")


def test_an_unaligned_xentrace_is_named_although_the_guests_threads_are_known():
    stage = preempted_web(Stage(unaligned=[XENTRACE]))
    stage.thread("web", 7, "nginx", (0, "running", 0), 99_000)
    stage.exchange(("web/socket", 1000, 0), ("web/socket", 10_050, 0))
    assert time_by(stage.derive(), "kind", "reason") == {("unexplained", "unaligned"): 9050}


def busy_server(stage):
    states = (0, "sleeping", None), (120, "runnable", 0), (3000, "running", 0)
    then = (3500, "uninterruptible", None), (5000, "running", 0), 9000
    stage.thread("far", 7, "nginx", *states, *then)
    stage.thread("far", 8, "make", (0, "running", 0), (3000, "runnable", 0), 9000)
    return stage


def test_without_tracepoints_the_server_is_the_thread_that_the_request_woke():
    stage = busy_server(Stage())
    stage.exchange(("far/eth0", 100), ("far/eth0", 5100))
    assert time_by(stage.derive(), "kind", "reason", "tid", "holder_tid") == {
        ("thread_blocked", "not_yet_woken", 7, None): 20,
        ("thread_runnable", "woken", 7, 8): 2880,
        ("running", None, 7, None): 600,
        ("thread_blocked", "uninterruptible", 7, None): 1500,
    }


@pytest.mark.parametrize("events", [[("receive", 0)], [("receive", 0), ("queue", 20)]])
def test_a_remote_servers_turn_is_not_charged_to_the_thread_that_its_reply_interrupts(events):
    stage = busy_server(Stage())
    for kind, after in events:
        stage.add("_net_events", "far/perf", 5100 + after, kind=kind, tid=7)
    stage.exchange(("far/eth0", 100, 0, 9), ("far/eth0", 5100, 0, 7))
    assert time_by(stage.derive(), "kind", "reason") == {("server", "undivided"): 5000}


@pytest.mark.parametrize(("sent", "answered", "charged"), [(1000, 10_200, 9000), (-50, 9000, 0)])
def test_the_guest_behind_a_backend_is_charged_only_if_it_is_the_server(sent, answered, charged):
    stage = preempted_web(Stage())
    stage.exchange(("vif1.0", sent), ("vif1.0", answered))
    assert sum(runnable(stage, "machine").values()) == charged


def test_under_kvm_a_cpus_holder_is_a_host_thread_or_the_guest_that_it_belongs_to():
    stage = Stage()
    stage.rows["machines"][1] |= {"host": "far", "domain": 700}
    for pid, name in (700, "web"), (800, "batch"):
        stage.add("_domains", "far/perf", 0, domain=pid, name=name)
    stage.add("vcpu_states", "far/perf", 0, 5000, domain=700, vcpu=0, cpu=1, state="runnable")
    stage.add(
        "thread_states", "far/perf", 0, 2000, pid=9, tid=9, comm="make", cpu=1, state="running"
    )
    stage.add("_guest_threads", "far/perf", 0, domain=800, tid=801, role="vcpu", vcpu=0)
    stage.add("thread_states", "far/perf", 2000, 5000, pid=800, tid=801, cpu=1, state="running")
    stage.exchange(("web/socket", 0, 0), ("web/socket", 5000, 0))
    assert runnable(stage, "_holder", "holder_machine", "holder_domain", "holder_tid") == {
        ("make", "far", None, 9): 2000,
        ("batch", "batch", 800, 801): 3000,
    }


def test_the_manuals_kind_of_wait_needs_only_its_rule_and_its_entry(monkeypatch):
    section = (ROOT / "docs/extending.md").read_text().partition("## A kind of wait")[2]
    source, entry = re.findall(r"```python\n(.*?)```", section, re.S)[:2]
    rule = ModuleType("softirq")
    exec(source, vars(rule))
    monkeypatch.setitem(KIND, "softirq", len(KIND))
    monkeypatch.setitem(KINDS, "softirq", eval(entry, {"WaitKind": WaitKind}))
    monkeypatch.setattr("tracekit.correlate.waits.derive.RULES", [rule, *RULES])

    stage = Stage()
    stage.thread("web", 7, "nginx", (0, "running", 0), 9000)
    for cpu, category in (0, "softirq"), (1, "softirq"), (0, "syscall"):
        start = 2000 if (cpu, category) == (0, "softirq") else 5000
        stage.add("slices", "web/perf", start, start + 1000, cpu=cpu, category=category)
    stage.exchange(("web/socket", 1000, 0, 7), ("web/socket", 7000, 0, 7))
    told = [(described(row).clause, row["dur"]) for row in stage.derive().rows("waits")]
    assert told == [
        ("nginx in web was running", 1_000_000),
        ("nginx in web was interrupted by a softirq", 1_000_000),
        ("nginx in web was running", 4_000_000),
    ]
