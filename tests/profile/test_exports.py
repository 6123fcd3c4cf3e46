"""Folded stacks, and pprof as `go tool pprof` reads it."""

import gzip
import re
from collections import Counter

import pytest

import tracekit
from tests.support import perf_files as perf
from tests.support.environment import SAMPLES, run_peer, shared
from tests.support.profiles import column_by, profile_of, rows_by
from tracekit.api import Trace
from tracekit.converters.pprof.schema import ProfileMessage
from tracekit.pipeline.load import load_trace

HOSTILE = ["a;b", "new\nline 9", "# x", "", 'q"\\ \u2028\x1b[2J']


def pprof_top(path, sample_type, unit):
    """Map each function to its flat and cumulative values."""
    options = ["-top", "-nodefraction=0", f"-sample_index={sample_type}", f"-unit={unit}"]
    text = run_peer("go", "tool", "pprof", *options, path)
    rows = re.findall(r"^ *(\d+)\w* +\S+% +\S+% +(\d+)\w* +\S+%  (.*)$", text, re.M)
    return {name: (int(flat), int(cumulative)) for flat, cumulative, name in rows}


def folded(trace, path):
    Trace(trace).write(path)
    lines = [line.rpartition(" ") for line in path.read_text().splitlines()]
    return [(stack.split(";"), int(weight)) for stack, _, weight in lines]


def test_pprof_gives_our_totals(capture_set, tmp_path):
    trace, path = capture_set("tcp-http"), tmp_path / "host.pb.gz"
    Trace(trace).write(path)
    profile, top = profile_of(trace), pprof_top(path, "cpu", "ns")
    assert sum(flat for flat, _ in top.values()) == profile.cpu_ns
    assert all(top[each.machine] == (0, each.cpu_ns) for each in profile.machines)
    own = column_by(profile, "cpu_ns", "symbol")
    totals = column_by(profile, "total_cpu_ns", "symbol")
    del totals[None]
    assert len(totals) > 300
    assert {name: top[name] for name in totals} == {
        n: (own.get(n, 0), t) for n, t in totals.items()
    }


def test_pprof_has_every_event(tmp_path):
    trace, path = load_trace([shared("corpus/perf/armv7-3.4.data")], {}), tmp_path / "a.pb.gz"
    Trace(trace).write(path)
    for row in rows_by(profile_of(trace), "machine"):
        for name, column in ((row["event"], "period"), (f"{row['event']}_samples", "samples")):
            assert pprof_top(path, name, "count")[row["machine"]] == (0, row[column])
    assert "Type: cycles\n" in run_peer("go", "tool", "pprof", "-top", path)


def test_pprof_lasts_as_long_as_the_selected_windows(tmp_path):
    trace = load_trace([SAMPLES / "web"], {"slowest": 3})
    Trace(trace).write(tmp_path / "a.pb.gz")
    written = ProfileMessage.FromString(gzip.decompress((tmp_path / "a.pb.gz").read_bytes()))
    assert len(trace.tables.windows) > 1
    assert written.duration_nanos == sum(end - start for start, end in trace.tables.windows)


def test_folded_stacks_are_rooted_in_machines(capture_set, tmp_path):
    trace = capture_set("tcp-http")
    lines, profile = folded(trace, tmp_path / "host.folded"), profile_of(trace)
    by_process, by_leaf = Counter(), Counter()
    for stack, weight in lines:
        by_process[tuple(stack[:2])] += weight
        by_leaf[stack[-1]] += weight
    assert by_process == column_by(profile, "cpu_ns", "machine", "process")
    named = {name: ns for name, ns in column_by(profile, "cpu_ns", "symbol").items() if name}
    assert named.items() <= by_leaf.items()
    assert any(
        s.index("tcp_sendmsg") < s.index("ip_output")
        for s, _ in lines
        if {"tcp_sendmsg", "ip_output"} <= {*s}
    )


@pytest.fixture
def hostile(tmp_path):
    file = perf.PerfFile()
    for pid, name in enumerate(HOSTILE, 1):
        file.comm(0, pid, name)
        file.mmap(0, pid, 0x1000, 0x1000, f"/bin/{name}")
        file.sample(pid, pid, 0x1800)
    file.records.append(file.records[0].replace(b"a;b", b"\xff\xfe\xc3"))
    return load_trace([file.write(tmp_path / "perf.data")], {"machine": {"*": "#m;1"}})


def test_names_cannot_break_folded_stacks(hostile, tmp_path):
    lines = folded(hostile, tmp_path / "a.folded")
    assert [(stack[0], len(stack), weight) for stack, weight in lines] == [("_m_1", 3, 7)] * 5
    assert all(name and name.isprintable() for stack, _ in lines for name in stack)


def test_names_cannot_break_pprof(hostile, tmp_path):
    Trace(hostile).write(tmp_path / "a.pb.gz")
    assert pprof_top(tmp_path / "a.pb.gz", "cpu", "ns")["#m;1"] == (0, 35)


def test_the_sampled_function_ends_a_stack_that_lacks_it(tmp_path):
    file = perf.PerfFile()
    file.comm(0, 1, "app")
    file.mmap(0, 1, 0x1000, 0x1000, "/bin/main")
    file.sample(1, 1, 2**64 - 2**31, [perf.CONTEXT_USER, 0x1800], perf.KERNEL)
    trace = load_trace([file.write(tmp_path / "perf.data")], {})
    expected = [(["built", "app", "[main]", "[kernel.kallsyms]"], 7)]
    assert folded(trace, tmp_path / "a.folded") == expected


@pytest.mark.parametrize("name", ["a.folded", "a.pb.gz"])
def test_a_xentrace_alone_is_enough_and_a_pcap_is_not(name, tmp_path):
    folder = shared("captures/sample/captures/dom0")
    with pytest.raises(tracekit.TracekitError, match="nothing to profile"):
        tracekit.load(folder / "vif1.0.pcap").write(tmp_path / name)
    assert not (tmp_path / name).exists()
    tracekit.load(folder / "xentrace.bin", folder / "xl-list.txt").write(tmp_path / name)
    if name.endswith(".gz"):
        assert {"web", "hog", "[unattributed]"} < pprof_top(tmp_path / name, "cpu", "ns").keys()
    else:
        assert re.search(r"^web;\[unattributed\] \d+$", (tmp_path / name).read_text(), re.M)
