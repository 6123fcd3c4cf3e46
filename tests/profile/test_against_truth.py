"""Whole hosts, beside what was recorded about them in `truth/`."""

from collections import Counter

import numpy as np
import pytest

from tests.support.environment import CAPTURE_SETS, shared
from tests.support.profiles import column_by, notes_of, profile_of, rows_by
from tests.support.truth import Truth
from tracekit.analysis.profile.accounting import UNATTRIBUTED, build_profile
from tracekit.analysis.profile.comparison import as_run, compare
from tracekit.analysis.profile.measures import CPU_TIME, count_units
from tracekit.pipeline.load import load_trace

KEYS = ("machine", "module", "symbol")


def requests_window(name):
    """Place the requests on dom0's wall clock by the truth alone."""
    truth = Truth(name)
    wall, requests = truth.ruler("dom0", "realtime"), truth.facts["requests"]
    return tuple(
        wall.ns + round((requests[end] - wall.tsc) / wall.cycles_per_ns)
        for end in ("first_tsc", "last_tsc")
    )


def true_ms(name, state):
    times = Counter()
    for vcpu, states in Truth(name).facts["vcpu_ms_during_requests"].items():
        times[vcpu.partition("_")[0]] += states[state]
    return times


def changes(profile, baseline, keys=KEYS, unit=None):
    runs = (as_run(each, CPU_TIME, unit, "it") for each in (profile, baseline))
    return compare(*runs, keys, CPU_TIME).to_pylist()


@pytest.mark.parametrize("name", CAPTURE_SETS)
def test_cpu_time_steal_and_idle_during_the_requests(name, capture_set):
    profile = profile_of(capture_set(name), requests_window(name))
    for field, state in (("cpu_ns", "running"), ("steal_ns", "runnable"), ("idle_ns", "blocked")):
        ours = {each.machine: getattr(each, field) / 1e6 for each in profile.machines}
        assert ours == pytest.approx(true_ms(name, state), rel=0.02), field
    for key in ("layer", "symbol", "process"):
        summed = Counter()
        for (machine, _), ns in column_by(profile, "cpu_ns", "machine", key).items():
            assert ns > 0
            summed[machine] += ns
        assert summed == {each.machine: each.cpu_ns for each in profile.machines}
    assert not notes_of(profile)


def test_a_contended_guest_is_scaled_to_the_time_that_it_ran(capture_set):
    name = "contended-credit2"
    profile = profile_of(capture_set(name), requests_window(name))
    periods = sum(
        row["period"]
        for row in rows_by(profile, "machine")
        if row["machine"] == "web" and row["cpu_ns"] and row["event"]
    )
    assert periods / 1e6 > 1.1 * true_ms(name, "running")["web"]
    times = column_by(profile, "cpu_ns", "machine", "symbol")
    assert ("web", UNATTRIBUTED) not in times
    hot_a, hot_b = times["web", "hot_a"], times["web", "hot_b"]
    assert hot_a / (hot_a + hot_b) == pytest.approx(0.7, abs=0.04)


def test_idle_samples_are_no_work(capture_set):
    profile = profile_of(capture_set("contended-credit"))
    assert column_by(profile, "period", "machine", "layer")["dom0", "idle"] > 4.5e9
    times = column_by(profile, "cpu_ns", "machine", "layer")
    assert ("dom0", "idle") not in times
    assert times["dom0", UNATTRIBUTED] > times["dom0", "hypercalls"] > 0


@pytest.mark.parametrize("name", ["contended-credit", "contended-credit2"])
def test_the_spinner_tops_the_difference_from_the_quiet_set(name, capture_set):
    rows = changes(profile_of(capture_set(name)), profile_of(capture_set("quiet")))
    assert {(row["machine"], row["symbol"]) for row in rows[:4]} == {
        (machine, symbol) for machine in ("hog", "web") for symbol in ("hot_a", "hot_b")
    }
    assert rows[0]["symbol"] == "hot_a"
    assert {row["module"] for row in rows if row["significant"]} == {"/usr/local/bin/burn"}


@pytest.mark.parametrize("keys", [KEYS, ["machine"], ["layer"], ["machine", "process"]])
@pytest.mark.parametrize("share", [0.5, 0.1])
def test_parts_of_the_quiet_set_differ_only_by_noise(keys, share, capture_set):
    start, end = requests_window("quiet")
    cut = start + round((end - start) * share)
    parts = (profile_of(capture_set("quiet"), part) for part in ((start, cut), (cut, end)))
    rows = changes(*parts, keys)
    assert any(row["change"] for row in rows)
    assert not [row for row in rows if row["significant"]]


def test_the_halves_of_the_whole_quiet_trace_differ_only_by_noise(capture_set):
    [[start, end]] = profile_of(capture_set("quiet")).hosts[0].spans
    middle = (start + end) // 2
    halves = (profile_of(capture_set("quiet"), half) for half in ((start, middle), (middle, end)))
    assert not [row for row in changes(*halves) if row["significant"]]


def test_a_shorter_run_of_the_same_work_is_no_change(capture_set):
    trace, (start, end) = capture_set("contended-credit"), requests_window("contended-credit")
    short, long = (
        profile_of(trace, part) for part in ((start, start + 10**9), (start + 10**9, end))
    )
    for unit in (None, "exchange"):
        assert not any(row["significant"] for row in changes(short, long, unit=unit))
    [hog] = [row for row in changes(short, long, ["machine"]) if row["machine"] == "hog"]
    assert (hog["before"], hog["after"]) == pytest.approx((5e8, 5e8), rel=0.03)


def test_a_packet_is_counted_once_for_all_its_points(capture_set):
    trace, requests = capture_set("contended-credit"), Truth("contended-credit").facts["requests"]
    start, end = requests_window("contended-credit")
    profile = profile_of(trace, (start - 10**6, end))
    count = requests["answered"]
    assert count_units(profile, "exchange") == count
    # The guests also send a few IPv6 solicitations.
    assert 2 * count <= count_units(profile, "packet") <= 2 * count + 6
    assert count_units(profile, "byte") == pytest.approx(2 * count * 64, rel=0.005)


def test_bytes_survive_segmentation(capture_set):
    profile = profile_of(capture_set("tcp-http"))
    bodies = sum(int(row["body_bytes"]) for row in Truth("tcp-http").rows("requests.csv"))
    assert bodies < count_units(profile, "byte") < 1.03 * bodies


def test_the_slowest_exchanges_are_the_neighbours_time():
    trace = load_trace([shared("captures/sample/captures")], {"slowest": 10})
    profile = build_profile(trace.tables)
    machines = {each.machine: each for each in profile.machines}
    selected = np.diff(trace.tables.windows).sum()
    assert machines["web"].dur == selected
    assert machines["hog"].cpu_ns > 0.7 * selected
    assert machines["web"].steal_ns == pytest.approx(machines["hog"].cpu_ns, rel=0.01)
    assert column_by(profile, "cpu_ns", "machine", "process")["hog", "burn"] > 0.7 * selected


def test_unaligned_samples_still_divide_the_measured_time(capture_set):
    loose = profile_of(load_trace([shared("captures/sample/captures")], {"no_correlate": True}))
    aligned = profile_of(capture_set("sample"))
    assert "unaligned" in notes_of(loose)
    assert column_by(loose, "cpu_ns", "machine") == pytest.approx(
        column_by(aligned, "cpu_ns", "machine"), rel=1e-4
    )
    # The spinners run only while perf does, which it takes aligned clocks to know.
    ours, best = (column_by(each, "cpu_ns", "layer")["application"] for each in (loose, aligned))
    assert 0.9 * best < ours < best
