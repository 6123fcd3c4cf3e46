"""What the recordings lack: other phases and producers' habits, lost state, damage and limits."""

import json
import random
import zlib

import pytest
import zstandard
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

import tracekit
from tests.fuzz.mutating import exercise, mutated
from tests.support.environment import unpacked
from tests.support.internals import patch
from tests.support.perfetto import open_trace

INSTANT = "TYPE_INSTANT"


@pytest.fixture
def load(tmp_path):
    def loaded(content):
        content = json.dumps(content) if isinstance(content, list | dict) else content
        (tmp_path / "trace").write_bytes(content.encode() if isinstance(content, str) else content)
        return tracekit.load(tmp_path / "trace")

    return loaded


def rows(trace, query="select name, ts, dur from slices order by ts, name"):
    return [tuple(row.values()) for row in trace.sql(query).to_pylist()]


def problems(trace):
    return dict(rows(trace, "select code, count from diagnostics"))


def flows(trace):
    return rows(
        trace,
        """select a.name as origin, b.name from _flows join slices a on a._slice = origin
        join slices b on b._slice = target order by all""",
    )


def event(phase, name, ts, **more):
    return {"ph": phase, "name": name, "ts": ts, "pid": 1, "tid": 1, "cat": "c", **more}


def packets(*listed):
    return Trace(packet=[{"trusted_packet_sequence_id": 1} | p for p in listed]).SerializeToString()


def instant(ts, name="a", **more):
    return {"timestamp": ts, "track_event": {"type": INSTANT, "name": name}, **more}


def test_ends_match_by_time_stack_and_name(load):
    trace = load(
        [
            event("E", None, 9),
            event("B", "outer", 1),
            event("B", "inner", 2),
            event("E", "other", 3),
            event("E", "inner", 4),
            event("b", "across", 5, id=7),
            event("e", "across", 8, id=7, pid=2),
            event("b", "local", 6, id2={"local": 7}),
            event("e", "local", 7, id2={"local": 7}, pid=2),
            event("S", "old", 7, id=1),
            event("F", "old", 9, id=1),
            event("O", "object", 1),
        ]
    )
    durations = {"outer": 8000, "inner": 2000, "across": 3000, "local": None, "old": 2000}
    assert dict(rows(trace, "select name, dur from slices")) == durations
    assert problems(trace) == {
        "trace_unmatched_ends": 2,
        "trace_unfinished_slices": 1,
        "trace_data_not_read": 1,
    }


def test_flows_of_both_generations(load):
    slices = [event("X", name, 10 * n, dur=5) for n, name in enumerate("abcd")]
    old = [event("s", "f", 1, id=1), event("t", "f", 11, id=1), event("f", "f", 22, id=1)]
    assert flows(load(slices + old)) == [("a", "b"), ("b", "d")]
    slices[0] |= {"bind_id": "0x1", "flow_out": True}
    for later in slices[2:]:
        later |= {"bind_id": "0x1", "flow_in": True}
    assert flows(load(slices)) == [("a", "c"), ("a", "d")]


def test_unix_times_keep_their_nanoseconds(load):
    trace = load('[{"ph":"X","name":"a","ts":1700000000123456.789,"dur":"1.5e-2"}]')
    assert rows(trace) == [("a", 1700000000123456789, 15)]


def test_habits_of_hand_written_tracers(load):
    lines = [
        r'{"ph":"X","name":"C:\Users","ts":1,"dur":1,"pid":"GPU","tid":"copy","args":{"x":NaN}}',
        '{"ph":"C","name":"heap","ts":2,"pid":4,"args":{"used":"2.5","free":1,"note":"x"}}',
    ]
    for text in ("\n".join(lines), f"[{','.join(lines)},{{}}]", f"[\n{','.join(lines)},\n"):
        trace = load(text)
        slices = "select name, track, pid, arguments from slices"
        assert rows(trace, slices) == [(r"C:\Users", "copy", None, '{"x":"NaN"}')]
        counters = [("process [4] heap free", 1), ("process [4] heap used", 2.5)]
        assert rows(trace, "select track, value from counters order by all") == counters
        assert problems(trace) == {"trace_events_malformed": 1}


def test_json_goes_on_after_damage(load):
    first, second, third = (json.dumps(event("i", name, 1)) for name in "abc")
    trace = load(f'{{"traceEvents":[{first},\n{second.replace(":", "", 1)},\n{third}]}}')
    assert [name for name, *_ in rows(trace)] == ["a", "c"]
    [(message,)] = rows(trace, "select message from diagnostics")
    assert "line 2" in message
    assert problems(trace) == {"trace_damaged": 1}


def test_an_event_past_the_limit_is_named(load, monkeypatch):
    patch(monkeypatch, json_read_bytes=100, json_item_bytes=1000)
    trace = load([event("i", "a", 1), event("i", "b" * 5000, 2), event("i", "c", 3)])
    assert [name for name, *_ in rows(trace)] == ["a", "c"]
    assert "limit" in rows(trace, "select message from diagnostics")[0][0]


def test_slices_that_partly_overlap_keep_their_lengths(load, tmp_path):
    starts = range(0, 400_000, 2)
    trace = load([event("X", "all", 0, dur=500_000), *(event("X", "a", n, dur=3) for n in starts)])
    trace.write(tmp_path / "out.pftrace")
    counts = "select dur, count(*), count(distinct _stack) from slices group by 1 order by 1"
    assert rows(tracekit.load(tmp_path / "out.pftrace"), counts) == [
        (3000, len(starts), 2),
        (500_000_000, 1, 1),
    ]


def test_two_traces_of_one_thread_keep_their_lengths(tmp_path):
    for name, starts in (("a", (0, 20)), ("b", (5,))):
        events = [event("X", name, 10**15 + start, dur=10 + start) for start in starts]
        (tmp_path / f"{name}.json").write_text(json.dumps(events))
    trace = tracekit.load(tmp_path)
    trace.write(tmp_path / "out.pftrace")
    assert rows(tracekit.load(tmp_path / "out.pftrace")) == rows(trace)


@pytest.mark.parametrize("suffix", ["json", "pftrace"])
def test_a_final_backslash_costs_no_other_argument(load, tmp_path, suffix):
    arguments = {"a": "C:\\", "b": "\\\\", "k0": 'a\\"b', "k1": "é€😀"}
    load([event("X", "a", 1, dur=1, args=arguments)]).write(tmp_path / f"out.{suffix}")
    with open_trace(tmp_path / f"out.{suffix}") as imported:
        query = "select string_value from args where key glob '*args.k?' order by key"
        assert imported.tuples(query) == [(arguments["k0"],), (arguments["k1"],)]
    [(text,)] = rows(tracekit.load(tmp_path / f"out.{suffix}"), "select arguments from slices")
    assert json.loads(text) == (arguments if suffix == "json" else {"args": arguments})


def test_half_a_surrogate_pair_is_replaced(load):
    trace = load([event("i", "a\ud83d", 1, args={"k": "\ude00\x01"})])
    assert rows(trace, "select name, arguments ->> 'k' from slices") == [("a\ufffd", "\ufffd\x01")]


def test_a_trace_of_counters_alone_is_drawn(load, tmp_path):
    load([event("C", "heap", 1, args={"used": 2})]).write(tmp_path / "out.pftrace")
    assert rows(tracekit.load(tmp_path / "out.pftrace"), "select value from counters") == [(2,)]


def test_interned_names_last_until_their_state_is_cleared_or_lost(load):
    def named(ts, flags=2, **more):
        found = {"type": INSTANT, "name_iid": 1}
        return {"timestamp": ts, "sequence_flags": flags, "track_event": found, **more}

    def naming(name):
        return {"flags": 3, "interned_data": {"event_names": [{"iid": 1, "name": name}]}}

    trace = load(
        packets(
            named(1),
            named(2, **naming("first")),
            named(3, trusted_packet_sequence_id=2, **naming("other")),
            named(4),
            named(5, previous_packet_dropped=1),
            named(6, flags=3),
            named(7, **naming("second")),
        )
    )
    names = [(2, "first"), (3, "other"), (4, "first"), (6, None), (7, "second")]
    assert rows(trace, "select ts, name from slices order by ts") == names
    assert problems(trace) == {"trace_state_lost": 2, "trace_events_dropped": 1}


def test_clocks_lead_to_the_traces_own_through_snapshots(load):
    def snapshot(*clocks):
        return {"clock_snapshot": {"clocks": list(clocks)}}

    unix = 1_700_000_000 * 10**9
    delta = {"clock_id": 64, "timestamp": 5, "is_incremental": True, "unit_multiplier_ns": 1000}
    trace = load(
        packets(
            snapshot(delta, {"clock_id": 3, "timestamp": 7000}),
            snapshot(
                *({"clock_id": c, "timestamp": t} for c, t in ((6, 900), (3, 100), (1, unix)))
            ),
            *(instant(step, timestamp_clock_id=64) for step in (1, 2)),
            instant(unix + 5, timestamp_clock_id=1),
            instant(50),
            instant(1, timestamp_clock_id=77),
        )
    )
    assert rows(trace, "select raw_ts, ts - raw_ts from slices order by 1") == [
        (raw, unix - 900) for raw in (50, 905, 8800, 10800)
    ]
    assert problems(trace) == {"trace_state_lost": 1}


def test_annotations_of_every_kind(load):
    annotations = [
        {"name": "n", "int_value": -1},
        {"name": "u", "uint_value": 2**64 - 1},
        {"name": "p", "pointer_value": 255},
        {"name": "x", "double_value": float("inf")},
        {"name": "j", "legacy_json_value": '{"a": [1]}'},
        {"name": 'd"', "dict_entries": [{"name": "l", "array_values": [{"bool_value": True}, {}]}]},
    ]
    found = {"type": INSTANT, "debug_annotations": annotations}
    [(text,)] = rows(
        load(packets({"timestamp": 1, "track_event": found})), "select arguments from slices"
    )
    nested = {"j": {"a": [1]}, 'd"': {"l": [True, None]}}
    assert json.loads(text) == {"n": -1, "u": 2**64 - 1, "p": "0xff", "x": "inf", **nested}


def test_legacy_events_have_chromes_phases(load):
    def legacy(ts, name, phase, **more):
        found = {"name": name, "legacy_event": {"phase": ord(phase), **more}}
        return {"timestamp": ts, "track_event": found}

    ends = [legacy(ts, "b", phase, global_id=4) for ts, phase in ((2, "b"), (9, "e"))]
    trace = load(packets(legacy(1, "x", "X", duration_us=2), *ends))
    assert rows(trace) == [("x", 1, 2000), ("b", 2, 7)]


def test_compressed_packets_are_read_in_their_place(load):
    inner = [packets(instant(ts, name)) for ts, name in ((2, "b"), (3, "c"))]
    packed = {"compressed_packets": zlib.compress(inner[0])}
    trace = load(packets(instant(1), packed, {"compressed_packets": b"bad"}, instant(4, "d")))
    assert [name for name, *_ in rows(trace)] == ["a", "b", "d"]
    assert problems(trace) == {"trace_damaged": 1}
    packed = {"zstd_compressed_packets": zstandard.compress(inner[1])}
    assert rows(load(packets(packed))) == [("c", 3, 0)]


def test_system_data_is_counted_and_named(load):
    system = [{"ftrace_events": {"cpu": cpu}} for cpu in range(3)]
    [(severity, message)] = rows(
        load(packets(instant(1), *system)), "select severity, message from diagnostics"
    )
    assert severity == "warning"
    assert "ftrace_events (3)" in message
    with pytest.raises(tracekit.TracekitError, match=r"no slice or counter.*ftrace_events"):
        load(packets(*system))


def test_protobuf_goes_on_at_a_marker_after_damage(load):
    marker = {"synchronization_marker": bytes.fromhex("82477a76b28d42ba81dc33326d57a079")}
    start, rest = packets(instant(1), instant(2, "b")), packets(marker, instant(3, "c"))
    trace = load(start + b"\xff" * 20 + rest + packets(instant(4))[:-2])
    assert [name for name, *_ in rows(trace)] == ["a", "b", "c"]
    assert problems(trace) == {"trace_damaged": 2}
    assert f"offset {len(start)}" in rows(trace, "select message from diagnostics")[0][0]


@pytest.mark.parametrize("name", ["merged/server.json", "builder.pftrace"])
def test_a_mutated_trace_gives_rows_or_our_own_error(name, tmp_path):
    original, read = (unpacked("applications") / name).read_bytes(), 0
    for seed in range(15):
        (tmp_path / "case").write_bytes(mutated(original, random.Random(seed)))
        exercise(tmp_path / "case", f".{seed}.pftrace")
        read += (tmp_path / f"case.{seed}.pftrace").exists()
    assert read > 5
