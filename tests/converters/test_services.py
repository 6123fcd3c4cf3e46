"""The diagnosis, services, connections and their arrows, in the real Perfetto importer."""

from collections import Counter
from contextlib import contextmanager

import pytest

import tracekit
from tests.support import pcaps
from tests.support.environment import SAMPLES, run_peer, unpacked
from tests.support.journeys import column, rows
from tests.support.perfetto import open_trace

WITH_TRACKS = """
from slice s join track t on t.id = s.track_id left join track above on above.id = t.parent_id"""
ARROWS = "from flow join slice a on a.id = slice_out join slice b on b.id = slice_in"


def argument(name, of="s"):
    return f"extract_arg({of}.arg_set_id, 'debug.{name}')"


@pytest.fixture
def drawn(tmp_path):
    @contextmanager
    def draw(trace, name="trace.pftrace", **options):
        trace.write(tmp_path / name, **options)
        with open_trace(tmp_path / name) as processor:
            assert processor.complaints() == {}
            yield processor

    return draw


@pytest.mark.parametrize(
    ("cause", "told"),
    [
        ("loss", "lost"),
        ("zero_window", "not reading"),
        ("dns", "the DNS lookup"),
        ("connect", "the TCP handshake"),
        ("reset", "reset|refused"),
        ("no_reply", "no reply"),
    ],
)
def test_a_lone_pcap_leads_with_its_cause_and_shows_everything_once(drawn, cause, told):
    trace = tracekit.load(unpacked("causes") / f"causes/{cause}.pcap")
    with drawn(trace) as processor:
        first = f"select {argument('cause')} {WITH_TRACKS} where t.name like '1. %' and depth = 0"
        ((found,),) = processor.tuples(first)
        counts = dict(processor.tuples("select category, count(*) from slice group by 1"))
        verdicts = processor.tuples("select name from slice where category = 'verdict'")
    assert any(word in found for word in told.split("|")), found
    assert verdicts == rows(trace, "select message from verdicts where rank = 1")
    assert counts["packet"] == len(trace.table("packets"))
    assert counts["exchange"] == len(trace.table("exchanges"))
    assert not counts.keys() & {"span", "hop", "wait"}


@pytest.mark.parametrize(
    ("cause", "mark", "count"),
    [("loss", "Retransmission", "retransmissions"), ("zero_window", "Zero window", "zero_windows")],
)
def test_a_connection_s_row_has_its_handshake_and_its_troubles(drawn, cause, mark, count):
    trace = tracekit.load(unpacked("causes") / f"causes/{cause}.pcap")
    client = "if(src like '%:%', '[' || src || ']', src) || ':' || src_port"
    row = f"'Connection ' || connection || ' from ' || {client}"
    with drawn(trace) as processor:
        marked = f"select t.name, count(*) {WITH_TRACKS} where s.name like '{mark}: %' group by 1"
        expected = rows(trace, f"select {row}, {count} from connections where {count} > 0")
        assert expected
        assert sorted(processor.tuples(marked)) == sorted(expected)
        opened = f"select t.name, s.dur {WITH_TRACKS} where s.name = 'TCP handshake'"
        expected = rows(trace, f"select {row}, connect_dur from connections where protocol = 'TCP'")
        assert sorted(processor.tuples(opened)) == sorted(expected)
        counter = "from counter join counter_track t on t.id = track_id where t.name glob"
        round_trips = processor.tuples(f"select round(value * 1e6) {counter} 'Round trip*'")
        assert sorted(round_trips) == rows(trace, "select rtt_ns from connections order by 1")
        ((bits,),) = processor.tuples(
            f"select sum(bits) from (select value * (lead(ts) over (order by ts) - ts) / 1e9 bits"
            f" {counter} 'Throughput*')"
        )
    (sent,) = column(trace, "select sum(len) from packets where connection is not null")
    assert bits == pytest.approx(8 * sent)


def test_a_slow_connection_s_round_trips_are_tshark_s(drawn):
    path = unpacked("causes") / "causes/loss.pcap"
    fields = ("-Tfields", "-etcp.srcport", "-etcp.analysis.ack_rtt")
    listed = run_peer("tshark", "-n", "-r", path, "-Ytcp.analysis.ack_rtt", *fields)
    expected = Counter(
        ("server" if port == "8081" else "client", round(float(seconds) * 1e6))
        for port, seconds in map(str.split, listed.splitlines())
    )
    with drawn(tracekit.load(path)) as processor:
        found = processor.tuples(
            "select substr(name, 13, 6), round(value * 1e3) from counter"
            " join counter_track t on t.id = track_id where name glob 'Time to the * ACK (ms)'"
        )
    assert Counter(found) <= expected
    assert len(found) > expected.total() / 2
    # The wait for a lost segment is no round trip.
    assert max(us for _, us in found) < 100_000 < max(us for _, us in expected)


def test_a_tls_handshake_is_drawn_once(drawn):
    trace = tracekit.load(unpacked("protocols") / "tls13_http1.pcap")
    with drawn(trace) as processor:
        found = processor.tuples("select category, dur from slice where name = 'TLS handshake'")
    assert found
    assert found == rows(trace, "select 'handshake', tls_dur from connections order by ts")


def test_thousands_of_connections_and_services_make_few_tracks(drawn, tmp_path):
    tap = pcaps.Tap()
    for number in range(3000):
        talk = tap.connect(port=80 if number % 3 else 1000 + number)
        talk.ask(pcaps.get("/"))
        talk.answer(pcaps.reply())
    with drawn(tap.load(tmp_path)) as processor:
        assert processor.tuples("select count(*) from slice where category = 'exchange'") == [
            (3000,)
        ]
        assert processor.tuples("select count(*) from track")[0][0] < 200


def test_an_answered_request_is_not_called_unanswered_when_waits_are_skipped(drawn):
    with drawn(tracekit.load(unpacked("causes") / "causes/loss.pcap", skip=["waits"])) as processor:
        causes = f"select distinct {argument('cause')} from slice s where category = 'exchange'"
        assert processor.tuples(causes) == [("unknown",)]


def test_a_request_leads_to_its_hops_calls_and_packets(drawn):
    trace = tracekit.load(unpacked("root-causes") / "backend/captures")
    ends = f"select {argument('exchange', 'a')}, {argument('exchange', 'b')} {ARROWS}"
    with drawn(trace) as processor:
        calls = processor.tuples(
            f"{ends} where a.category = 'exchange' and b.category = a.category"
        )
        to_hops = processor.tuples(f"{ends} where a.category = 'exchange' and b.category = 'hop'")
        cases = processor.tuples(f"{ends} where a.category = 'slowest'")
        packets = processor.tuples(
            f"select {argument('frame')}, {argument('exchange')} as e from slice s"
            " where category = 'packet' and e is not null"
        )
    assert sorted(calls) == rows(trace, "select caller, exchange from _calls order by all") != []
    answered = "select exchange, exchange as same from exchanges where dur >= 0 order by all"
    assert sorted(to_hops) == rows(trace, answered)
    assert cases
    assert all(case == exchange for case, exchange in cases)
    assert sorted(packets) == rows(
        trace,
        "select frame, _exchange from sightings join journeys using (journey)"
        " where frame + _exchange is not null order by all",
    )


def test_the_sample_names_cause_holder_and_stolen_time_and_weighs_samples(drawn):
    trace = tracekit.load(SAMPLES)
    facts = ", ".join(map(argument, ("cause", "holder", "client", "connection")))
    with drawn(trace) as processor:
        slow = processor.tuples(
            f"select {facts} from slice s where category = 'exchange' and dur > 5e6"
        )
        ((stolen,),) = processor.tuples(
            f"select sum(s.dur) {WITH_TRACKS} where t.name = 'web CPU 0 stolen'"
        )
        # Since v54, the flame graph adds up these values for each counter's name.
        weights = processor.tuples(
            "select name, sum(value) from counter join perf_counter_track t on t.id = track_id"
            " group by name"
        )
        frames = processor.tuples("select name from stack_profile_frame where name like 'cpu-cl%'")
    (client,) = rows(trace, "select distinct src || ':' || src_port, connection from exchanges")
    assert Counter(slow) == {("cpu_contention", "hog", *client): 33}
    # web never idles while it is recorded, so all of its vCPU's long waits are some thread's.
    (waited,) = column(
        trace,
        """select sum(least(v.ts + v.dur, last) - greatest(v.ts, first)) from vcpu_states v, (
            select min(ts) as first, max(ts + dur) as last from thread_states where machine = 'web'
        ) where domain = 1 and state = 'runnable' and v.dur > 5e5
        and v.ts + v.dur > first and v.ts < last""",
    )
    assert stolen == pytest.approx(waited, rel=0.02)
    (spent,) = column(trace, "select sum(period) from samples where event like 'cpu-clock%'")
    assert (weights, frames) == ([("CPU time (ns)", spent)], [])


@pytest.mark.parametrize("name", ["trace.pftrace", "trace.json"])
def test_different_traces_of_one_input_have_different_ids(drawn, store, name):
    def id_of(all_events=False, **selection):
        with drawn(tracekit.load(store, **selection), name, all_events=all_events) as processor:
            return processor.tuples("select str_value from metadata where name = 'trace_uuid'")[0]

    ids = [id_of(), id_of(all_events=True), id_of(skip=["hog"]), id_of(skip=["packets"])]
    assert len(set(ids)) == len(ids)
    assert id_of() == ids[0]
