"""Tables and shapes that no capture of ours holds, in the real importer."""

import json
from contextlib import contextmanager
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest

from tests.converters.made_up import MadeUpTables, RecordedOutput
from tests.support.internals import patch
from tests.support.perfetto import open_trace
from tracekit.converters.chrome import writer as chrome
from tracekit.converters.perfetto import writer as perfetto
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.drawing import draw
from tracekit.converters.timeline.shapes import Slices
from tracekit.converters.timeline.tracks import TOP, Section
from tracekit.model.schema import TEXT
from tracekit.model.writing import WriteOptions

WRITERS = {"perfetto": perfetto, "chrome": chrome}
# The tables start before zero, and each format moves them by a whole second.
SHIFT = 10**9

NAMES = [
    'quote " and \\',
    'a\\"b\\\\',
    "line\nbreak\ttab\x01",
    "naïve → 雪 🐍",
    "}],{",
    "x" * 20_000,
]
FIELDS = {
    "int": (pa.int64(), -(1 << 62) - 1),
    "address": (pa.uint64(), 0xFFFF_8880_0000_1234),
    "real": (pa.float64(), 0.25),
    "nan": (pa.float64(), float("nan")),
    "flag": (pa.bool_(), True),
    "text": (TEXT, NAMES[0]),
    "bytes": (pa.binary(), b"\x00\xff\x10"),
    "list": (pa.list_(pa.int32()), [3, -4]),
    "pair": (pa.list_(pa.uint64(), 2), [0, 16]),
}
OVERLAPPING = [(50, 30), (10, 50), (60, 0), (60, 10), (0, 10), (55, None), (10, 50), (-5, 200)]

PACKETS = {
    "TCP [::1]:5 → [::2]:80 [SYN, ACK]": (
        {"protocol": "TCP", "tcp_flags": 0x12}
        | {"src": "::1", "src_port": 5, "dst": "::2", "dst_port": 80}
    ),
    "ICMP 10.0.0.1 → 10.0.0.2": (
        {"protocol": "ICMP", "src": "1.1.1.1", "src_port": 9, "dst": "2.2.2.2", "dst_port": 4789}
        | {"inner_src": "10.0.0.1", "inner_dst": "10.0.0.2"}
    ),
    "ARP": {"protocol": "ARP"},
    "packet": {},
}


def run(ts, dur, tid, end_state, cpu=0):
    state = {"state": "running", "_end_state": end_state, "comm": f"t{tid}"}
    return {"ts": ts, "dur": dur, "pid": 7, "tid": tid, "cpu": cpu, **state}


RUNS = [
    run(0, 10, 7, "runnable"),
    run(10, 0, 8, "sleeping"),
    run(10, 5, 9, "uninterruptible"),
    run(20, 5, 7, "idle"),
    run(3, 4, 10, "stopped", cpu=1),
    run(25, 5, 8, "dead"),
    run(40, 5, 9, "lost"),
]
COLLIDING_RUN = run(42, 1, 11, "sleeping")
UNPLACED_RUN = run(2, 6, 12, "sleeping", cpu=None)
WAKING = {"ts": 17, "dur": 23, "tid": 9, "comm": "t9", "state": "runnable", "waker_tid": 10}


def odd_tables():
    values = {name: value for name, (_, value) in FIELDS.items()}
    records = [{"ts": 1, "name": "full", **values}, {"ts": 2, "name": "bare"}]
    records += [{"ts": 3, "name": "shown", "_drawn": True}, {"name": "untimed"}]
    slices = [{"ts": ts, "dur": dur, "track": "t", "name": "o"} for ts, dur in OVERLAPPING]
    slices += [{"ts": 0, "dur": 1, "track": name, "name": name} for name in [*NAMES, b"\xff\xc3"]]
    frames = [(5, 0, "/lib/libc.so", None), (5, 1, "/bin/app", "main"), (6, 0, None, None)]
    return MadeUpTables(
        events={"x.odd": (records, {name: kind for name, (kind, _) in FIELDS.items()})},
        batch_rows=3,
        first_ts=-5,
        slices=[{"category": "irq", **row} for row in slices],
        thread_states=[*RUNS, WAKING, COLLIDING_RUN, UNPLACED_RUN],
        _threads=[{"pid": 7, "tid": tid, "comm": f"t{tid}"} for tid in (9, 7, 8, 10)],
        packets=[{"ts": ts, **packet} for ts, packet in enumerate(PACKETS.values())],
        counters=[{"ts": 1, "track": "c", "value": v} for v in (1.5, float("inf"), None)],
        _sampled_events=[{"event": event, "kind": "counter"} for event in ("cycles", "misses")],
        samples=[
            {"ts": 1, "event": "cycles", "stack": 5, "pid": 7, "tid": 8},
            {"ts": 2, "event": "misses", "stack": 6},
            {"ts": 3, "event": "misses"},
        ],
        stacks=[dict(zip(("stack", "depth", "module", "symbol"), f, strict=True)) for f in frames],
    )


def request_layer(canvas):
    """Draw a call with two children that nest, one that cannot, and an arrow to a server."""
    client, server = (canvas.tracks.get(TOP, name, Section.REQUESTS) for name in ("a", "b"))
    yield Slices(
        "request",
        track=np.array([client] * 4 + [server], np.int32),
        ts=np.array([100, 100, 120, 130, 135]),
        dur=np.array([30, 60, 20, 30, 10]),
        name=pa.array(["first", "call", "parallel", "second", "served"]),
        parent=np.array([1, -1, 1, 1, 3]),
        arrow_out=np.array([0, 0, 0, 9, 0]),
        arrow_in=np.array([0, 0, 0, 0, 9]),
    )


@contextmanager
def written(tables, format_name, folder, extra_layer=lambda canvas: ()):
    output = RecordedOutput()
    canvas = Canvas(tables, output, WriteOptions(all_events=True))
    WRITERS[format_name].write_shapes(canvas, chain(draw(canvas), extra_layer(canvas)), output)
    (folder / "trace").write_bytes(output.data)
    with open_trace(folder / "trace") as trace:
        trace.output, trace.format = output, format_name
        yield trace


@pytest.fixture(scope="module")
def traces(tmp_path_factory):
    with (
        written(odd_tables(), "perfetto", tmp_path_factory.mktemp("odd"), request_layer) as first,
        written(odd_tables(), "chrome", tmp_path_factory.mktemp("odd"), request_layer) as second,
    ):
        yield {"perfetto": first, "chrome": second}


@pytest.fixture(params=WRITERS)
def trace(request, traces):
    return traces[request.param]


def test_the_importer_has_no_complaints(trace):
    assert trace.complaints() == {}


def test_what_cannot_be_drawn_is_counted(trace):
    expected = {"untimed_rows_not_drawn": 1, "counter_values_not_drawn": 2}
    if trace.format == "perfetto":
        expected["thread_runs_not_drawn"] = 1
    assert trace.output.reports == expected


def test_overlapping_slices_keep_their_durations(trace):
    found = trace.tuples(f"select ts - {SHIFT}, dur from slice where name = 'o'")
    assert sorted(found) == sorted((ts, dur or 0) for ts, dur in OVERLAPPING)


def test_names_survive(trace):
    found = trace.tuples("select hex(name) from slice where category = 'irq' and name != 'o'")
    assert len(found) == len(NAMES) + 1
    names = {bytes.fromhex(name).decode(errors="backslashreplace") for (name,) in found}
    if trace.format == "chrome":
        # The importer leaves some of JSON's escapes in a name.
        events = json.loads(trace.output.data)["traceEvents"]
        names = {event["name"] for event in events if event.get("cat") == "irq"} - {"o"}
    assert names == {*NAMES, "\\xff\\xc3"}


def test_json_is_strictly_valid(traces):
    text = traces["chrome"].output.data.decode()
    assert json.loads(text, parse_constant=pytest.fail)["otherData"]["origin_ns"] == str(-SHIFT)


def test_every_kind_of_field_is_an_argument(trace):
    found = trace.tuples(
        "select name, substr(key, instr(key, '.') + 1), display_value"
        " from slice left join args using (arg_set_id) where category = 'event'"
    )
    arguments = {key: value for name, key, value in found if name == "full"}
    assert str(arguments.pop("nan")).lower() in ("nan", "none")
    assert arguments == {
        "int": str(-(1 << 62) - 1),
        "address": "0xffff888000001234",
        "real": "0.25",
        "flag": "true",
        "text": NAMES[0],
        "bytes": "00ff10",
        "list[0]": "3",
        "list[1]": "-4",
        "pair[0]": "0x0",
        "pair[1]": "0x10",
    }
    assert [row for row in found if row[0] != "full"] == [("bare", None, None)]


def test_children_nest_where_they_fit(trace):
    found = trace.tuples(
        "select s.name, s.dur, p.name from slice s left join slice p on p.id = s.parent_id"
        " where s.category = 'request' order by 1"
    )
    assert found == [
        ("call", 60, None),
        ("first", 30, "call"),
        ("parallel", 20, None),
        ("second", 30, "call"),
        ("served", 10, None),
    ]


def test_an_arrow_joins_its_slices(trace):
    found = trace.tuples(
        "select a.name, b.name from flow"
        " join slice a on a.id = slice_out join slice b on b.id = slice_in"
    )
    assert found == [("second", "served")]


def test_runs_that_touch_or_leave_gaps_across_batches(traces):
    found = traces["perfetto"].tuples(
        f"select ts - {SHIFT}, dur, tid, end_state from sched join thread using (utid) where tid"
    )
    letters = ["R", "S", "D", "I", "T", "X", "N"]
    expected = [(r["ts"], r["dur"], r["tid"], s) for r, s in zip(RUNS, letters, strict=True)]
    assert sorted(found) == sorted(expected)


def test_a_run_on_an_unknown_cpu_is_a_slice(trace):
    query = f"select ts - {SHIFT}, dur from slice where category = 'thread_run' and name = 't12'"
    assert trace.tuples(query) == [(2, 6)]


def test_packets_are_named_by_their_innermost_headers(trace):
    found = trace.tuples("select name from slice where category = 'packet' order by ts")
    assert [name for (name,) in found] == list(PACKETS)


def test_a_waker_need_not_be_on_a_cpu(traces):
    found = traces["perfetto"].tuples(
        f"select ts - {SHIFT}, dur, waker.tid from thread_state"
        " join thread waker on waker.utid = waker_utid"
    )
    assert found == [(17, 23, 10)]


def test_stacks_start_with_the_machine_and_the_event(traces):
    found = traces["perfetto"].tuples(
        "select (select group_concat(name, ';') from (select name from ("
        "   select depth, frame_id from experimental_ancestor_stack_profile_callsite(callsite_id)"
        "   union select depth, frame_id from stack_profile_callsite where id = callsite_id"
        " ) join stack_profile_frame f on f.id = frame_id order by depth))"
        " from perf_sample order by ts"
    )
    assert found == [("m;cycles;main;[libc.so]",), ("m;misses;[unknown]",), ("m;misses",)]


@pytest.mark.parametrize("format_name", WRITERS)
def test_empty_tables_make_an_empty_trace(format_name, tmp_path):
    with written(MadeUpTables(first_ts=None), format_name, tmp_path) as empty:
        assert empty.complaints() == {}
        assert empty.tuples("select count(*) from slice") == [(0,)]


def test_json_is_the_same_when_written_in_parts(traces, monkeypatch):
    patch(monkeypatch, chrome_part_rows=2)
    output = RecordedOutput()
    canvas = Canvas(odd_tables(), output, WriteOptions(all_events=True))
    chrome.write_shapes(canvas, chain(draw(canvas), request_layer(canvas)), output)
    # A part in which no row has an argument leaves out the empty object.
    whole, parts = (o.data.replace(b',"args":{}', b"") for o in (traces["chrome"].output, output))
    assert parts == whole
