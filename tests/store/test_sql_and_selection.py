"""SQL, the `events` view, and the options that keep part of a trace."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest

import tracekit
from tests.support.environment import SAMPLES
from tests.support.internals import patch
from tracekit.model.catalog import TABLES
from tracekit.model.clocks import ClockPiece, place
from tracekit.model.diagnostics import Problem
from tracekit.model.schema import is_public
from tracekit.model.tables import Derivation


@pytest.fixture(scope="module")
def trace():
    return tracekit.load(SAMPLES / "dom0")


def value(trace, query):
    return trace.sql(query).column(0)[0].as_py()


def start_of(trace):
    return value(trace, "select min(_first_ts) from sources")


def test_every_table_can_be_queried_in_every_trace():
    lone = tracekit.load(SAMPLES / "web/eth0.pcap.zst")
    for name in filter(is_public, TABLES):
        assert lone.sql(f"select * from {name}").schema == lone.table(name).schema


@pytest.mark.parametrize(
    "query",
    [
        "from packets where frame in (select 1)",
        "select unnest(p) from packets p",
        "select columns('.*') from packets",
        "select * from PACKETS a natural join (select 1 as frame)",
    ],
)
def test_a_query_sees_the_columns_that_it_does_not_name(trace, query):
    assert set(trace.sql(query).column_names) == set(trace.table("packets").column_names)


def test_a_table_can_be_scanned_twice_in_a_query(trace):
    query = "select count(*) from packets a join packets b using (source, frame)"
    assert value(trace, query) == trace.table("packets").num_rows


def test_events_are_every_record_in_time_order(trace):
    events = trace.sql("select raw_ts from events where source like 'xentrace%'")["raw_ts"]
    assert len(events) == value(trace, "select records from sources where format = 'xentrace'")
    assert (np.diff(events.to_numpy()) >= 0).all()


@pytest.mark.parametrize(
    ("query", "hint"),
    [
        ("from pakets", "did you mean packets"),
        ("from xen.sched_swich", "did you mean xen.sched_switch"),
        ("select src_prot from packets", "src_port"),
        ("selec 1", "syntax error"),
        ("select src::int from packets", "Could not convert"),
    ],
)
def test_a_bad_query_gets_one_line_with_a_hint(trace, query, hint):
    with pytest.raises(tracekit.TracekitError, match=hint) as raised:
        trace.sql(query)
    assert "\n" not in str(raised.value)


def test_a_window_cuts_states_and_keeps_the_packets_inside(trace):
    first = value(trace, "select min(ts) from vcpu_states")
    start, end = first + 10**9, first + 12 * 10**8
    since = start_of(trace)
    window = tracekit.load(SAMPLES / "dom0", start=f"{start - since}ns", end=f"{end - since}ns")
    totals = "select sum(dur), min(ts), max(ts + dur) from vcpu_states group by domain"
    assert [tuple(row.values()) for row in window.sql(totals).to_pylist()] == [
        (end - start, start, end)
    ] * 3
    expected = trace.sql(f"from packets where ts >= {start} and ts < {end}")
    assert expected.num_rows > 0
    assert window.sql("from packets") == expected


def test_a_window_takes_wall_clock_time_to_the_nanosecond():
    pcap = SAMPLES / "web/eth0.pcap.zst"
    ts = tracekit.load(pcap).table("packets")["ts"][50].as_py()
    second = datetime.fromtimestamp(ts // 10**9, UTC)
    text = f"{second:%Y-%m-%dT%H:%M:%S}.{ts % 10**9:09d}"
    assert tracekit.load(pcap, start=text).table("packets")["frame"][0].as_py() == 51
    assert tracekit.load(pcap, end=f"{text}+00:00").table("packets").num_rows == 50


def test_only_and_skip_take_sources_and_tables():
    def filled(**options):
        trace = tracekit.load(SAMPLES / "web", **options)
        return {name for name in ("packets", "samples", "stacks", "events") if trace.table(name)}

    assert filled(only="*.pcap*") == {"packets"}
    assert filled(only="samples") == {"samples", "stacks"}
    assert filled(skip=["events", "eth0*"]) == {"samples", "stacks"}
    with pytest.raises(tracekit.TracekitError, match="matches no source or table"):
        filled(only="pakets")


def test_placement_keeps_nanoseconds_at_epoch_size():
    epoch = 1_798_176_784_452_742_751
    pieces = [
        ClockPiece("c", "s", epoch, epoch + 999, epoch + 7, 1.0, "", "aligned", 0),
        ClockPiece("c", "s", epoch + 1000, epoch + 2000, epoch + 2001, 1.5, "", "aligned", 0),
    ]
    raw = epoch + np.array([-1, 1, 999, 1000, 1002, 3000])
    assert (place(raw, pieces) - epoch).tolist() == [6, 8, 1006, 2001, 2004, 5001]


def test_what_a_query_creates_ends_with_it(trace):
    query = "create table kept as from xen.sched_switch; select count(*) from kept"
    assert value(trace, query) == value(trace, query) == trace.table("xen.sched_switch").num_rows
    with pytest.raises(tracekit.TracekitError, match="no table kept"):
        trace.sql("from kept")


@pytest.mark.parametrize("table", ["query('from packets')", "query_table(packets)", "temp.packets"])
def test_a_table_is_found_however_it_is_named(trace, table):
    assert value(trace, f"select count(len) from {table}") == trace.table("packets").num_rows


def test_a_deeply_nested_query_runs(trace):
    assert value(trace, "select " + "+".join(["1"] * 600)) == 600


def test_threads_share_a_trace_whose_tables_are_still_to_be_derived():
    shared = tracekit.load(SAMPLES)
    names = ["waits", "journeys", "findings", "exchanges", "hops"]
    with ThreadPoolExecutor(len(names)) as pool:
        at_once = list(pool.map(shared.table, names))
    assert all(table.num_rows for table in at_once)
    assert at_once == list(map(shared.table, names))


@pytest.mark.parametrize(
    ("start", "complaint"), [("-1s", "negative"), ("2026-03-01T12:30.5", "only the seconds")]
)
def test_a_time_that_could_be_misread_is_refused(start, complaint):
    with pytest.raises(tracekit.TracekitError, match=complaint):
        tracekit.load(SAMPLES, start=start)


def test_a_warning_that_comes_with_a_derived_table_is_logged_once(monkeypatch, caplog):
    doubt = Problem("doubt", "warning", "in doubt")
    derivation = Derivation(("hops",), ("packets",), lambda tables, sink: sink.report(doubt))
    patch(monkeypatch, derivations=lambda options: [derivation])
    lone = tracekit.load(SAMPLES / "web/eth0.pcap.zst")
    assert caplog.messages == []
    lone.table("hops")
    lone.sql("from hops")
    assert caplog.messages == ["in doubt"]
