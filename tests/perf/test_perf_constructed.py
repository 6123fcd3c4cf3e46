"""Cases that no recording here has: other byte orders, rare field types and awkward histories."""

import random

import pytest

import tracekit
from tests.support import perf_files as pf
from tests.support.environment import run_peer
from tests.support.internals import original, patch
from tests.support.perf_files import PerfFile
from tests.support.perf_script import parse_script
from tests.support.perf_tables import columns, problems_of, stacks_of, tuples

TEXT = 0xFFFFFFFF81000000


def varied_file(order):
    file = PerfFile(order)
    event = file.tracepoint(
        "demo:mixed",
        [
            ("u64 big", 8, 8, 0),
            ("short small", 16, 2, 1),
            ("u16 pair[2]", 18, 4, 0),
            ("__data_loc char[] Name", 24, 4, 1),
            ("__rel_loc char[] near", 28, 4, 1),
            ("__data_loc u32[] words", 32, 4, 0),
            ("int dur", 36, 4, 1),
        ],
        '"big=%llu small=%hd name=%s", REC->big, REC->small, __get_str(Name)',
    )
    file.mmap(0, -1, TEXT, 1 << 24, "[kernel.kallsyms]_text", TEXT, pf.KERNEL)
    file.comm(1, 5, "server")
    file.mmap(2, 5, 0x1000, 0x1000, "/none/server", 0x200)
    chain = (pf.CONTEXT_KERNEL, TEXT + 16, pf.CONTEXT_USER, 0x1010)
    file.sample(10**9 + 5, 5, TEXT + 16, chain, pf.KERNEL, cpu=3)
    raw = file.pack("Qh2HxxIIIi", 2**64 - 2, -3, 7, 8, 4 << 16 | 40, 4 << 16 | 12, 8 << 16 | 48, 9)
    file.sample(10**9 + 9, 5, 0x1020, event=event, raw=raw + b"far\0rel\0" + file.pack("II", 1, 2))
    file.sample(10**9 + 12, 5, 0x1020, event=event, raw=raw[:12])
    return file


@pytest.mark.parametrize("order", "<>")
def test_either_byte_order_equals_perf(order, tmp_path):
    file = varied_file(order)
    file.records.pop()
    path = file.write(tmp_path / "perf.data")
    script = ("script", "-f", "--ns", "-i", path, "-F")
    printed = parse_script(
        run_peer("perf", *script, "comm,pid,tid,cpu,time,period,event,ip,sym,dso", "-G")
    )
    trace = tracekit.load(path)
    assert columns(trace, "samples", "comm", "pid", "cpu", "raw_ts", "period", "event", "ip") == [
        (p.comm, p.pid, p.cpu, p.time, p.period, p.event, p.frames[0][0]) for p in printed
    ]
    [(big, name)] = columns(trace, "perf.demo__mixed", "big", "arg_Name")
    assert f"big={big} small=-3 name={name}" in run_peer("perf", *script, "trace:trace")
    assert stacks_of(trace, "module", "offset")[0] == [
        ("[kernel.kallsyms]", TEXT + 16),
        ("/none/server", 0x210),
    ]


@pytest.mark.parametrize("order", "<>")
def test_every_kind_of_field(order, tmp_path):
    trace = tracekit.load(varied_file(order).write(tmp_path / "perf.data"))
    names = ("big", "small", "pair", "arg_Name", "near", "words", "arg_dur")
    assert columns(trace, "perf.demo__mixed", *names) == [
        (2**64 - 2, -3, [7, 8], "far", "rel", [1, 2], 9),
        (2**64 - 2, -3, None, None, None, None, None),
    ]
    assert "common_pid" not in trace.table("perf.demo__mixed").column_names


@pytest.mark.parametrize("timed", [True, False])
def test_mappings_follow_fork_and_remapping(timed, tmp_path):
    file = PerfFile(timed=timed)
    file.comm(1, 5, "parent")
    file.mmap(2, 5, 0x1000, 0x3000, "/none/wide")
    file.sample(3, 5, 0x2000)
    file.fork(4, 6, 5)
    file.mmap(5, 5, 0x2000, 0x1000, "/none/hole")
    for time, (pid, ip) in enumerate([(5, 0x2000), (5, 0x3004), (6, 0x2000), (5, 0x9000)], 6):
        file.sample(time, pid, ip)
    file.comm(10, 6, "child")
    file.mmap(11, 6, 0x1000, 0x3000, "//anon")
    file.sample(12, 6, 0x2000)
    file.sample(13, 6, 0x2000, mode=pf.HYPERVISOR)
    if timed:
        file.records.reverse()
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    stacks = stacks_of(trace, "module", "offset")
    assert [
        (comm, *stacks[stack][0]) for comm, stack in columns(trace, "samples", "comm", "stack")
    ] == [
        ("parent", "/none/wide", 0x1000),
        ("parent", "/none/hole", 0),
        ("parent", "/none/wide", 0x2004),
        ("parent", "/none/wide", 0x1000),
        ("parent", None, 0x9000),
        ("child", "/tmp/perf-6.map", 0x2000),
        ("child", "[hypervisor]", 0x2000),
    ]
    assert ("perf_no_time" in problems_of(trace)) != timed


def test_the_newest_of_many_overlapping_mappings_wins(tmp_path):
    chance, file, mapped, expected = random.Random(1), PerfFile(), [], []
    for time in range(1, 1500, 2):
        start, address = time * 8 + chance.randrange(400), chance.randrange(time * 8 + 400)
        mapped.append((range(start, start + chance.randrange(1, 60)), f"/none/{time % 40}"))
        file.mmap(time, 1, start, len(mapped[-1][0]), mapped[-1][1])
        file.sample(time + 1, 1, address)
        expected.append((next((path for span, path in mapped[::-1] if address in span), None),))
    assert (
        columns(tracekit.load(file.write(tmp_path / "perf.data")), "samples", "module") == expected
    )


@pytest.mark.parametrize("distinct_times", [1, 10**6])
def test_any_order_is_sorted_in_bounded_windows(distinct_times, tmp_path, monkeypatch):
    patch(monkeypatch, perf_window_bytes=20_000, perf_block_records=8)
    sizes, load = [], original("load_perf_window")

    def measured(*arguments):
        window = load(*arguments)
        sizes.append(len(window.chunk.data))
        return window

    patch(monkeypatch, load_perf_window=measured)
    chance, file = random.Random(2), PerfFile()
    samples = [(1 + chance.randrange(distinct_times), ip) for ip in range(5000)]
    for time, ip in samples:
        file.sample(time, ip=ip)
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    assert columns(trace, "samples", "raw_ts", "ip") == sorted(samples)
    assert max(sizes) <= 3 * 20_000


def test_a_gap_makes_states_lost_until_threads_are_next_seen(tmp_path):
    file = PerfFile()
    fields = [
        ("pid_t prev_pid", 8, 4, 1),
        ("pid_t next_pid", 12, 4, 1),
        ("long prev_state", 16, 8, 1),
    ]
    letters = '__print_flags(REC->prev_state & 2047, "|", { 1, "S"} , { 2, "D" }, {1 << 10, "N"})'
    event = file.tracepoint("sched:sched_switch", fields, letters)

    def switch(time, cpu, left, state, taking):
        file.sample(time, left, cpu=cpu, event=event, raw=file.pack("iiq", left, taking, state))

    switch(10, 0, 1, 1026, 2)
    switch(11, 1, 0, 0, 3)
    file.sample(20, 2)
    file.lost(30, 9)
    switch(40, 0, 2, 2048, 1)
    switch(50, 1, 3, 1, 0)
    file.sample(60, 1)
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    assert columns(trace, "losses", "raw_ts", "dur", "cpu", "count") == [(20, 10, 0, 9)]
    assert tuples(trace, "select tid, raw_ts, _raw_end, state from thread_states order by all") == [
        (1, 10, 20, "idle"),
        (1, 20, 40, "lost"),
        (1, 40, 60, "running"),
        (2, 10, 20, "running"),
        (2, 20, 40, "lost"),
        (2, 40, 60, "runnable"),
        (3, 11, 50, "running"),
        (3, 50, 60, "sleeping"),
    ]


@pytest.mark.parametrize(
    ("arch", "name"),
    [("x86_64", "uname"), ("aarch64", "read"), ("i686", "dup2"), ("vax", "syscall 63")],
)
def test_system_calls_are_named_for_the_files_architecture(arch, name, tmp_path):
    file = PerfFile(arch=arch)
    for time, edge in enumerate(("enter", "exit"), 1):
        event = file.tracepoint(f"raw_syscalls:sys_{edge}", [("long id", 8, 8, 1)])
        file.sample(time, 4, event=event, raw=file.pack("q", 63))
    trace = tracekit.load(file.write(tmp_path / "perf.data"))
    assert columns(trace, "slices", "name", "track", "tid", "dur") == [(name, "syscalls", 4, 1)]


def test_code_in_a_memfd_is_named_by_the_jit_map(tmp_path):
    file = PerfFile()
    file.mmap(1, 5, 0x7F0000, 0x1000, "/memfd:doublemapper (deleted)", 0x3000)
    file.sample(10, 5, 0x7F0010)
    file.sample(11, 5, 0x7F0050)
    file.write(tmp_path / "perf.data")
    (tmp_path / "perf-5.map").write_text("7f0000 40 Cart.Add\n7f0040 40 Cart.Total\n")
    assert columns(tracekit.load(tmp_path), "samples", "module", "symbol") == [
        ("/memfd:doublemapper (deleted)", name) for name in ("Cart.Add", "Cart.Total")
    ]
