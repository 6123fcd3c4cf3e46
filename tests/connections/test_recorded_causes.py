"""Real captures with one planted cause each, against the client's own times and tshark."""

import csv
import json
from functools import cache

import pytest

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import SAMPLES, run_peer, shared, shared_files, unpacked
from tracekit.model.catalog.verdicts import CAUSES

MS = 10**6
PLANTED = "none server connect loss zero_window window_limited nagle network dns reset no_reply"
CULPRITS = {
    "loss": "between the capture point and the client",
    "zero_window": "client",
    "window_limited": "client",
    "nagle": "client",
    "dns": "192.0.2.80",
}
TSHARK_COLUMNS = {
    "src": "client_ip",
    "src_port": "client_port",
    "dst": "server_ip",
    "dst_port": "server_port",
    "rtt_ns": "initial_rtt_ns",
    **{name: name for name in ("packets", "client_bytes", "server_bytes", "resets")},
    **{name: name for name in ("retransmissions", "zero_windows")},
}


@cache
def recorded(name):
    return tracekit.load(unpacked("causes") / f"{name}.pcap")


def cases(folder):
    listed = json.loads((unpacked("causes") / folder / "cases.json").read_text())
    return {case["file"].removesuffix(".pcap"): case for case in listed}


def verdicts(trace):
    return trace.table("verdicts").to_pylist()


def screen(*arguments):
    return " ".join(run_tracekit("latency", *arguments).stdout.split())


@pytest.mark.parametrize("name", PLANTED.split())
def test_the_first_verdict_is_the_planted_cause_with_the_delay_that_the_client_measured(name):
    case, first = cases("causes")[name], verdicts(recorded(f"causes/{name}"))[0]
    assert (first["rank"], first["dst_port"]) == (1, case["port"])
    assert (first["cause"], first["culprit"]) == (
        name.replace("none", "healthy"),
        CULPRITS.get(name),
    )
    if name == "none":
        assert (first["delay_ns"], first["slow"], first["advice"]) == (0, 0, None)
    else:
        # The client's own figure is good to 150 ms. `network` has every round trip in it.
        lost = first["delay_ns"] * first["share"] / MS
        assert lost == pytest.approx(case["delay_ms"], abs=250)
        assert first["advice"]


@pytest.mark.parametrize("name", PLANTED.split())
def test_connections_equal_tsharks(name):
    found = recorded(f"causes/{name}").sql("from connections where protocol = 'TCP' order by ts")
    with (unpacked("causes") / f"causes/{name}.pcap.connections.tsv").open() as file:
        expected = list(csv.DictReader(file, delimiter="\t"))
    assert [[str(row[column]) for column in TSHARK_COLUMNS] for row in found.to_pylist()] == [
        [row[column] for column in TSHARK_COLUMNS.values()] for row in expected
    ]


@pytest.mark.parametrize("name", PLANTED.split())
def test_waits_tile_each_exchange_and_every_table_names_its_connection(name):
    trace = recorded(f"causes/{name}")
    untiled = """
        from exchanges e left join (select exchange, sum(dur) as total from waits group by all)
        using (exchange) where e.dur > 0 and e.dur is distinct from total"""
    astray = """
        select 1 from exchanges e left join connections c using (connection)
        where (e.src_port, e.dst_port) is distinct from (c.src_port, c.dst_port)
        union all select 1 from spans s join exchanges e using (exchange)
        where s.connection is distinct from e.connection
        union all select 1 from connections c
        where packets != (select count(*) from packets p where p.connection = c.connection)"""
    assert (trace.sql(untiled).num_rows, trace.sql(astray).num_rows) == (0, 0)


@pytest.mark.parametrize(
    "name",
    [
        *("server-never-replies", "syn-lost", "keepalive-before-request", "dns-query-resent"),
        *("dns-fragments-reversed", "mirror-twice-http", "mirror-twice-dns", "websocket-push"),
        *("tls-client-closes", "tls-server-idle-close"),
    ],
)
def test_reported_cases(name):
    case = cases("cases")[name]
    assert recorded(f"cases/{name}").sql(case["sql"]).to_pylist() == case["expected"]


def test_three_lookups_waited_a_second_and_the_resolver_ranks_behind_its_client():
    trace = recorded("causes/dns")
    found = trace.sql("from connections where protocol = 'TCP' order by ts").to_pylist()
    assert [row["dns_dur"] // (500 * MS) for row in found].count(2) == 3
    assert {row["server_name"] for row in found} == {"shop.example"}
    assert [(row["protocol"], row["cause"]) for row in verdicts(trace)] == [
        ("TCP", "dns"),
        ("DNS", "loss"),
    ]


def test_lost_syns_come_first_and_a_port_that_only_refuses_has_a_row():
    first, second = verdicts(recorded("faults/synloss"))
    assert first["message"].startswith("3 of 12 connections to 10.77.0.2:80 were slow to open")
    assert (second["dst_port"], second["cause"], second["exchanges"]) == (81, "reset", 0)
    assert "refused" in second["message"]


def test_nagle_at_both_ends():
    query = "select reason, sum(dur) / 30e6 as ms from waits where kind = 'nagle' group by all"
    delays = {row["reason"]: row["ms"] for row in recorded("faults/nagle").sql(query).to_pylist()}
    # A delayed ACK of 40 ms, and the round trip of 20 ms.
    assert delays == pytest.approx({"by_client": 60, "by_server": 60}, abs=6)


def test_the_wireshark_filter_finds_the_worst_case():
    pcap = unpacked("causes") / "causes/reset.pcap"
    display_filter = screen(pcap).split("Wireshark: `")[1].split("`")[0]
    shown = run_peer("tshark", "-n", "-r", pcap, "-Y", display_filter)
    assert "[RST" in shown
    assert shown.count("[SYN]") == 1


def test_the_screen_the_report_and_a_store_say_what_the_table_says(tmp_path):
    trace = recorded("causes/loss")
    (verdict,) = verdicts(trace)
    trace.write(tmp_path / "loss.tracekit")
    trace.write(tmp_path / "loss.html")
    assert verdicts(tracekit.load(tmp_path / "loss.tracekit")) == [verdict]
    assert screen(tmp_path / "loss.tracekit").startswith(verdict["message"])
    assert "2 of 5 HTTP requests" in (tmp_path / "loss.html").read_text()


def test_one_exchange_is_named_by_its_request_and_a_lone_pcap_is_no_place():
    story = screen(unpacked("causes") / "causes/nagle.pcap", "--exchange", 3)
    assert story.startswith("Exchange 3: HTTP 192.0.2.10:49010 → 192.0.2.80:5000, POST /items/{id}")
    assert " at nagle" not in story


def test_losses_before_the_capture_point_count_with_the_repairs_that_were_lost_too():
    """tshark finds 25 holes, and the sender's IP ids lack 27 packets."""
    trace = tracekit.load(shared("faults/pcaps/bulk.pcap"))
    assert trace.table("connections")["retransmissions"].to_pylist() == [27]
    (verdict,) = verdicts(trace)
    assert verdict["cause"] == "loss"
    assert verdict["culprit"] == "between the capture point and the server"


def test_short_delays_that_hit_a_third_of_the_requests_are_no_jitter():
    (verdict,) = verdicts(
        tracekit.load(shared("labs/kvm/kvm-noisy-guest/captures/host/vnet0.pcap"))
    )
    assert (verdict["cause"], verdict["slow"], verdict["exchanges"]) == ("server", 123, 337)


def test_a_store_of_format_1_0_gets_a_verdict():
    (verdict,) = verdicts(tracekit.load(unpacked("stores-1.0") / "xen.tracekit"))
    assert (verdict["cause"], verdict["culprit"]) == ("cpu_contention", "hog")


def test_no_hop_of_the_sample_outlasts_its_request():
    assert tracekit.load(SAMPLES).sql("from hops where dur > 100e6").num_rows == 0


@pytest.mark.parametrize(
    ("path", "cause", "opening"),
    [
        ("faults/pcaps/zwin.pcap", "zero_window", "The HTTP request"),
        ("faults/pcaps/https.pcap", "server", "2 of 20 TLS requests to shop.test:443"),
        ("corpus/pcap/web-browsing.pcap", "healthy", "No delay is worth acting on in the 12 HTTP"),
        ("corpus/pcap/dns-tcp.pcap", "healthy", "a round trip takes 126 ms"),
        ("corpus/pcap/ng-eleven-interfaces.pcapng", "healthy", "No delay is worth acting on"),
        ("corpus/pcap/us-be-pptp.pcap", "server", "1 request was left out as a likely goodbye"),
        ("corpus/pcap/http2-upgrade.pcap", "unknown", "in the server or on the way there and back"),
        ("corpus/pcap/raw12-ipv6-http.pcap", "unknown", "the captures do not say why"),
        ("corpus/pcap/nflog-http.pcap", "unknown", "timestamps are too coarse"),
        ("corpus/pcap/linktype-ipv6.pcap", "unknown", "cut off by the capture's end"),
        ("captures/quiet/captures", "healthy", "No delay is worth acting on in the 555 UDP"),
        ("captures/tcp-http/captures", "network", "The slow replies were larger: 100 kB"),
    ],
)
def test_other_recordings(path, cause, opening):
    first = verdicts(tracekit.load(shared(path)))[0]
    assert (first["cause"], first["unanswered"]) == (cause, 0)
    assert opening in first["message"]


def test_every_corpus_file_gets_well_formed_verdicts():
    for path in shared_files("corpus/pcap/*.pcap*"):
        if not path.endswith(".tsv"):
            for row in verdicts(tracekit.load(shared(path))):
                assert row["cause"] in CAUSES
                assert "None" not in row["message"]
                assert row["cause"] in ("healthy", "unknown") or 0.5 < row["share"] <= 1


def test_a_span_lasts_as_long_as_its_client_waited_for_what_was_lost():
    query = (
        "select s.dur, e.dur from spans s join exchanges e using (exchange) where kind = 'client'"
    )
    spans, exchanges = recorded("causes/loss").sql(query).columns
    assert spans.to_pylist() == exchanges.to_pylist() != []
