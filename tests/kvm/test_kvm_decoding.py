"""Guests, vCPU states and exits from a KVM host's own capture."""

import re
import shutil
import struct
import subprocess

import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.kvm import ask, every_set, folder, loaded, rows_of, truth
from tests.support.perf_files import PerfFile
from tracekit.formats.sidefiles.ps import Processes

EXITS = """select threads.tid, name, count(*) from slices
    join _guest_threads threads using (domain, vcpu) where category = 'vmexit' group by all"""


@every_set
def test_threads_and_the_tap_are_found_without_side_files(name):
    trace, guests = loaded(name, "bare"), truth(name)["guests"]
    threads = ask(trace, "select tid, domain, role || coalesce(vcpu::text, '') from _guest_threads")
    expected = {
        (tid, guest["qemu_pid"], role)
        for guest in guests.values()
        for role, tid in guest["tids"].items()
    }
    assert {row for row in threads if row[2] != "other"} <= expected
    target = guests[truth(name)["target"]]
    assert {row for row in expected if row[1] == target["qemu_pid"]} <= set(threads)
    taps = set(ask(trace, "select domain, interface, tid from _guest_taps"))
    carriers = {
        name: (each["qemu_pid"], each["tap"], each["tids"].get("vhost", each["tids"]["main"]))
        for name, each in guests.items()
    }
    assert {carriers[truth(name)["target"]]} <= taps <= set(carriers.values())


@pytest.mark.parametrize(
    ("name", "part"),
    [("noisy-guest", "host"), ("throttled-busy", "host"), ("throttled-busy", "bare")],
)
def test_names_come_from_ps_or_from_cgroups(name, part):
    expected = {(guest["qemu_pid"], name) for name, guest in truth(name)["guests"].items()}
    assert set(ask(loaded(name, part), "select domain, name from _domains")) == expected


@every_set
def test_exit_counts_are_those_of_the_reference(name):
    # trace-cmd prints names of its own.
    def spelled(reason):
        return "interrupt" if reason == "EXIT_INTR" else reason.removeprefix("EXIT_").lower()

    expected = {
        (int(row["tid"]), spelled(row["reason"]), int(row["exits"]))
        for row in rows_of(name, "reference/exit-counts.csv")
    }
    assert set(ask(loaded(name, "bare"), EXITS)) == expected


def test_polling_is_the_part_of_a_threads_run_that_follows_a_halt():
    trace = loaded("throttled-busy")
    on_cpu = "select sum(dur) from thread_states where tid = 172 and state = 'running'"
    states = "select state, sum(dur) from vcpu_states where domain = 169 and vcpu = 0 group by all"
    times = dict(ask(trace, states))
    assert times["polling"] > 0
    assert [(times["running"] + times["polling"],)] == ask(trace, on_cpu)
    unexplained = """from vcpu_states anti join (from slices where name = 'hlt') using (ts, domain)
        where state = 'polling'"""
    assert ask(trace, unexplained) == []


def test_the_manuals_script_records_all_that_made_the_recording():
    script = run_tracekit("record-script").stdout
    recorded = (folder("throttled-busy") / "truth/host/commands.txt").read_text()
    events = re.compile(r"\b(?:sched|net|skb|irq|kvm):\w+|--all-cgroups")
    assert set(events.findall(recorded)) - set(events.findall(script)) == set()


def test_the_script_lists_a_guests_threads_as_ps_does(tmp_path):
    script = run_tracekit("record-script").stdout
    function = re.search(r"^list_guests_threads\(\).*?^}$", script, re.MULTILINE | re.DOTALL)[0]
    (tmp_path / "vhost-1").symlink_to(shutil.which("sh"))
    command = [
        tmp_path / "vhost-1",
        "-c",
        "read line",
        "qemu",
        "-name",
        "guest=web,debug-threads=on",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as worker:
        listing = subprocess.check_output(["sh", "-ec", f"{function}\nlist_guests_threads"])
    found = Processes()
    found.add_listing(listing.decode())
    assert (found.pid_of_thread[worker.pid], found.guest_names[worker.pid]) == (worker.pid, "web")


def ftrace_text(folder, *events):
    """Each event is a thread's name and id, a CPU, a time in µs, and its text."""
    lines = (f"{who:>24} [{cpu:03}] d..1. 1.{time:06}: {text}\n" for who, cpu, time, text in events)
    (folder / "trace.txt").write_text("# tracer: nop\n" + "".join(lines))
    return tracekit.load(folder)


def guest_life(main, vcpus, start):
    """A QEMU without `debug-threads`, whose vCPUs each wake its main loop."""
    for number, tid in enumerate(vcpus):
        me, time = f"qemu-kvm-{tid}", start + 100 * number
        switch = "sched_switch: prev_comm={} prev_pid={} prev_prio=120 prev_state={} ==> "
        switch += "next_comm={} next_pid={} next_prio=120"
        yield me, 1, time, f"kvm_entry: vcpu {number}"
        yield me, 1, time + 10, "kvm_exit: reason EPT_MISCONFIG rip 0x1 info 0 0"
        yield me, 1, time + 20, f"sched_waking: comm=qemu-kvm pid={main} prio=120 target_cpu=001"
        yield me, 1, time + 30, switch.format("qemu-kvm", tid, "S", "qemu-kvm", main)
        yield f"qemu-kvm-{main}", 1, time + 40, switch.format("qemu-kvm", main, "S", "swapper/1", 0)


def test_without_pids_or_names_wake_ups_group_the_threads(tmp_path):
    # The ids are interleaved, as when two guests start at once.
    trace = ftrace_text(tmp_path, *guest_life(50, (60, 63), 0), *guest_life(51, (61, 62), 500))
    assert set(ask(trace, "select domain, vcpu, tid from _guest_threads")) == {
        *((50, None, 50), (50, 0, 60), (50, 1, 63)),
        *((51, None, 51), (51, 0, 61), (51, 1, 62)),
    }
    # No switch shows when they got their CPU, but they were in the guest.
    assert ask(trace, "select distinct dur from vcpu_states where state = 'running'") == [(30_000,)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "listing",
    [
        "  PID   TID COMMAND  COMMAND\n   50    50 qemu-kvm qemu-kvm {}\n",
        "$ ps aux\r\nUSER PID %CPU TTY COMMAND\r\nqemu 50 1.0 ? /usr/libexec/qemu-kvm {}\r\n",
        "UID PID PPID LWP C NLWP CMD\nqemu 50 1 60 0 3 /usr/bin/kvm -id 7 {}\n",
    ],
)
def test_any_listing_of_ps_names_a_guest_and_its_tap(tmp_path, listing, encoding):
    arguments = "-name guest=a,,b,debug-threads=on -netdev tap,id=n,ifname=tap7,vhost=off"
    (tmp_path / "processes").write_bytes(listing.format(arguments).encode(encoding))
    (tmp_path / "taps").write_text("/proc/50/fdinfo/31:iff:\tvnet3\n/proc/9/fdinfo/4:iff:\ttun0\n")
    trace = ftrace_text(tmp_path, *guest_life(50, (60,), 0))
    assert ask(trace, "select domain, name from _domains") == [(50, "a,b")]
    assert set(ask(trace, "select interface, tid from _guest_taps")) == {
        ("tap7", 50),
        ("vnet3", 50),
    }


@pytest.mark.parametrize("suffix", ["", "_u64"])
@pytest.mark.parametrize(
    ("isa", "reasons", "names"),
    [
        (1, (12, 0x8000000C, 78), ["HLT", "HLT", "0x4e"]),
        (2, (0x78, 78, 0xFFFFFFFF), ["hlt", "PF excp", "invalid"]),
    ],
)
def test_reasons_are_named_by_the_table_of_the_hosts_vendor(tmp_path, suffix, isa, reasons, names):
    file, symbolic = PerfFile(), f"__print_symbolic{suffix}(REC->exit_reason"
    printed = f'"%s", (REC->isa == 1) ? {symbolic} & 0xffff, {{ 12, "HLT" }}) : {symbolic}, '
    printed += '{ 0x040 + 14, "PF excp" }, { 0x078, "hlt" }, { -1, "invalid" })'
    fields = [("unsigned int exit_reason", 8, 4, 0), ("u32 isa", 12, 4, 0)]
    event = file.tracepoint("kvm:kvm_exit", fields, printed)
    for time, reason in enumerate(reasons, 1):
        file.sample(time, pid=7, event=event, raw=struct.pack("<II", reason, isa))
    file.write(tmp_path / "perf.data")
    found = ask(tracekit.load(tmp_path), "select name, domain, vcpu from slices order by ts")
    assert found == [(name, 7, 0) for name in names]
