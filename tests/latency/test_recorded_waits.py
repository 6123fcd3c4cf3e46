"""Waits in real recordings, judged by what the workloads themselves recorded."""

from collections import Counter, defaultdict

import numpy as np
import pytest

from tests.latency.staging import loaded, time_by
from tests.support.environment import CAPTURE_SETS
from tests.support.internals import patch
from tests.support.truth import Truth
from tracekit.correlate.scheduling import StateIndex
from tracekit.correlate.waits import derive
from tracekit.model.catalog.waits import KINDS, REASONS

CONTENDED = ("sample", "contended-credit", "contended-credit2")
MS = 10**6
SUBSETS = {
    "everything": {},
    "no perf.data": {"skip": ("*/perf.data",)},
    "dom0 alone": {"only": ("dom0/vif*", "dom0/xentrace*")},
}


def slow_exchanges(name, tables):
    """Yield each exchange over 5 ms with its row of the truth, its span in cycles and its waits."""
    truth = Truth(name)
    wall, requests = truth.ruler("dom0", "realtime"), truth.rows("requests.csv")
    sent = [int(row["client_send_tsc"]) for row in requests]
    waits = defaultdict(list)
    for row in tables.rows("waits"):
        waits[row["exchange"]].append(row)
    for row in tables.rows("exchanges"):
        if row["dur"] > 5 * MS:
            start, end = wall.to_tsc([row["ts"], row["ts"] + row["dur"]])
            request = requests[np.searchsorted(sent, start) - 1]
            yield request, (start, end), waits[row["exchange"]]


def requests_with_exchanges(truth, tables):
    exchanges = [row for row in tables.rows("exchanges") if row["protocol"] == "TCP"]
    return zip(truth.rows("requests.csv"), exchanges, strict=True)


def web_runnable(waits):
    return [row for row in waits if (row["kind"], row["machine"]) == ("vcpu_runnable", "web")]


def is_close(found, true):
    return abs(found - true) <= max(0.1 * true, 0.5 * MS)


def time_without_cpu(name, machine, start, end):
    """What a spinning guest measured itself, with no help from xentrace."""
    truth = Truth(name)
    gaps = np.array([list(map(int, row.values())) for row in truth.rows(f"{machine}/burn.csv")])
    return np.diff(gaps.clip(start, end)).sum() / truth.tsc_hz * 1e9


@pytest.mark.parametrize(
    ("name", "subset"),
    [*((name, "everything") for name in CONTENDED), *(("sample", s) for s in list(SUBSETS)[1:])],
)
def test_slow_exchanges_wait_as_long_as_the_truth_says_and_for_hog(name, subset):
    verdicts = []
    for request, _, waits in slow_exchanges(name, loaded(name, **SUBSETS[subset]).tables):
        own = web_runnable(waits)
        true = int(request["web_v0_runnable_ns"])
        held = sum(row["dur"] for row in own if row["holder_domain"] == Truth(name).domain("hog"))
        verdicts.append(is_close(sum(row["dur"] for row in own), true) and is_close(held, true))
        assert {row["holder_machine"] for row in own} <= {"hog"}
    assert len(verdicts) >= Truth(name).facts["requests"]["slower_than_5_ms"] - 1
    assert np.mean(verdicts) >= 0.95


@pytest.mark.parametrize("name", CONTENDED)
def test_the_guests_own_spinners_agree_on_the_wait_and_its_holder(name):
    verdicts = []
    for _, span, waits in slow_exchanges(name, loaded(name).tables):
        found = sum(row["dur"] for row in web_runnable(waits))
        whole = sum(row["dur"] for row in waits)
        web_stopped, hog_stopped = (time_without_cpu(name, m, *span) for m in ("web", "hog"))
        verdicts.append(is_close(found, web_stopped) and is_close(found, whole - hog_stopped))
    assert np.mean(verdicts) >= 0.95


@pytest.mark.parametrize("name", CAPTURE_SETS)
def test_parts_tile_each_exchange_and_each_journey_outside_any(name):
    tables = loaded(name).tables
    ends = {}
    for row in tables.rows("waits"):
        owner = ("exchange", row["exchange"]) if row["exchange"] else ("journey", row["journey"])
        first, end = ends.get(owner, (row["ts"], row["ts"]))
        assert row["ts"] == end
        assert row["dur"] > 0
        assert row["kind"] in KINDS
        assert row["reason"] in (*REASONS, None)
        ends[owner] = first, end + row["dur"]
    spans = {
        (table, row[table]): (row["ts"], row["ts"] + row["dur"])
        for table in ("exchange", "journey")
        for row in tables.rows(f"{table}s")
        if row["dur"] and (not row.get("_exchange") or (table, row[table]) in ends)
    }
    assert ends == spans


def test_the_vcpu_is_charged_before_the_thread():
    """The guest believes that its server ran for 30 ms, in which the vCPU was preempted."""
    tables = loaded("contended-credit").tables
    slowest = max(tables.rows("exchanges"), key=lambda row: row["dur"])["exchange"]
    parts = Counter(time_by(tables, "kind", "reason", "_comm", "_holder", exchange=slowest))
    assert dict(parts.most_common(2)) == {
        ("vcpu_runnable", "preempted", "udp_server", "hog"): pytest.approx(30_000, abs=50),
        ("thread_runnable", "preempted", "udp_server", "burn"): pytest.approx(1090, abs=20),
    }


def test_work_in_the_server_is_running_time_of_its_thread():
    """The work lasts 15 ms by the clock, of which the thread may lose a little to others."""
    truth, tables = Truth("tcp-http"), loaded("tcp-http").tables
    by_exchange = time_by(tables, "kind", "_comm", "exchange")
    for request, row in requests_with_exchanges(truth, tables):
        running = by_exchange["running", "http_server", row["exchange"]]
        assert 0.9 * int(request["work_us"]) <= running < int(request["work_us"]) + 5000


def test_each_of_several_vcpus_is_charged_no_more_than_it_waited():
    """The truth counts every wait of a vCPU, also while the other one has the packet."""
    truth, tables = Truth("tcp-http"), loaded("tcp-http").tables
    charged = time_by(tables, "kind", "machine", "vcpu", "exchange")
    for machine, vcpu in (("web", 0), ("web", 1), ("dom0", 0), ("dom0", 1)):
        found, true = np.transpose(
            [
                (
                    1000 * charged.get(("vcpu_runnable", machine, vcpu, row["exchange"]), 0),
                    int(request[f"{machine}_v{vcpu}_runnable_ns"]),
                )
                for request, row in requests_with_exchanges(truth, tables)
            ]
        )
        assert found.sum() > 0
        assert (found <= true + 0.2 * MS).all()


def test_the_idle_domain_is_no_neighbour():
    parts = time_by(loaded("quiet").tables, "kind", "reason", "holder_machine", "holder_domain")
    waits = {key[1:]: us for key, us in parts.items() if key[0] == "vcpu_runnable"}
    assert waits["idle_cpu", None, None] > 0.99 * sum(waits.values())


def test_a_plain_host_needs_only_perf_data_and_a_pcap():
    parts = time_by(loaded("contended-credit2", only=("web/*",)).tables, "kind", "_comm", "_holder")
    assert not any(kind.startswith("vcpu") for kind, *_ in parts)
    assert parts["thread_runnable", "udp_server", "burn"] > 5000


def test_a_lone_pcap_of_udp_shows_only_the_servers_turn():
    tables = loaded("sample", only=("dom0/veth*",)).tables
    total = sum(row["dur"] for row in tables.rows("exchanges")) / 1000
    assert time_by(tables, "kind", "reason") == {("server", "undivided"): pytest.approx(total)}


def test_short_rounds_give_the_same_waits(monkeypatch):
    class Rows(list):
        def emit(self, table, columns):
            self.extend(zip(columns["ts"].tolist(), columns["kind"].to_pylist(), strict=True))

        def report(self, *problem, **details):
            pass

    tables, found = loaded("sample").tables, Rows()
    expected = [(row["ts"], row["kind"]) for row in tables.rows("waits")]
    hops, batches = tables.table("hops"), tables.batches
    patch(monkeypatch, wait_round_rows=300)
    monkeypatch.setattr(
        tables,
        "batches",
        lambda name, *rest: iter(hops.to_batches(100)) if name == "hops" else batches(name, *rest),
    )
    derive.derive_waits(StateIndex(tables), found)
    assert found == expected
