"""The recorded Xen sets, judged by what their clients and servers wrote down."""

import shutil
from collections import Counter
from functools import cache

import numpy as np
import pytest

import tracekit
from tests.support.environment import CAPTURE_SETS, SAMPLES, run_peer
from tests.support.internals import original, patch
from tests.support.journeys import column, followed, rows, ways
from tests.support.truth import Truth

NOISY_SETS = ("extras/noisy-contended-credit", "extras/noisy-wandering-clock")
WAY_IN = "veth-client veth-host vif1.0 web/eth0"
WAY_OUT = "web/eth0 vif1.0 veth-host veth-client"
# The truth's ruler is a straight line, from which a clock strays a little.
RULER_NS = 20_000


@cache
def trace_of(name):
    return followed(Truth(name).captures, skip=["hog/*"])


def true_requests(truth):
    """Return when the client called `send` and when its `recv` returned, on dom0's wall clock."""
    ruler, requests = truth.ruler("dom0", "realtime"), truth.rows("requests.csv")
    return [
        ruler.ns
        + (
            (np.array([int(r[f"client_{call}_tsc"]) for r in requests]) - ruler.tsc)
            / ruler.cycles_per_ns
        ).astype(int)
        for call in ("send", "recv")
    ]


@pytest.mark.parametrize("name", CAPTURE_SETS + NOISY_SETS)
def test_every_request_is_one_exchange_and_nothing_is_dropped(name):
    trace = trace_of(name)
    sent, received = true_requests(Truth(name))
    query = "select ts, ts + dur from exchanges where protocol <> 'ICMP' order by exchange"
    starts, ends = np.array(rows(trace, query)).T
    assert len(starts) == len(sent)
    assert (starts >= sent - RULER_NS).all()
    assert (ends <= received + RULER_NS).all()
    assert column(trace, "from journeys where outcome = 'dropped' or retransmission") == []
    assert column(trace, "select code from diagnostics where code like 'ambiguous%'") == []


@pytest.mark.parametrize("name", [name for name in CAPTURE_SETS if name != "tcp-http"])
def test_all_six_frames_of_an_exchange_hold_one_sequence_number(name):
    number_of = {}
    for source in ("dom0/veth-client.pcap", "dom0/vif1.0.pcap", "web/eth0.pcap"):
        fields = ["-nY", "udp", "-T", "fields", "-e", "frame.number", "-e", "udp.payload"]
        for line in run_peer("tshark", "-r", Truth(name).captures / source, *fields).splitlines():
            frame, payload = line.split()
            number_of[source, int(frame)] = int(payload[:8], 16)
    query = """select exchange, source, frame from exchanges join sightings
        on journey in (request_journey, reply_journey) where frame is not null"""
    seen = Counter(
        (exchange, number_of[*frame]) for exchange, *frame in rows(trace_of(name), query)
    )
    numbers = [int(row["seq"]) for row in Truth(name).rows("requests.csv")]
    assert seen == dict.fromkeys(enumerate(numbers, 1), 6)


def test_http_replies_have_all_their_bytes_and_pieces():
    trace, requests = trace_of("tcp-http"), Truth("tcp-http").rows("requests.csv")
    query = """select e.src_port, sum(payload_len), max(p.ts) - e.ts = e.dur,
            min(p.ts) - e.ts = first_byte_dur
        from exchanges e join journeys j on j._exchange = exchange and j.src_port = 8080
        join sightings using (journey) join packets p using (source, frame)
        where point = 'veth-client'
        group by exchange, e.src_port, e.ts, e.dur, first_byte_dur order by exchange"""
    for (port, size, *timed), request in zip(rows(trace, query), requests, strict=True):
        assert port == int(request["client_port"])
        assert 0 < size - int(request["body_bytes"]) < 100
        assert timed == [True, True]
    assert column(trace, "select count(*) from journeys where protocol = 'TCP'") == [758]
    assert column(trace, "select count(dur) from exchanges where protocol = 'ICMP'") == [15]


def test_tracepoints_put_the_servers_read_and_thread_on_the_way():
    trace = trace_of("tcp-http")
    assert ways(trace, "_exchange is not null and dst_port = 8080") == {
        (f"{WAY_IN} web/socket", "delivered"): 183
    }
    query = """select distinct comm, _from_machine from hops
        join _threads on tid = _from_tid and machine = _from_machine where kind = 'turn'
        and from_point = 'web/socket'"""
    assert rows(trace, query) == [("http_server", "web")]
    assert dict(rows(trace, "select point, layer from points")) == {
        "socket": "socket",
        "veth-client": "veth",
        "veth-host": "veth",
        "vif1.0": "backend",
        "web/eth0": "frontend",
        "web/socket": "socket",
    }


def test_the_servers_turn_holds_the_time_that_it_recorded():
    truth = Truth("contended-credit")
    ruler = truth.ruler("dom0", "realtime")
    query = "select ts, ts + dur from hops where kind = 'turn' order by exchange"
    starts, ends = ruler.to_tsc(rows(trace_of("contended-credit"), query)).T
    working = np.array([int(row["server_recv_tsc"]) for row in truth.rows("requests.csv")])
    (error,) = column(trace_of("contended-credit"), "select max(error_ns) from hops")
    assert (starts - error * ruler.cycles_per_ns <= working).all()
    assert (ends + error * ruler.cycles_per_ns >= working).all()


def test_only_hops_between_machines_carry_their_clock_error():
    query = "select distinct error_ns > 20000, _from_machine <> _to_machine from hops"
    assert set(rows(trace_of("sample"), query)) == {(False, False), (True, True)}


def test_one_pcap_gives_the_same_round_trips():
    query = "select ts, dur, first_byte_dur, protocol from exchanges order by exchange"
    alone = followed(Truth("tcp-http").captures / "dom0/veth-client.pcap")
    assert rows(alone, query) == rows(trace_of("tcp-http"), query)
    assert column(alone, "select distinct outcome from journeys") == ["unknown"]


def test_a_guest_without_a_pcap_is_reached_by_its_tracepoints():
    query = "select dur from hops where kind = 'turn' order by exchange"
    trace = followed(SAMPLES, skip=["web/eth0.pcap*", "hog/*"])
    assert ways(trace, "dst_port = 9000") == {(WAY_IN, "delivered"): 201}
    difference = np.subtract(column(trace, query), column(trace_of("sample"), query))
    assert np.abs(difference).max() < 50_000


def test_a_pcap_that_is_not_named_after_its_interface_finds_its_device(tmp_path):
    shutil.copytree(Truth("sample").captures, tmp_path / "in")
    (tmp_path / "in/dom0/vif1.0.pcap").rename(tmp_path / "in/dom0/middle.pcap")
    assert ways(followed(tmp_path / "in", skip=["hog/*"]), "dst_port = 9000") == {
        (WAY_IN.replace("vif1.0", "middle"), "delivered"): 201
    }


def test_lost_tracepoints_cost_only_their_own_sightings(monkeypatch):
    read, random = original("read_net_events"), np.random.default_rng(1)

    def lossy(reader, source):
        return (events[random.random(len(events)) > 0.1] for events in read(reader, source))

    # An event on leaving the backlog stands in for the lost one on joining it.
    query = """select frame, point, case when before.kind = 'backlog' then before.ts else ts end
        from (select journey, point, ts, source from sightings where frame is null)
        join (select journey, frame from sightings where point = 'vif1.0') using (journey)
        join (select ts, source, lag({kind: kind, ts: ts}) over (
                partition by source, buffer order by ts) as before
            from _net_events where kind <> 'transmitted') using (ts, source)"""
    whole = set(rows(trace_of("tcp-http"), query))
    patch(monkeypatch, read_net_events=lossy)
    trace = followed(Truth("tcp-http").captures, skip=["hog/*"])
    kept = set(rows(trace, query))
    assert len(kept - whole) <= 0.001 * len(kept)
    assert len(kept) > 0.82 * len(whole)
    assert column(trace, "from journeys where outcome = 'dropped'") == []


@pytest.mark.parametrize("name", ["contended-credit", "tcp-http"])
def test_the_size_of_windows_changes_nothing(name, monkeypatch):
    expected = trace_of(name)
    patch(monkeypatch, traffic_window_rows=2048)
    trace = followed(Truth(name).captures, skip=["hog/*"])
    for query in (
        "from exchanges order by all",
        "from hops where exchange is not null order by all",
        "select *, _exchange from journeys where protocol <> 'ICMPv6' order by journey",
    ):
        assert rows(trace, query) == rows(expected, query)


def test_unrelated_captures_share_no_journey(tmp_path):
    for machine, name, source in (("a", "sample", "dom0/veth-client"), ("b", "quiet", "web/eth0")):
        (tmp_path / machine).mkdir()
        shutil.copy(Truth(name).captures / f"{source}.pcap", tmp_path / machine)
    trace = followed(tmp_path)
    assert set(ways(trace)) == {("a/veth-client", "unknown"), ("b/eth0", "unknown")}
    assert column(trace, "select count(dur) from exchanges") == [201 + 555]


def test_nothing_is_derived_without_correlation():
    trace = tracekit.load(SAMPLES, no_correlate=True, only=["*.pcap*"])
    assert trace.table("packets").num_rows
    assert not any(trace.table(name).num_rows for name in ("journeys", "hops", "exchanges"))
