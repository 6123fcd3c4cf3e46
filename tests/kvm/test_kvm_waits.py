"""Who held up a KVM guest's requests, against what the lab injected and measured."""

import shutil

import numpy as np
import pytest

import tracekit
from tests.support.kvm import ask, every_set, folder, loaded, rows_of, truth

MS = 10**6
PARTS = pytest.mark.parametrize("part", ["whole", "host", "bare"])


def share_right(name, part, condition, column):
    """Return the share of exchanges over 5 ms whose wait is within 10% or 0.5 ms of the truth."""
    slow = ask(
        loaded(name, part),
        f"""select e.ts, coalesce(sum(w.dur) filter ({condition}), 0)::bigint
        from exchanges e join waits w using (exchange) where e.dur > {5 * MS} group by all""",
    )
    requests = rows_of(name, "truth/requests.csv")
    sent = np.array([int(row["client_send_ns"]) for row in requests])
    true = np.array([int(requests[abs(sent - ts).argmin()][column]) for ts, _ in slow])
    assert len(slow) > 10
    return np.mean(abs(np.array(slow)[:, 1] - true) <= np.maximum(true / 10, MS / 2))


@PARTS
@pytest.mark.parametrize(
    ("name", "condition", "column"),
    [
        ("noisy-guest", "kind = 'vcpu_runnable' and holder_tid = 145", "web_vcpu0_runnable_ns"),
        ("host-process", "tid = 132 and holder_tid = 423", "web_vhost_runnable_ns"),
        ("trace-cmd", "tid = 181 and holder_tid = 282", "db_main_runnable_ns"),
        ("smp-http", "kind = 'vcpu_runnable' and holder_tid = 172", "web_vcpu1_runnable_ns"),
        ("throttled-busy", "kind = 'throttled'", "db_vcpu0_throttled_ns"),
    ],
)
def test_the_starved_threads_wait_is_the_true_one(name, condition, column, part):
    assert share_right(name, part, condition, column) >= 0.95


@PARTS
def test_the_vcpu_that_is_off_the_requests_path_is_not_charged(part):
    query = """select vcpu, sum(dur) from waits
        where kind = 'vcpu_runnable' and exchange > 0 group by 1"""
    waited = dict(ask(loaded("smp-http", part), query))
    assert waited.get(0, 0) < waited[1] / 100


def test_a_thread_that_moves_as_it_waits_was_behind_each_cpus_holder():
    trace = loaded("unpinned")
    moved = """select w.cpu = m.cpu from waits w join _migrations m on w.ts + w.dur = m.ts
        where m.tid = 128 and kind = 'vcpu_runnable'"""
    rows = ask(trace, moved)
    assert rows
    assert all(same for (same,) in rows)
    holders = "select holder_tid from waits where holder_tid > 0 group by 1 order by sum(dur) desc"
    assert {tid for (tid,) in ask(trace, holders)[:3]} == set(truth("unpinned")["holder_tids"])


VERDICTS = {
    "quiet": ("healthy", None),
    "halt-polling": ("healthy", None),
    "noisy-guest": ("cpu_contention", "hog"),
    "host-process": ("cpu_contention", "backup-job"),
    "throttled": ("throttled", "web"),
    "throttled-busy": ("throttled", "db"),
    "trace-cmd": ("cpu_contention", "log-shipper"),
    "smp-http": ("cpu_contention", "web"),
    "unpinned": ("cpu_contention", "cruncher"),
}


@PARTS
@every_set
def test_the_verdict_is_the_injected_cause(name, part):
    cause, culprit = VERDICTS[name]
    guest = truth(name)["guests"].get(culprit)
    # Without side files only a cgroup names a guest, and only those two sets recorded cgroups.
    if part == "bare" and guest and cause != "throttled":
        culprit = f"d{guest['qemu_pid']}"
    assert ask(loaded(name, part), "select cause, culprit from verdicts") == [(cause, culprit)]


@pytest.mark.parametrize(
    ("name", "message", "advice"),
    [
        ("noisy-guest", "with hog, another guest", "virsh vcpupin"),
        ("noisy-guest", "requests to 192.0.2.10:9000 (web) were slow", "web's weight"),
        ("throttled-busy", "db's vCPU was throttled", "virsh schedinfo db"),
        ("throttled", "in every 50", "virsh schedinfo web"),
        ("host-process", "web's vhost worker in host waited", "virsh emulatorpin web"),
        ("trace-cmd", "db's QEMU main loop", "away from log-shipper"),
        ("smp-http", "web's vCPU 1 shares a host CPU with its own vCPU 0", "a host CPU of its own"),
    ],
)
def test_the_verdict_names_the_thread_and_advises_for_kvm(name, message, advice):
    [found] = ask(loaded(name), "select message, advice from verdicts")
    assert message in found[0]
    assert advice in found[1]


def test_seen_from_the_host_alone_the_servers_work_is_its_own():
    def spent(part, condition):
        query = f"select exchange, sum(dur)::bigint from waits where {condition} group by 1"
        return dict(ask(loaded("smp-http", part), query))

    # The guest's own recording divides that time into running, and waiting for its other threads.
    inside = spent("whole", "machine = 'web' and kind != 'vcpu_runnable' and exchange > 0")
    assert max(inside.values()) > 3 * MS
    assert spent("host", "kind = 'server'") == pytest.approx(inside, abs=MS / 2)


@pytest.mark.parametrize(
    ("capture", "saved_as"),
    [
        ("host/vnet0.pcap", "host/vnet0.pcap"),
        ("host/vnet0.pcap", "host/capture.pcap"),
        ("host/veth-client.pcap", "host/veth-client.pcap"),
        ("web/eth0.pcap", "web/eth0.pcap"),
    ],
)
def test_any_one_pcap_serves_whatever_it_is_called(tmp_path, capture, saved_as):
    for original, copy in (("host/perf.data",) * 2, ("host/ps.txt",) * 2, (capture, saved_as)):
        (tmp_path / copy).parent.mkdir(exist_ok=True)
        shutil.copyfile(folder("noisy-guest") / "captures" / original, tmp_path / copy)
    query = "select kind, _holder from waits group by all order by max(dur) desc limit 1"
    assert ask(tracekit.load(tmp_path), query) == [("vcpu_runnable", "hog")]


@pytest.mark.parametrize(
    "hidden", [(b"kvm_",), (b"net_dev_", b"netif_", b"skb_"), (b"kvm_", b"net_dev_", b"netif_")]
)
def test_the_scheduler_and_side_files_are_enough(tmp_path, hidden):
    host = folder("noisy-guest") / "captures/host"
    for name in ("vnet0.pcap", "ps.txt", "tap-owners.txt"):
        shutil.copyfile(host / name, tmp_path / name)
    recording = (host / "perf.data").read_bytes()
    for prefix in hidden:
        assert b"name: " + prefix in recording
        recording = recording.replace(b"name: " + prefix, b"name: " + prefix.upper())
    (tmp_path / "perf.data").write_bytes(recording)
    query = "select cause, culprit, share > 0.95 from verdicts"
    assert ask(tracekit.load(tmp_path), query) == [("cpu_contention", "hog", True)]
