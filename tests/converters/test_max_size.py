"""`convert --max-size`, in Perfetto's own importer."""

import json
import re

import pytest

import tracekit
from tests.spans.documents import load, traffic
from tests.support.abridged import assert_slowest_are_whole
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES, unpacked
from tests.support.perfetto import open_trace

# The sum of a counter over time, in its unit times seconds.
AREA = """
select sum(value * (next - ts)) / 1e9 from (
    select ts, value, lead(ts) over (order by ts) as next
    from counter c join counter_track t on t.id = c.track_id where t.name = '{}'
)"""
PEAK = "select max(value) from counter c join counter_track t on t.id = track_id where name = '{}'"


def abridged(tmp_path, source, size, *flags, name="out.pftrace"):
    done = run_tracekit("convert", source, "-o", tmp_path / name, "--max-size", size, *flags)
    assert (tmp_path / name).stat().st_size <= size
    assert "the trace is abridged" in done.stderr
    return tmp_path / name, done.stderr


def test_a_trace_that_fits_is_whole(tmp_path):
    run_tracekit("convert", SAMPLES, "-o", tmp_path / "whole.pftrace")
    whole = (tmp_path / "whole.pftrace").read_bytes()
    done = run_tracekit("convert", SAMPLES, "-o", tmp_path / "b.pftrace", "--max-size", len(whole))
    assert (tmp_path / "b.pftrace").read_bytes() == whole
    assert "abridged" not in done.stderr


def test_a_host_keeps_its_slowest_requests_and_an_overview_that_adds_up(tmp_path):
    path, said = abridged(tmp_path, SAMPLES, 300_000)
    trace = tracekit.load(SAMPLES)
    waited, slowest, packets = (
        trace.sql(query)[0][0].as_py()
        for query in (
            "select sum(dur) / 1e9 from vcpu_states where domain = 1 and state = 'runnable'",
            "select max(dur) / 1e6 from exchanges",
            "select count(*) from packets",
        )
    )
    with open_trace(path) as drawn:
        assert drawn.complaints() == {}
        assert_slowest_are_whole(trace, drawn, 20)
        assert drawn.tuples(AREA.format("web: vCPUs waiting for a CPU")) == [
            (pytest.approx(waited),)
        ]
        assert drawn.tuples(AREA.format("1. 192.0.2.10:9000 requests/s")) == [(pytest.approx(201),)]
        assert drawn.tuples(PEAK.format("1. 192.0.2.10:9000 slowest (ms)")) == [(slowest,)]
        # What held the worst request up is there too.
        assert drawn.tuples(
            """select 1 from slice run, (select * from slice where category = 'exchange'
                                         order by dur desc limit 1) worst
            where run.name = 'hog v0' and run.dur > 0.9 * worst.dur
                and run.ts < worst.ts + worst.dur and run.ts + run.dur > worst.ts"""
        )
        ((kept,),) = drawn.tuples("select count(*) from slice where category = 'packet'")
        assert f"{packets - kept:,} of {packets:,} packets" in said
        assert drawn.tuples("select 1 from slice where name like '%Left out: %packets%'")


def test_a_request_too_large_for_the_size_is_said_to_be_left_out(tmp_path):
    source = unpacked("causes") / "causes/loss.pcap"
    path, said = abridged(tmp_path, source, 130_000)
    assert re.search(r"It holds \d of the 5 slowest requests whole", said)
    with open_trace(path) as drawn:
        assert drawn.complaints() == {}
        assert_slowest_are_whole(tracekit.load(source), drawn, 1)


def test_the_slowest_traces_keep_all_their_spans(tmp_path):
    load(tmp_path, traffic(1000, 100, query=200))
    path, _ = abridged(tmp_path, tmp_path / "spans", 150_000)
    with open_trace(path) as drawn:
        assert drawn.complaints() == {}
        slow = "select count(*) from slice where category = 'span' and dur > 200e6"
        assert drawn.tuples(slow) == [(10 * 4,)]
        assert drawn.tuples(AREA.format("1. front requests/s")) == [(pytest.approx(1000),)]


def test_without_requests_the_longest_wait_is_kept(tmp_path):
    source = SAMPLES / "dom0/xentrace.bin.zst"
    longest = "select max(dur) from vcpu_states where state = 'runnable'"
    with open_trace(abridged(tmp_path, source, 100_000)[0]) as drawn:
        assert drawn.complaints() == {}
        found = drawn.tuples("select max(dur) from slice where name = 'runnable'")
        assert found == [(tracekit.load(source).sql(longest)[0][0].as_py(),)]


def test_chrome_json_fits_a_selection_and_is_the_same_each_time(tmp_path):
    flags = ("--start", "6.5s", "--end", "7.5s")
    first, second = (abridged(tmp_path, SAMPLES, 500_000, *flags, name=f"{n}.json") for n in "ab")
    assert first[0].read_bytes() == second[0].read_bytes()
    assert "overview of all 1.00 s" in first[1]
    assert any(event["ph"] == "C" for event in json.loads(first[0].read_text())["traceEvents"])


@pytest.mark.parametrize(
    ("name", "size", "status", "message"),
    [
        ("a.pftrace", "2kB", 1, "even an overview of this trace is over 2.00 kB"),
        ("a.pftrace", "100", 2, "give a size with its unit"),
        ("a.pftrace", "big", 2, "give a size with its unit"),
        ("a.tracekit", "1MB", 2, "for Perfetto and Chrome traces"),
    ],
)
def test_an_impossible_size_is_refused(tmp_path, name, size, status, message):
    source = SAMPLES / "dom0/veth-client.pcap.zst"
    done = run_tracekit("convert", source, "-o", tmp_path / name, "--max-size", size, status=status)
    assert message in done.stderr
    assert not list(tmp_path.iterdir())
