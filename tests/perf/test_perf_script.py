"""Real recordings, beside what `perf script` printed for them on the machine that made them."""

import re
from collections import Counter, defaultdict
from functools import cache

import pytest

import tracekit
from tests.support.environment import CAPTURE_SETS, run_peer, shared
from tests.support.perf_script import parse_script, read_script
from tests.support.perf_tables import columns, problems_of, stacks_of, tuples

VARIANTS = ("dwarf", "group-read", "lost", "pipe", "pipe-zstd", "syscalls", "threads", "zstd")
MACHINES = [*(f"{name}/web" for name in CAPTURE_SETS), "sample/dom0", "sample/hog"]
STATES = {"R": "runnable", "S": "sleeping", "D": "uninterruptible", "I": "idle", "T": "stopped"}


@cache
def recording(name):
    """Return our trace and perf's samples."""
    if name in VARIANTS:
        folder = shared("captures/extras/perf-variants")
        data, reference = folder / f"{name}.data", folder / f"reference/perf-script-{name}.txt"
    else:
        capture_set, machine = name.split("/")
        folder = shared(f"captures/{capture_set}/captures/{machine}")
        data = folder / "perf.data"
        reference = shared(f"captures/{capture_set}/reference") / f"perf-script-{machine}.txt"
    # perf sorts only within rounds, and prints a few samples of lost.data late.
    printed = sorted(read_script(reference), key=lambda sample: sample.time)
    return tracekit.load(data, *folder.glob("kallsyms*")), printed


@pytest.mark.parametrize("name", [*MACHINES, *VARIANTS])
def test_samples_equal_perfs(name):
    trace, printed = recording(name)
    ours = columns(trace, "samples", "raw_ts", "event", "comm", "tid", "cpu", "period")
    assert [row[:5] for row in ours] == [(p.time, p.event, p.comm, p.tid, p.cpu) for p in printed]
    assert all(p.period in (None, row[5]) for row, p in zip(ours, printed, strict=True))


@pytest.mark.parametrize("name", [*MACHINES, "group-read", "zstd", "threads", "lost"])
def test_stacks_equal_perfs(name):
    trace, printed = recording(name)
    stacks = stacks_of(trace, "offset", "symbol", "module")
    pairs = {
        (stack, tuple(sample.frames))
        for (stack,), sample in zip(columns(trace, "samples", "stack"), printed, strict=True)
        if sample.frames
    }
    assert pairs
    for stack, frames in pairs:
        assert [frame[2] for frame in stacks[stack]] == [frame[2] for frame in frames]
        for ours, theirs in zip(stacks[stack], frames, strict=True):
            if theirs[0] >= 1 << 63:  # perf had the programs' binaries too.
                assert ours == theirs


def test_instructions_and_programs_equal_perfs():
    folder, symfs = shared("captures/tcp-http/captures/web"), shared("captures/symfs")
    fields = "comm,pid,tid,cpu,time,period,event,ip,sym,dso"
    script = ("script", "-f", "--ns", "-G", "-F", fields, "--symfs", symfs)
    printed = parse_script(run_peer("perf", *script, "-i", folder / "perf.data"))
    trace = tracekit.load(folder / "perf.data", symfs=symfs)
    ours = columns(trace, "samples", "pid", "period", "ip", "module", "symbol")
    assert [row[:4] for row in ours] == [
        (p.pid, p.period, p.frames[0][0], p.frames[0][2]) for p in printed
    ]
    named = [
        (row[4], p.frames[0][1]) for row, p in zip(ours, printed, strict=True) if "http" in row[3]
    ]
    assert {"render_page"} <= {symbol for symbol, _ in named}
    assert all(symbol == expected for symbol, expected in named)


@pytest.mark.parametrize("name", ["sample/dom0", "contended-credit2/web", "pipe"])
def test_tracepoint_fields_equal_perfs(name):
    trace, printed = recording(name)
    hits = defaultdict(list)
    for sample in printed:
        if re.fullmatch(r"\w+:\w+", sample.event):
            hits[sample.event].append(sample)
    assert [row[0] for row in columns(trace, "events", "name")] == [
        sample.event for sample in printed if sample.event in hits
    ]
    renamed = {"dev": "arg_name", "name": "arg_name", "pid": "arg_pid"}
    compared = 0
    for event, samples in hits.items():
        rows = trace.table("perf." + event.replace(":", "__")).to_pylist()
        for row, sample in zip(rows, samples, strict=True):
            assert (row["raw_ts"], row["cpu"], row["tid"]) == (sample.time, sample.cpu, sample.tid)
            for key, text in sample.fields.items():
                if key not in ("prev_state", "action", "ret"):  # These are printed as words.
                    value = row[renamed.get(key, key)]
                    base = 16 if text.startswith("0x") else 10
                    assert value == (text if isinstance(value, str) else int(text, base))
                    compared += 1
    assert compared > 1000


def test_system_calls_equal_perfs():
    trace, printed = recording("syscalls")
    entries = [re.findall(r"\w+", p.text)[1:] for p in printed if p.event.endswith("enter")]
    assert columns(trace, "perf.raw_syscalls__sys_enter", "id", "args") == [
        (int(number), [int(word, 16) for word in words]) for number, *words in entries
    ]
    expected, inside = [], {}
    for sample in printed:
        entry = inside.pop(sample.tid, None)
        if sample.event.endswith("enter"):
            inside[sample.tid] = sample
        elif entry:
            expected.append((entry.time, sample.time - entry.time, entry.tid))
    query = "select raw_ts, dur, tid from slices where dur is not null order by 1"
    assert tuples(trace, query) == sorted(expected)
    query = (
        "select distinct id, s.name from slices s join perf.raw_syscalls__sys_enter using (raw_ts)"
    )
    assert {(0, "read"), (12, "brk"), (59, "execve"), (231, "exit_group")} <= set(
        tuples(trace, query)
    )


@pytest.mark.parametrize("name", ["sample/dom0", "quiet/web", "tcp-http/web"])
def test_interrupt_slices_equal_a_walk_over_the_text(name):
    trace, printed = recording(name)
    expected, inside = [], {}
    for sample in printed:
        if sample.event.startswith("irq:"):
            track = f"CPU {sample.cpu} {'softirq' if 'softirq' in sample.event else 'IRQ'}"
            if sample.event.endswith("entry"):
                inside[track] = sample
            elif entry := inside.pop(track, None):
                label = entry.fields.get("action") or entry.fields["name"]
                expected.append((entry.time, sample.time - entry.time, track, label))
    query = "select raw_ts, dur, track, name from slices where dur is not null order by all"
    assert expected
    assert tuples(trace, query) == sorted(expected)


def walk_states(printed):
    """Return every state whose start and end were both recorded."""
    now, done = {}, []

    def enter(tid, time, state, waker=None):
        if tid in now and tid:
            done.append((tid, now[tid][0], time - now[tid][0], *now[tid][1:]))
        now[tid] = (time, state, waker)

    for sample in printed:
        fields = sample.fields
        if sample.event == "sched:sched_switch":
            left, taking = int(fields["prev_pid"]), int(fields["next_pid"])
            if left in now and now[left][1] != "running":
                now[left] = (now[left][0], "lost", None)
            enter(left, sample.time, STATES.get(fields["prev_state"][0], "dead"))
            enter(taking, sample.time, "running")
        elif sample.event == "sched:sched_waking":
            tid = int(fields["pid"])
            if tid not in now or now[tid][1] not in ("running", "runnable"):
                enter(tid, sample.time, "runnable", sample.tid)
    return [row for row in done if row[3] != "dead"]


@pytest.mark.parametrize("name", ["sample/dom0", "sample/web", "quiet/web", "contended-credit/web"])
def test_thread_states_equal_a_walk_over_the_text(name):
    trace, printed = recording(name)
    ours = columns(trace, "thread_states", "tid", "raw_ts", "dur", "state", "waker_tid")
    closed = [row for row in ours if row[1] + row[2] < printed[-1].time]
    expected = [row for row in walk_states(printed) if row[1] + row[2] < printed[-1].time]
    assert len(expected) > 1000
    assert Counter(closed) == Counter(expected)
    assert not problems_of(trace)


@pytest.mark.parametrize("name", ["tcp-http/web", "lost", "threads"])
def test_a_cpu_runs_one_thread_at_a_time(name):
    free_from = defaultdict(int)
    for cpu, start, dur, state in columns(
        recording(name)[0], "thread_states", "cpu", "raw_ts", "dur", "state"
    ):
        if state == "running":
            assert start >= free_from[cpu]
            free_from[cpu] = start + dur
    assert len(free_from) == 2


def test_no_thread_runs_through_a_loss():
    trace, _ = recording("lost")
    logged = shared("captures/extras/perf-variants/lost.data")
    dump = run_peer("perf", "script", "-f", "--show-lost-events", "-G", "-F", "time", "-i", logged)
    counts = [int(count) for count in re.findall(r"PERF_RECORD_LOST lost (\d+)", dump)]
    assert sorted(row[0] for row in columns(trace, "losses", "count")) == sorted(counts)
    assert not tuples(
        trace,
        """select 1 from thread_states s join losses l using (cpu)
           where state = 'running' and s.ts <= l.ts and s.ts + s.dur > l.ts""",
    )
    assert tuples(trace, "select 1 from thread_states where state = 'lost'")


def test_net_events_equal_perfs():
    trace, printed = recording("sample/dom0")
    sent = [p for p in printed if p.event == "net:net_dev_start_xmit"]
    query = "select raw_ts, device, len, buffer from _net_events where kind = 'transmit' order by 1"
    assert tuples(trace, query) == [
        (p.time, p.fields["dev"], int(p.fields["len"]), int(p.fields["skbaddr"], 16)) for p in sent
    ]
    freed = tuples(
        trace, "select reason, location from _net_events where kind = 'free' order by ts"
    )
    reasons = [p.text.split()[-1] for p in printed if p.event == "skb:kfree_skb"]
    assert [reason for reason, _ in freed] == reasons
    assert "xenvif_rx_copy_flush" in {location for _, location in freed}


def test_the_stated_wall_clock_is_the_machines():
    trace, _ = recording("sample/dom0")
    truth = shared("captures/sample/truth/dom0/clocks.csv").read_text().splitlines()[1].split(",")
    [(kind, offset)] = tuples(trace, "select kind, wall_minus_raw_ns from _stated_clocks")
    assert kind == "monotonic"
    assert offset == pytest.approx(int(truth[4]) - int(truth[2]), abs=10_000)


def spinner_symbols(symfs):
    trace = tracekit.load(shared("captures/contended-credit/captures/hog/perf.data"), symfs=symfs)
    rows = columns(trace, "samples", "module", "symbol")
    return Counter(symbol for module, symbol in rows if module == "/usr/local/bin/burn")


def test_the_spinner_splits_70_to_30():
    symbols = spinner_symbols(shared("captures/symfs"))
    assert symbols["hot_a"] / (symbols["hot_a"] + symbols["hot_b"]) == pytest.approx(0.7, abs=0.04)


def test_a_binary_with_another_build_id_names_nothing(tmp_path):
    binary = shared("captures/symfs/usr/local/bin/burn").read_bytes()
    at = binary.index(b"\x14\0\0\0\x03\0\0\0GNU\0") + 12
    (tmp_path / "usr/local/bin").mkdir(parents=True)
    (tmp_path / "usr/local/bin/burn").write_bytes(binary[:at] + b"else" + binary[at + 4 :])
    assert set(spinner_symbols(tmp_path)) == {None}
