"""Real recordings against what trace-cmd printed for them, and against their truth."""

import json
import re
from collections import Counter

import pytest

import tracekit
from tests.support.environment import content_of, shared, unpacked
from tests.support.internals import patch
from tests.support.perf_tables import columns, tuples
from tests.support.perfetto import open_trace

FILES = ("v6.dat", "v7-zstd-instance.dat", "function-graph.dat")
LINE = re.compile(r"(?:(\w+): )? *(.*)-(\d+) +\[(\d+)\] +\S*? *(\d+)\.(\d{9}): (\w+): *(.*)")
STATES = ("ts", "dur", "tid", "comm", "cpu", "state", "waker_tid")
SLICES = ("ts", "dur", "track", "category", "name", "cpu", "tid")


def recording(name):
    return unpacked("ftrace") / name


def printed(text):
    """List each event's instance, task, tid, CPU, time, name and fields."""
    lines = [LINE.fullmatch(line).groups() for line in text.splitlines()[1:]]
    return [
        (i or "", t, int(tid), int(cpu), int(s + ns), *rest)
        for i, t, tid, cpu, s, ns, *rest in lines
    ]


def raw_rows(trace):
    """List the rows of all raw tables in the order of `events`."""
    names = [name for (name,) in columns(trace, "events", "name")]
    tables = {
        name: iter(trace.table("ftrace." + name.replace(":", "__")).to_pylist())
        for name in set(names)
    }
    return [next(tables[name]) for name in names]


@pytest.mark.parametrize("name", FILES)
def test_events_are_those_of_trace_cmd(name):
    trace = tracekit.load(recording(name))
    ours = [
        (
            row.get("instance", ""),
            row["task"],
            row["tid"],
            row["cpu"],
            row["ts"],
            row["name"].split(":")[1],
        )
        for row in raw_rows(trace)
    ]
    # Its reports leave out the exit of a call that makes no other, unless they are raw.
    answer = recording(f"{name}.{'raw' if 'graph' in name else 'report'}.txt").read_text()
    assert ours == [line[:6] for line in printed(answer.replace("<idle>-0", "swapper-0"))]
    assert not trace.table("diagnostics")


@pytest.mark.parametrize("name", FILES)
def test_fields_are_those_of_trace_cmd(name):
    lines, checked = printed(recording(f"{name}.raw.txt").read_text()), 0
    for row, (*_, text) in zip(raw_rows(tracekit.load(recording(name))), lines, strict=True):
        for field, shown in re.findall(r"(\w+)=(.*?)(?= \w+=|$)", text):
            value = row.get(f"{field}_name") or row.get(f"arg_{field}", row.get(field))
            if shown.startswith("ARRAY["):
                assert list(bytes.fromhex(shown[6:-1].replace(",", ""))) == value
            elif isinstance(value, list):
                # trace-cmd takes bytes for text if they are printable up to a zero.
                assert bytes(value).partition(b"\0")[0].decode() == shown
            elif isinstance(value, int):
                is_hex = shown.startswith("0x") or field in ("calltime", "rettime", "sock_cookie")
                assert int(shown.replace("(nil)", "0"), 16 if is_hex else 10) == value
            else:
                assert shown == value
            checked += 1
    assert checked > len(lines)


@pytest.mark.parametrize("name", FILES[:2])
def test_a_report_gives_the_tables_of_its_file(name):
    binary, text = (tracekit.load(recording(name + end)) for end in ("", ".report.txt"))
    assert len(binary.table("thread_states")) > 1000
    for table, names in (
        ("thread_states", STATES),
        ("slices", SLICES),
        ("events", ("ts", "name", "cpu", "tid")),
    ):
        assert columns(text, table, *names) == columns(binary, table, *names)
    typed = 0
    for ours, theirs in zip(raw_rows(text), raw_rows(binary), strict=True):
        fields = ours.keys() - {"text", "code", "source", "machine", "prev_state"}
        assert {field: ours[field] for field in fields} == {
            field: theirs[field] for field in fields
        }
        typed += "text" not in ours
    assert typed > 3000
    assert not text.table("diagnostics")


def test_a_kvm_hosts_report_gives_the_states_of_its_file():
    binary = tracekit.load(shared("labs/kvm/kvm-trace-cmd/captures/host/trace.dat"))
    report = shared("labs/kvm/kvm-trace-cmd/reference/trace-cmd-report.txt.gz")
    text = tracekit.load(report)
    assert len(binary.table("events")) == len(content_of(report).splitlines()) - 1
    assert Counter(columns(text, "thread_states", *STATES)) == Counter(
        columns(binary, "thread_states", *STATES)
    )


def test_the_text_of_tracefs_agrees_with_a_count_of_its_lines():
    lines = recording("trace.txt").read_text()
    trace = tracekit.load(recording("trace.txt"))
    counts = Counter(name.split(":")[1] for (name,) in columns(trace, "events", "name"))
    assert counts == Counter(re.findall(r"\d\.\d{6}: (\w+):", lines))
    runs = tuples(trace, "select tid from thread_states where state = 'running' order by ts")
    assert Counter(tid for (tid,) in runs) == Counter(
        map(int, re.findall(r"next_pid=([1-9]\d*)", lines))
    )
    assert not trace.table("diagnostics")


@pytest.mark.parametrize("name", ["function-graph.dat", "function-graph.dat.report.txt"])
def test_function_calls_nest_as_trace_cmds_braces_do(name, tmp_path):
    """Its indentation is one too deep for an interrupt that comes just after an exit is logged."""
    calls, depths = [], Counter()
    for _, _, tid, cpu, time, _, text in printed(
        recording("function-graph.dat.report.txt").read_text()
    ):
        thread = tid or -cpu
        if call := re.search(r"(\w+)\(\)", text):
            calls.append((time, call[1], depths[thread]))
        depths[thread] += text.count("{") - text.count("}")
    trace = tracekit.load(recording(name))
    assert sorted(columns(trace, "slices", "ts", "name")) == [call[:2] for call in calls]
    trace.write(tmp_path / "calls.pftrace")
    with open_trace(tmp_path / "calls.pftrace") as drawn:
        rows = drawn.tuples("select name, depth from slice order by ts")
    assert rows == [call[1:] for call in calls]


@pytest.mark.parametrize(
    "name", ["v7-zstd-instance.dat", "trace.txt", "function-graph.dat.report.txt"]
)
def test_the_size_of_a_window_changes_nothing(name, monkeypatch):
    def contents():
        trace = tracekit.load(recording(name))
        tables = (("thread_states", STATES), ("slices", SLICES))
        return raw_rows(trace), [Counter(columns(trace, table, *names)) for table, names in tables]

    whole = contents()
    patch(monkeypatch, ftrace_window_bytes=12_000, text_batch_characters=20_000)
    assert contents() == whole


def test_a_trace_dat_aligns_with_its_pcap_and_shows_who_held_the_cpu():
    truth = json.loads(recording("neighbour-truth.json").read_text())
    trace = tracekit.load(recording("neighbour"))
    [(status, offset)] = tuples(
        trace,
        "select status, ts_at_from - raw_from from clocks where source like '%.dat'",
    )
    assert status == "aligned"
    assert abs(offset - truth["realtime_minus_monotonic_ns"]) < 15_000
    assert len(truth["transcode_spins"]) >= 3
    for start, end in truth["transcode_spins"]:
        [(busy,)] = tuples(
            trace,
            f"""select sum(least(ts + dur, {end}) - greatest(ts, {start})) from thread_states
            where comm = 'transcode' and state in ('running', 'runnable')
            and ts < {end} and ts + dur > {start}""",
        )
        assert busy == end - start
