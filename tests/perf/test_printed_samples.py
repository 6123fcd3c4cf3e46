"""The text of `perf script`, held to the perf.data that it was printed from."""

import random

import pytest

import tracekit
from tests.fuzz.mutating import mutated
from tests.support import perf_files as pf
from tests.support.command import run_tracekit
from tests.support.environment import run_peer, unpacked
from tests.support.internals import patch
from tests.support.perf_files import PerfFile
from tests.support.perf_tables import columns, problems_of, stacks_of, tuples
from tests.support.samples import lay_out

SAMPLE = "app 7 [001] 5.000010: 1000 cpu-clock: \n\t401000 main+0x1 (/app)\n\n"


def recorded(name):
    return unpacked("perf-script") / name


def load_text(folder, text):
    (folder / "perf.txt").write_bytes(text.encode() if isinstance(text, str) else text)
    return tracekit.load(folder / "perf.txt")


def assert_same(text, binary, *queries):
    for query in queries:
        expected = tuples(binary, f"select {query} order by all")
        assert expected
        assert tuples(text, f"select {query} order by all") == expected


@pytest.mark.parametrize("batch", [1 << 22, 20_000])
def test_default_fields_equal_the_binary(batch, monkeypatch):
    patch(monkeypatch, batch_characters=batch)
    text, binary = (tracekit.load(recorded(f"callgraph.{end}")) for end in ("txt", "perf.data"))
    assert_same(
        text,
        binary,
        "raw_ts // 1000, event, period, cpu, tid, comm, mode, module from samples",
        "raw_ts // 1000, ip from samples where ip >> 32 > 0",
        "raw_ts // 1000, depth, stacks.module from samples join stacks using (stack)",
        "raw_ts // 1000, tid, comm, cpu, state from thread_states",
        "raw_ts // 1000, prev_comm, prev_pid, next_comm, next_prio from perf.sched__sched_switch",
        "event, kind from _sampled_events where event in (from samples select event)",
    )
    assert tuples(text, "select count(pid) from samples where tid > 0") == [(0,)]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    path = lay_out(tmp_path_factory.mktemp("web"), {"perf.data": "web/perf.data"}) / "perf.data"
    return path, tracekit.load(path)


@pytest.mark.parametrize(
    ("fields", "compared"),
    [
        ("+pid,+ip,+sym,+dso", "raw_ts, event, period, cpu, pid, tid, comm, mode, module"),
        ("comm,pid,tid,cpu,time,event,ip,sym,dso,trace", "raw_ts, event, cpu, pid, comm, module"),
        ("+misc,+tod", "raw_ts, event, period, cpu, tid, comm"),
        ("comm,tid,time,period,ip,sym", "raw_ts, period, tid, comm, mode"),
        ("time,event,ip,dso", "raw_ts, event, module"),
        ("comm,tid,period,event,ip,sym,dso", "event, period, tid, comm, module"),
    ],
)
@pytest.mark.parametrize("chains", [(), ("--hide-call-graph",)])
def test_field_selections(web, fields, compared, chains, tmp_path):
    path, binary = web
    printed = run_peer("perf", "script", "-f", "-i", path, "--ns", "-F", fields, *chains)
    text = load_text(tmp_path, printed)
    assert_same(text, binary, f"{compared} from samples")
    assert "perf_script_skipped_lines" not in problems_of(text)
    lacking = fields[0] != "+" and "trace" not in fields
    assert ("perf_script_missing_field" in problems_of(text)) == lacking
    if not lacking:
        assert_same(
            text,
            binary,
            "raw_ts, dur, tid, comm, cpu, state, waker_tid from thread_states",
            "raw_ts, kind, device, len, buffer, cpu, tid from _net_events",
        )


def test_inlined_frames_and_source_lines():
    trace = tracekit.load(recorded("inlined.txt"))
    frames = stacks_of(trace, "symbol", "module", "offset")
    parsing = [s for s, name in columns(trace, "samples", "stack", "symbol") if name == "parse"]
    assert len(parsing) > 5
    for stack in parsing:
        symbols, modules, offsets = zip(*frames[stack][:4], strict=True)
        assert symbols == ("mix", "scan", "parse", "main")
        assert set(modules) == {"/tmp/inl/inlined"}
        assert offsets[0] == offsets[2] != offsets[3]
    source = recorded("inlined.c").read_text().splitlines()
    places = tuples(trace, "select distinct symbol, _line from stacks where _file = 'inlined.c'")
    assert {symbol for symbol, _ in places} >= {"mix", "scan", "parse", "main"}
    assert all(f" {symbol}(" in source[line - 1] for symbol, line in places)


def test_the_header_gives_the_host_and_its_clock():
    text, binary = (tracekit.load(recorded(f"inlined.{end}")) for end in ("txt", "perf.data"))
    assert_same(text, binary, "ts, pid, tid, comm, machine from samples")
    assert "perf script --header --ns" in problems_of(binary)["perf_not_unwound"]["message"]


@pytest.mark.parametrize(("name", "kept"), [("callgraph", "perf"), ("inlined", "perf-script")])
def test_a_recording_beside_its_text_is_read_once(name, kept):
    both = tracekit.load([recorded(f"{name}.txt"), recorded(f"{name}.perf.data")])
    assert columns(both, "sources", "format") == [(kept,)]
    assert_same(both, tracekit.load(recorded(f"{name}.perf.data")), "count(*) from samples")
    assert ("same_recording",) in columns(both, "diagnostics", "code")
    assert "perf_not_unwound" not in problems_of(both)


def test_lost_records_equal_the_binary(tmp_path):
    file = PerfFile()
    file.comm(1, 5, "app")
    for time, cpu in ((1000, 0), (2000, 1), (9000, 0)):
        file.sample(time, 5, 0x1000, (pf.CONTEXT_USER, 0x1000), cpu=cpu)
    file.lost(9500, 12, cpu=1)
    file.write(path := tmp_path / "perf.data")
    printed = run_peer("perf", "script", "-f", "-i", path, "--ns", "--show-lost-events")
    text = load_text(tmp_path, printed)
    assert_same(text, tracekit.load(path), "raw_ts, dur, cpu, count from losses")
    assert problems_of(text)["perf_script_lost_records"]["count"] == 12


def test_switch_records_give_states(tmp_path):
    lines = ["0: PERF_RECORD_SWITCH OUT preempt", "2: PERF_RECORD_SWITCH IN         "]
    lines += ["3: 10 cycles:", "5: PERF_RECORD_SWITCH OUT        ", "9: PERF_RECORD_SWITCH IN"]
    trace = load_text(tmp_path, "".join(f"app 7 5.00000{line}\n" for line in lines))
    states = columns(trace, "thread_states", "state", "dur")
    assert states == [("runnable", 2000), ("running", 3000), ("sleeping", 4000), ("running", 0)]


@pytest.mark.parametrize(
    ("printed", "symbol", "module"),
    [
        ("f(int) const+0x1 (/opt/my app (deleted))", "f(int) const", "/opt/my app (deleted)"),
        ("JS:*go (a.js:3)+0x10 (/tmp/perf-7.map)", "JS:*go (a.js:3)", "/tmp/perf-7.map"),
        ("(anonymous namespace)::operator==", "(anonymous namespace)::operator==", None),
        ("[unknown] ([unknown])", None, None),
        ("poll+0x1 (/lib/modules/6.1/xen-netback.ko.xz)", "poll", "[xen_netback]"),
        ("schedule+0x1 (/usr/lib/debug/boot/vmlinux-6.1.0)", "schedule", "[kernel.kallsyms]"),
        ("main+0x1 (/app+0x1000) ABI:2    AX:0x1", "main", "/app"),
    ],
)
def test_names_of_frames(printed, symbol, module, tmp_path):
    head = "  a 1 [2] b 7/8 [001] 5.000010:       1000 cycles:ppp: "
    trace = load_text(
        tmp_path, f"{head}\n\t  401000 {printed}\n\n{head} {'401000':>16} {printed}\n"
    )
    rows = columns(trace, "samples", "comm", "pid", "tid", "event", "symbol", "module")
    assert rows == [("a 1 [2] b", 7, 8, "cycles:ppp", symbol, module)] * 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_from_windows_or_a_terminal(encoding, tmp_path):
    clean = recorded("inlined.txt").read_text()
    saved = clean.replace("\t", " " * 8).replace("\n", "\x1b[0m\r\n").encode(encoding)
    frames = "ts, depth, stacks.symbol, _line from samples join stacks using (stack)"
    assert_same(load_text(tmp_path, saved), tracekit.load(recorded("inlined.txt")), frames)


def test_samples_out_of_order_are_sorted(tmp_path, monkeypatch):
    patch(monkeypatch, batch_characters=200)
    seconds = random.Random(1).sample(range(1, 40), 39)
    trace = load_text(tmp_path, "".join(SAMPLE.replace("5.", f"{at}.") for at in seconds))
    assert [time // 10**9 for (time,) in columns(trace, "samples", "raw_ts")] == sorted(seconds)


def test_a_damaged_line_lends_its_frames_to_no_other_sample(tmp_path):
    trace = load_text(tmp_path, SAMPLE + SAMPLE.replace("5.0", "5.?") + SAMPLE + SAMPLE[:-6])
    assert list(stacks_of(trace, "symbol").values()) == [[("main",)]]
    assert len(trace.table("samples")) == 2
    problems = problems_of(trace)
    assert (
        "2 lines that are no part of a sample, first line 4"
        in (problems["perf_script_skipped_lines"]["message"])
    )
    assert problems["perf_script_cut_short"]["message"].startswith("line 11 ")


def test_limits(tmp_path, monkeypatch):
    patch(monkeypatch, batch_characters=50_000)
    trace = load_text(tmp_path, SAMPLE[:-1] + "\t401100 again (/app)\n" * 20_000 + "\n" + SAMPLE)
    assert sorted(map(len, stacks_of(trace, "symbol").values())) == [1, 4096]
    assert problems_of(trace)["perf_script_deep_stacks"]["count"] == 1
    with pytest.raises(tracekit.TracekitError, match="a line passes the limit"):
        load_text(tmp_path, SAMPLE + "x" * (2 << 20))


def test_text_without_times_or_events_says_what_to_print(tmp_path):
    (tmp_path / "perf.txt").write_text(f"app 7 \n\t{'401000':>16} main\n\n")
    assert "leave `time` among" in run_tracekit("info", tmp_path / "perf.txt", status=1).stderr


@pytest.mark.parametrize("seed", range(12))
def test_mutated_text_gives_rows_or_an_error(seed, tmp_path):
    original = recorded("callgraph.txt" if seed % 2 else "inlined.txt").read_bytes()[:20_000]
    try:
        trace = load_text(tmp_path, mutated(original, random.Random(seed)))
    except tracekit.TracekitError:
        return
    assert 0 < len(trace.table("samples")) <= original.count(b"\n\n") + 10
    trace.write(tmp_path / "out.pftrace")
