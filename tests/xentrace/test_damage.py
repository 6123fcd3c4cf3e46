"""Cut and corrupt files, limits, and independence of the sizes of chunks."""

import struct
from collections import Counter
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tracekit
from tests.support.environment import shared
from tests.support.internals import patch
from tests.support.xentrace import (
    RUNNABLE,
    RUNNING,
    change,
    diagnostics,
    load,
    record,
    rows,
    walk,
    window,
)
from tracekit.formats.xentrace import problems

TABLES = ("events", "vcpu_states", "slices", "losses", "xen.pv_hypercall", "diagnostics")


@cache
def real(name="xentrace-lost", size=60_000):
    """Return the whole windows at the start of a real file."""
    data = shared(f"captures/extras/{name}/xentrace.bin").read_bytes()
    return data[: data.index(b"\x03\xf0\x01\x20", size)]


def events(trace):
    return Counter(rows(trace, "events", "cpu", "code", "raw_ts"))


def ticks(*times):
    return [record(0x22001, time) for time in times]


@given(size=st.integers(100, 60_000))
def test_a_cut_file_gives_every_whole_record(tmp_path, size):
    whole = [found for found in walk(real()) if found[0] + found[1] <= size]
    trace = load(tmp_path, real()[:size])
    assert events(trace) == Counter((cpu, event, time) for _, _, cpu, event, time, _ in whole)
    assert "cut" in diagnostics(trace) or real()[size:].startswith(b"\x03\xf0\x01\x20")


@given(
    name=st.sampled_from(["xentrace-lost", "xentrace-hvm"]),
    edits=st.lists(
        st.tuples(st.integers(4, 60_000), st.integers(0, 8), st.binary(max_size=8)),
        min_size=1,
        max_size=40,
    ),
)
def test_a_mutated_file_gives_rows_or_our_own_error(tmp_path, name, edits):
    data = bytearray(real(name))
    for offset, removed, inserted in edits:
        data[offset : offset + removed] = inserted
    first = min(offset for offset, _, _ in edits)
    intact = Counter(event for at, size, _, event, _, _ in walk(real(name)) if at + size <= first)
    try:
        trace = load(tmp_path, data)
    except tracekit.TracekitError:
        assert not intact
        return
    assert Counter(trace.table("events")["code"].to_pylist()) >= intact
    assert all(duration >= 0 for duration in trace.table("vcpu_states")["dur"].to_pylist())


@pytest.mark.parametrize("junk", [bytes(24), b"\xff" * 24, b"odd length!"])
def test_reading_resumes_at_the_next_window(tmp_path, junk):
    damaged = window(0, *ticks(10, 20, 30, 40))
    trace = load(tmp_path, damaged[:36], junk, window(1, *ticks(15)), window(0, *ticks(50)))
    assert rows(trace, "events", "raw_ts") == [(10,), (15,), (20,), (50,)]
    assert "offset 36" in diagnostics(trace)["damaged"]["message"]
    assert rows(trace, "losses", "cpu", "raw_ts", "count") == [(0, 20, None)]


def test_a_wrong_window_length_loses_no_record(tmp_path):
    overlong = struct.pack("<3I", 0x2001F003, 0, 0xFFFFFFF0) + b"".join(ticks(10, 20))
    trace = load(tmp_path, overlong, window(0, *ticks(30)))
    assert rows(trace, "events", "raw_ts") == [(10,), (20,), (30,)]
    assert "damaged" in diagnostics(trace)


@pytest.mark.parametrize("stray", [1 << 60, 5])
def test_a_stray_time_does_not_stretch_the_trace(tmp_path, stray):
    base = 1 << 40
    trace = load(tmp_path, window(0, *ticks(base, base + 1, stray, base + 3)))
    assert [time - base for (time,) in rows(trace, "events", "raw_ts")] == [0, 1, 1, 3]
    assert diagnostics(trace).keys() == {"stray_time", "no_runstates", "rate_assumed"}


def test_joined_captures_are_reported(tmp_path):
    trace = load(tmp_path, *[window(0, *ticks(1 << 40, 1 << 41, 1 << 42))] * 2)
    assert diagnostics(trace)["time_steps_back"]["count"] == 1


@pytest.mark.parametrize("size", [4, 12, 20])
def test_a_file_without_a_whole_record_is_refused(tmp_path, size):
    with pytest.raises(tracekit.TracekitError, match="no whole record"):
        load(tmp_path, window(0, *ticks(10))[:size])


def test_the_limit_on_cpus_is_named(tmp_path):
    last = problems.MAX_CPUS - 1
    trace = load(tmp_path, window(last + 1, *ticks(10)), window(last, *ticks(20)))
    assert rows(trace, "events", "cpu") == [(last,)]
    assert str(problems.MAX_CPUS) in diagnostics(trace)["cpu_limit"]["message"]


def test_the_limit_on_vcpus_is_named(tmp_path):
    count = problems.MAX_VCPUS + 3
    changes = [change(1 + n, n >> 8, n & 255, RUNNABLE, RUNNING) for n in range(count)]
    trace = load(tmp_path, window(0, *changes))
    assert trace.table("events").num_rows == count
    assert diagnostics(trace)["vcpu_limit"]["count"] == 3


def test_many_cpus_are_merged_in_order(tmp_path):
    windows = [window(cpu, *ticks(*range(256 - cpu, 5000, 256))) for cpu in range(256)]
    assert load(tmp_path, *windows).table("events")["raw_ts"].to_pylist() == list(range(1, 5000))


@pytest.mark.parametrize(("records", "byte_count"), [(97, 101), (1000, 4096)])
def test_results_do_not_depend_on_chunk_sizes(tmp_path, monkeypatch, records, byte_count):
    def contents():
        trace = load(tmp_path, real(size=200_000))
        return {name: Counter(map(str, trace.table(name).to_pylist())) for name in TABLES}

    expected = contents()
    patch(
        monkeypatch,
        xentrace_chunk_records=records,
        xentrace_buffer_bytes=byte_count,
        xentrace_chunk_bytes=byte_count,
    )
    assert contents() == expected
    assert all(expected.values())
