"""Public files from many versions, architectures and tools, beside perf's answers."""

import json
import re
from collections import Counter

import pytest

import tracekit
from tests.support.environment import run_peer, shared, shared_files
from tests.support.perf_script import parse_script
from tests.support.perf_tables import columns, problems_of, stacks_of, tuples

DAMAGE = {
    "perf_cut_short",
    "perf_damaged",
    "perf_bad_records",
    "perf_bad_metadata",
}


def as_recorded(answer):
    """One pipe states the name `cycles:u`, which perf 6.1 replaces with one of its own making."""
    if not answer.name.startswith("pipe-6.12"):
        return answer.read_text()
    assert b"cycles:u\0" in (answer.parent / "pipe-6.12.data").read_bytes()
    return answer.read_text().replace("cycles:uH", "cycles:u")


@pytest.mark.parametrize("answer", shared_files("corpus/perf/*.expected.json"))
def test_a_file_equals_its_expected_answer(answer):
    expected = json.loads(as_recorded(shared(answer)))
    name = answer.removesuffix(".expected.json")
    trace = tracekit.load(shared(name))
    counts = expected.get("record_counts") or expected["header_walk"]["record_counts"]
    assert columns(trace, "sources", "records") == [(sum(counts.values()),)]
    assert not DAMAGE & problems_of(trace).keys()
    # This file has a tracepoint but does not describe it.
    assert ("perf_no_format" in problems_of(trace)) == ("simpleperf-offcpu" in name)
    samples = columns(
        trace, "samples", "raw_ts", "pid", "tid", "cpu", "ip", "period", "event", "mode"
    )
    assert [row[0] for row in samples] == sorted(row[0] for row in samples)
    if expected["reference"] is None:
        assert len(samples) == counts["SAMPLE"]
        return
    assert Counter(row[6] for row in samples) == expected["samples_per_event"]
    if samples:
        lines = as_recorded(shared(f"{name}.samples.tsv")).splitlines()
        printed = [line.split("\t") for line in lines[1:]]
        # `perf script` leaves out the samples of a guest.
        assert Counter(row[:7] for row in samples if not row[7].startswith("guest")) == Counter(
            (*(None if text in ("", "-1") else int(text, 0) for text in row[:6]), row[6])
            for row in printed
        )


@pytest.mark.parametrize(
    "name",
    ["x86-3.2-remmap", "callchains-3.8", "i686-3.4", "armv7-3.4", "throttle-3.8", "weight-struct"],
)
def test_names_and_modules_equal_perfs(name):
    path = shared(f"corpus/perf/{name}.data")
    script = ("script", "-f", "--ns", "-F", "comm,tid,time,event,ip,sym,dso", "-i", path)
    printed = parse_script(run_peer("perf", *script))
    trace = tracekit.load(path)
    stacks = stacks_of(trace, "module")
    ours = [
        (time, comm, tuple(module for (module,) in stacks[stack]))
        for time, comm, stack in columns(trace, "samples", "raw_ts", "comm", "stack")
    ]
    assert Counter(ours) == Counter(
        (p.time, p.comm, tuple(frame[2] for frame in p.frames)) for p in printed
    )


@pytest.mark.parametrize("name", ["simpleperf-app", "simpleperf-offcpu"])
def test_simpleperf_brings_its_own_symbols(name):
    trace = tracekit.load(shared(f"corpus/perf/{name}.data"))
    # It lists just the symbols that were hit, so a wrong shift would leave frames unnamed.
    symbols = [
        row[0] for row in tuples(trace, "select symbol from stacks where module like '%/libart.so'")
    ]
    assert len(symbols) > 10_000
    assert None not in symbols
    assert any(symbol.startswith("art::") for symbol in symbols)


def test_the_tsc_relation_equals_perfs():
    path = shared("corpus/perf/group-4.14.data")
    dump = run_peer("perf", "report", "-D", "-f", "-i", path)
    shift, multiplier, zero = map(int, re.findall(r"Time (?:Shift|Mul\w+|Zero) +(\d+)", dump))
    query = "select kind, tsc_ns_per_cycle, raw_at_tsc_zero from _stated_clocks"
    [(kind, ns_per_cycle, raw_at_zero)] = tuples(tracekit.load(path), query)
    assert (kind, ns_per_cycle, raw_at_zero % 2**64) == ("perf", multiplier / 2**shift, zero)


def test_guest_samples_keep_their_mode():
    expected = json.loads(shared("corpus/perf/kvm-guest-4.13.data.expected.json").read_text())
    trace = tracekit.load(shared("corpus/perf/kvm-guest-4.13.data"))
    modes = dict(tuples(trace, "select mode, count(*) from samples group by 1"))
    assert modes == expected["sample_records_by_cpumode"]


def test_an_old_kernels_states_are_read_by_its_own_format():
    path = shared("corpus/perf/sched-tracepoints-4.13.data")
    printed = parse_script(run_peer("perf", "script", "-f", "--ns", "-i", path))
    words = {"R": "runnable", "S": "sleeping", "D": "uninterruptible", "x": "dead"}
    left = {
        (p.time, words[re_state[0]])
        for p in printed
        if p.event == "sched:sched_switch" and not p.text.startswith("swapper")
        for re_state in [p.text.split(" ==>")[0].split()[-1].removeprefix("prev_state=")]
    }
    query = "select _raw_end, _end_state from thread_states where _end_state is not null"
    ours = set(tuples(tracekit.load(path), query))
    assert len(ours) > 3
    assert ours <= left


def test_switch_records_give_states():
    path = shared("corpus/perf/switch-namespaces-4.14.data")
    script = run_peer(
        "perf", "script", "-f", "--ns", "--show-switch-events", "-F", "time", "-i", path
    )
    out, back = (
        int(line.split(":")[0].replace(".", "")) for line in script.splitlines() if "SWITCH" in line
    )
    states = columns(tracekit.load(path), "thread_states", "raw_ts", "state")
    assert states == [(out, "sleeping"), (back, "running")]


@pytest.mark.parametrize(
    ("name", "code", "count"),
    [
        ("throttle-3.8", "perf_throttled", 68),
        ("lost-samples-4.4", "perf_lost_samples", 2),
        ("unfinished", "perf_unfinished", 1),
        ("dwarf-stacks", "perf_not_unwound", 45),
        ("intel-pt-4.14", "perf_aux_skipped", 149968),
    ],
)
def test_what_is_left_out_is_counted(name, code, count):
    assert problems_of(tracekit.load(shared(f"corpus/perf/{name}.data")))[code]["count"] == count
