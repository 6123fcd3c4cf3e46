"""Each finding where it fires, and a near miss where it must not.

A test's name says what is real. `recorded`: everything. `placed`: the scheduler's records are
real, and a request is placed on one of its waits, which no recorded packet met.
`constructed`: nothing.
"""

import shutil

import pytest

import tracekit
from tests.latency.staging import DOMAINS, US, XENTRACE, Stage, loaded, time_by
from tests.support.environment import CAPTURE_SETS, RECORDINGS, shared, unpacked
from tests.support.namespaces import SERVER, lab_in
from tracekit.analysis.latency.summary import summarise_latency
from tracekit.pipeline.load import load_trace


def recorded(name):
    return {row["code"]: row for row in loaded(name).tables.rows("findings")}


def mistuned(name):
    findings = tracekit.load(RECORDINGS / f"{name}.tar.xz").table("findings")
    return {row["code"]: row for row in findings.to_pylist()}


def placed(name, machine, wait_us):
    """Send a request to a guest just as it begins its wake-up of about this length."""
    tables = loaded(name).tables
    (wait,) = tables.sql(
        f"select ts, dur from vcpu_states where domain = {DOMAINS[machine]} and state = 'runnable' "
        f"and prev_state = 'blocked' and abs(dur / 1000 - {wait_us}) < 2"
    ).to_pylist()
    stage, backend = Stage(tables, wait["ts"]), f"vif{DOMAINS[machine]}.0"
    stage.exchange(("eth0", -20), (backend, -10), (backend, wait["dur"] / US + 10))
    return stage.findings()


@pytest.mark.parametrize(
    ("name", "count", "slice_ms"), [("contended-credit", 84, 30), ("contended-credit2", 151, 10)]
)
def test_recorded_slice_wait(name, count, slice_ms):
    finding = recorded(name)["slice_wait"]
    assert finding["machine"] == "web"
    assert f"It delayed {count} exchanges" in finding["message"]
    assert "preempted, not asleep" in finding["message"]
    assert f"hog's {slice_ms} ms slice" in finding["message"]
    assert finding["dur"] == pytest.approx(slice_ms * 10**6, rel=0.01)
    assert ("sched-credit -s -t" in finding["advice"]) == (name == "contended-credit")


def test_recorded_quiet_set_has_no_finding():
    """It has preemptions of over 5 ms, thousands of wake-ups without a boost, and rate limits."""
    assert recorded("quiet") == {}


@pytest.mark.parametrize("name", CAPTURE_SETS)
def test_recorded_sets_show_no_drop_and_no_bug_of_priority(name):
    assert recorded(name).keys() <= {"slice_wait", "idle_cpu", "thread_wait"}


def test_recorded_idle_cpu():
    """web is pinned to pCPU 1, and dom0 hardly uses pCPU 0."""
    assert recorded("contended-credit")["idle_cpu"]["message"].startswith("pCPU 0 was idle for 9")


def test_recorded_cpus_that_are_all_busy():
    assert mistuned("no-idle-cpu").keys() == {"slice_wait"}


def test_recorded_rate_limit():
    found = mistuned("rate-limit")
    assert found.keys() == {"rate_limit", "idle_cpu"}
    assert found["rate_limit"]["count"] == 184
    assert 4500 * US < found["rate_limit"]["dur"] <= 5000 * US
    assert mistuned("no-rate-limit") == {}


def test_recorded_wake_without_boost():
    found = mistuned("no-credit")
    assert found.keys() == {"woken_without_boost", "slice_wait", "idle_cpu"}
    assert found["woken_without_boost"]["count"] == 3
    assert "xl sched-credit -d 1 -w" in found["woken_without_boost"]["advice"]


def test_recorded_boost_lost():
    """Xen takes the boost back while the rate limit holds web off, so hog gets a whole slice."""
    found = mistuned("demoted")
    assert found["boost_lost"]["count"] == 1
    assert found["boost_lost"]["dur"] == pytest.approx(30_000 * US, rel=0.01)
    assert 19_000 * US < found["rate_limit"]["dur"] <= 20_000 * US


def test_recorded_credit2_pool_has_no_boost_to_miss():
    """dom0's pool runs credit, so the xentrace does log boosts."""
    assert mistuned("credit2-pool").keys() == {"slice_wait", "idle_cpu"}


def test_recorded_thread_wait():
    assert "udp_server was ready to run" in recorded("contended-credit2")["thread_wait"]["message"]
    # Here the server also queues for 1.1 ms, which is little of an exchange of 31 ms.
    assert "thread_wait" not in recorded("contended-credit")


@pytest.mark.parametrize("drops", [True, False])
def test_recorded_drops_and_retransmissions(tmp_path, drops):
    """The router of three network namespaces drops requests, which TCP then sends again."""
    with lab_in(tmp_path / "lab") as lab:
        if drops:
            lab.nft(
                "forward", "tcp dport 9000 tcp flags & psh != 0 numgen inc mod 4 == 2 counter drop"
            )
        with lab.capturing(("client", "c0"), ("server", "s0")):
            lab.client("tcp", SERVER, 6)
        dropped = lab.dropped()
    found = {row["code"]: row for row in tracekit.load(lab.folder).table("findings").to_pylist()}
    assert found.keys() == ({"drops", "retransmissions"} if drops else set())
    if drops:
        assert f"between c0 and s0. {dropped} packets never arrived" in found["drops"]["message"]
        assert found["retransmissions"]["count"] == dropped
        assert found["retransmissions"]["dur"] > 10**6


@pytest.mark.parametrize(
    ("name", "wait_us"),
    [("quiet", 15_508), ("quiet", 10_105), ("contended-credit", 1712)],
    ids=["no new boost, as both had it", "boosted behind BOOST", "boosted, but no decision came"],
)
def test_placed_near_misses_of_the_boost_findings_and_of_slice_wait(name, wait_us):
    """hog waits for web, which gives up the CPU well within its slice."""
    assert placed(name, "hog", wait_us).keys() <= {"idle_cpu"}


def test_placed_rate_limit():
    found = placed("contended-credit", "web", 925)
    assert found.keys() == {"rate_limit"}
    assert "the rate limit let hog run on" in found["rate_limit"]["message"]
    assert found["rate_limit"]["dur"] == pytest.approx(925 * US, abs=10 * US)


def test_placed_rate_limit_that_is_short():
    tables = loaded("quiet").tables
    (wait,) = tables.sql(
        "select v.dur from vcpu_states v join _scheduler_marks m on m.kind = 'rate_limit' and "
        "m.ts between v.ts and v.ts + v.dur and m.cpu = v.cpu "
        "where v.domain = 1 and v.state = 'runnable' and v.prev_state = 'blocked'"
    ).to_pylist()
    stage = Stage(
        tables, tables.sql(f"from vcpu_states where dur = {wait['dur']}")["ts"][0].as_py()
    )
    stage.exchange(("eth0", -20), ("vif1.0", -10), ("vif1.0", wait["dur"] / US + 10))
    assert "rate_limit" in {row["reason"] for row in stage.derive().rows("waits")}
    assert stage.findings() == {}


def woken_behind_hog(*marks, hog=((-1000, "running", 1),), cpus=(1,)):
    """web wakes at 0, and waits for hog until 8 ms."""
    stage = Stage(cpus=cpus)
    stage.vcpu("web", (-9000, "blocked", None), (0, "runnable", 1), (8000, "running", 1), 9000)
    stage.vcpu("hog", *hog, (8000, "runnable", 1), 9000)
    for mark in ((hog[-1][0], "slice", "hog", 30_000), *marks):
        stage.mark(*mark)
    stage.request_to_web(-10, 8050)
    return stage


@pytest.mark.parametrize(
    ("marks", "codes"),
    [
        ([(1, "boost", "web"), (50, "slice", "hog", 30_000)], {"boost_lost"}),
        ([(1, "boost", "web"), (45, "rate_limit", "hog", 900), (50, "slice", "hog", 100)], set()),
        ([(1, "boost", "web"), (-1001, "boost", "hog")], set()),
        ([(1, "boost", "web"), (-1001, "boost", "hog"), (900, "unboost", "web")], {"boost_lost"}),
        ([(-9500, "boost", "web"), (-1001, "boost", "hog")], set()),
        ([(-9500, "unboost", "web"), (-1001, "boost", "hog")], {"woken_without_boost"}),
        ([], set()),
    ],
    ids=[
        "silently",
        "rate limit",
        "both boosted",
        "logged",
        "still boosted",
        "never boosted",
        "not credit",
    ],
)
def test_constructed_wake_without_boost_and_boost_lost(marks, codes):
    assert woken_behind_hog(*marks).findings().keys() == codes


@pytest.mark.parametrize(
    ("before", "fires"),
    [
        ([(-90_000, "running", 2), (-1100, "offline", None)], True),
        ([(-90_000, "running", 2), (-1100, "blocked", None)], False),
        ([(-90_000, "running", 1), (-1100, "offline", None)], False),
    ],
    ids=["moved", "slept", "paused"],
)
def test_constructed_boost_by_migration(before, fires):
    hog = (*before, (-1010, "runnable", 1), (-1000, "running", 1))
    stage = woken_behind_hog((1, "boost", "web"), (-1010, "boost", "hog"), hog=hog)
    assert stage.findings().keys() == ({"boosted_by_migration"} if fires else set())


@pytest.mark.parametrize(("answered", "fires"), [(80_100, True), (500_000, False)])
def test_constructed_slices_of_many_neighbours_add_up(answered, fires):
    stage = Stage()
    stage.vcpu("web", (-50, "running", 1), (0, "runnable", 1), (80_000, "running", 1), 600_000)
    for turn, domain in enumerate(range(2, 10)):
        start, end = 10_000 * turn, 10_000 * (turn + 1)
        vcpu = {"domain": domain, "vcpu": 0, "cpu": 1}
        if domain not in DOMAINS.values():
            stage.add("_domains", XENTRACE, 0, domain=domain)
        stage.add("vcpu_states", XENTRACE, start, end, state="running", **vcpu)
        stage.add("vcpu_states", XENTRACE, end, 600_000, state="runnable", **vcpu)
    stage.request_to_web(-10, answered)
    assert stage.findings().keys() == ({"slice_wait"} if fires else set())
    if fires:
        (verdict,) = summarise_latency(stage.derive()).verdicts
        assert "web's vCPU waited for pCPU 1, held by hog and 7 others" in verdict.headline
        assert verdict.details.endswith("waited out the 10 ms slices of hog and 7 others.")


@pytest.mark.parametrize(("busy_until", "fires"), [(2000, True), (6000, False)])
def test_constructed_idle_cpu_must_idle_for_most_of_the_wait(busy_until, fires):
    stage = woken_behind_hog(cpus=(0, 1))
    stage.vcpu("dom0", (-1000, "running", 0), (busy_until, "blocked", None), 9000)
    assert ("idle_cpu" in stage.findings()) == fires


def test_constructed_cpu_with_lost_records_is_not_idle():
    stage = woken_behind_hog(cpus=(0, 1))
    stage.add("losses", "dom0/xentrace", -500, 7000, cpu=0)
    assert stage.findings() == {}


@pytest.mark.parametrize(("outcome", "fires"), [("dropped", True), ("unknown", False)])
def test_constructed_drops(outcome, fires):
    stage, where = Stage(), {"_last_point": "vif1.0", "_missed_point": "web/eth0"}
    stage.unanswered(0)
    for time in (10, 20):
        stage.journey(time, outcome=outcome, drop_reason="NETFILTER_DROP", _exchange=1, **where)
    found = stage.findings()
    assert found.keys() == ({"drops"} if fires else set())
    if fires:
        assert (found["drops"]["machine"], found["drops"]["exchange"]) == ("web", 1)
        assert "between vif1.0 and web/eth0; the kernel says NETFILTER" in found["drops"]["message"]
        assert "2 packets" in found["drops"]["message"]
        assert "firewall" in found["drops"]["advice"]


@pytest.mark.parametrize(("answered", "delay"), [(200_400, 200_000 * US), (400, None)])
def test_constructed_retransmission_counts_only_while_its_exchange_waits(answered, delay):
    stage = Stage()
    stage.exchange(("vif1.0", 0), ("vif1.0", answered))
    stage.journey(200_000, retransmission=True, _exchange=1)
    assert stage.findings().get("retransmissions", {}).get("dur") == delay


def parked(stage, *releases):
    """web runs for 12 ms, and is then offline up to each release, which is in ms."""
    changes, time = [], 0
    for release in releases:
        changes += [(time, "running", 1), (time + 12_000, "offline", None)]
        time = release * 1000
    stage.vcpu("web", *changes, (time, "running", 1), time + 1000)
    stage.request_to_web(13_000, releases[0] * 1000 + 50)


def test_a_domain_that_is_parked_up_to_each_accounting_has_a_cap():
    parked(stage := Stage(), 30, 60, 90, 120, 150)
    assert "web used up its cap of about 40% of a CPU" in stage.findings()["cap"]["message"]
    times = time_by(stage.derive(), "kind", "reason", "_holder")
    assert times["throttled", "cap", "web"] == 17_000


@pytest.mark.parametrize("releases", [(30,), (31, 77.7, 104.2, 181.1, 233.9)])
def test_a_paused_domain_has_none(releases):
    parked(stage := Stage(), *releases)
    assert not stage.findings()
    assert ("vcpu_offline",) in time_by(stage.derive(), "kind")


def test_the_labs_cap_is_measured():
    tables = load_trace([shared("labs/xen/capped/captures")], {}).tables
    [found] = tables.rows("findings")
    assert (found["code"], found["count"]) == ("cap", 24)
    [verdict] = tables.rows("verdicts")
    assert (verdict["cause"], verdict["culprit"]) == ("throttled", "web")
    assert "its cap of about 40% of a CPU" in verdict["message"]
    assert "xl sched-credit -d web -c 0" in verdict["advice"]


def test_advice_names_the_cpu_pool_if_a_listing_does(tmp_path):
    folder = shutil.copytree(unpacked("rate-limit"), tmp_path / "copy")
    [listing] = folder.rglob("xl-list.txt")

    def advice():
        found = load_trace([listing.parent.parent], {}).tables.rows("findings")
        return next(row["advice"] for row in found if row["code"] == "rate_limit")

    assert "-p POOL" in advice()
    heading, *rows = listing.read_text().splitlines()
    pools = (f"{row} {'Pool-0' if 'Domain-0' in row else 'guests'}" for row in rows)
    listing.write_text("\n".join([f"{heading}          Cpupool", *pools]))
    assert "-r 100 -p guests`" in advice()
