"""A KVM host's profile and timeline."""

from collections import Counter

import pytest

from tests.support.kvm import ask, every_set, folder, loaded
from tests.support.perf_files import GUEST_KERNEL, KERNEL, PerfFile
from tests.support.perfetto import open_trace
from tracekit.analysis.profile.accounting import build_profile
from tracekit.analysis.profile.hypervisor import exit_summary
from tracekit.pipeline.load import load_trace


def tables_of(name, part):
    captures = folder(name) / "captures"
    return load_trace([captures / "host" if part == "host" else captures], {}).tables


def profile_of(name, part):
    return build_profile(tables_of(name, part))


@every_set
def test_a_guest_has_the_time_that_the_host_ran_its_threads(name):
    profile = profile_of(name, "whole")
    ran = """select domain, sum(dur) from thread_states join _guest_threads using (source, tid)
        where state = 'running' group by 1"""
    ran = dict(ask(loaded(name, "whole"), ran))
    guests = {each.domain: each.cpu_ns for each in profile.machines if each.domain}
    # A vCPU's first run began before any switch.
    assert guests == pytest.approx(ran, abs=30e6)
    [host] = profile.hosts
    assert profile.cpu_ns <= host.cpus * host.dur
    divided = Counter()
    for site in profile.sites.select(["machine", "cpu_ns"]).to_pylist():
        divided[site["machine"]] += site["cpu_ns"] or 0
    assert +divided == {each.machine: each.cpu_ns for each in profile.machines if each.cpu_ns}
    assert all((each.unattributed_ns or 0) >= 0 for each in profile.machines)


@pytest.mark.parametrize(("part", "mode"), [("whole", "user"), ("host", "guest_user")])
def test_two_guests_on_one_cpu_count_once_whoever_sampled_them(part, mode):
    profile = profile_of("noisy-guest", part)
    machines = {each.machine: each for each in profile.machines}
    web, hog, seconds = machines["web"], machines["hog"], profile.hosts[0].dur
    assert web.cpu_ns + hog.cpu_ns == pytest.approx(seconds, rel=0.03)
    assert web.steal_ns == pytest.approx(hog.cpu_ns, rel=0.01)
    assert machines["host"].cpu_ns < 0.1 * seconds
    by_mode, by_thread = Counter(), Counter()
    for site in profile.sites.to_pylist():
        by_mode[site["machine"], site["mode"]] += site["cpu_ns"] or 0
        by_thread[site["machine"], site["thread"]] += site["cpu_ns"] or 0
    assert by_mode["hog", mode] > 0.9 * hog.cpu_ns
    assert by_thread["web", "vhost-128"] > 0 == by_thread["host", "vhost-128"]


def test_an_exits_cost_leaves_out_preemption():
    rows = exit_summary(tables_of("noisy-guest", "host")).to_pylist()
    [row] = [row for row in rows if (row["machine"], row["reason"]) == ("web", "interrupt")]
    # `perf kvm stat report` gives these exits 590 µs each. The others take 10 to 20 µs.
    assert row["count"] == 3142
    assert 5_000 < row["cpu_ns"] / row["count"] < 20_000


def test_the_timeline_names_each_run_after_its_guest(tmp_path):
    loaded("throttled-busy").write(tmp_path / "host.pftrace")
    with open_trace(tmp_path / "host.pftrace") as trace:
        names = trace.tuples("select distinct name from slice where category = 'host_run'")
        groups = trace.tuples("select distinct name from track")
    assert {"db v0", "db QEMU", "web v1", "idle-job"} <= {name for (name,) in names}
    assert {"KVM host host", "db (QEMU 181)"} <= {name for (name,) in groups}


def test_with_samples_alone_a_guest_still_counts_once(tmp_path):
    host, guest = PerfFile(), PerfFile()
    host.comm(0, 7, "CPU 0/KVM")
    for time in range(1000, 11_000, 1000):
        host.sample(time, pid=7, mode=GUEST_KERNEL if time > 2000 else KERNEL)
        guest.sample(time, pid=3)
    for name, file in ("host", host), ("web", guest):
        (tmp_path / name).mkdir()
        file.write(tmp_path / name / "perf.data")
    (tmp_path / "host/ps.txt").write_text("PID COMMAND\n7 qemu-kvm -name web\n")

    def web_time(folder):
        machines = build_profile(load_trace([folder], {}).tables).machines
        return {each.machine: each.cpu_ns for each in machines if each.cpu_ns}

    # Each sample has a period of 7.
    assert web_time(tmp_path / "host") == {"web": 70}
    assert web_time(tmp_path) == {"web": 70 + 14}
