"""Requests rebuilt from real captures, against tshark and the recorded truth."""

import json
import re
from collections import Counter

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import tracekit
from tests.spans.reading import spans_of
from tests.support.command import run_tracekit
from tests.support.environment import run_peer, shared
from tests.support.truth import Truth

CORPUS = (
    *("dns-tcp.pcap", "gre.pcap", "http-chunked.pcap.gz", "http2-upgrade.pcap", "sll.pcap"),
    *("ipv6-fragments-dns.pcap", "linktype-ipv6.pcap", "nflog-http.pcap", "ns-be.pcap"),
    *("ng-eleven-interfaces.pcapng", "ng-us-and-ns.pcapng", "ng-year-2107.pcapng", "raw-ip.pcap"),
    *("pppoe-http-dns.pcap", "raw12-ipv6-http.pcap", "tso-length-zero.pcap", "year-2039.pcap"),
    *("vlan-mpls-mix.pcap", "vxlan-http.pcap", "web-browsing.pcap"),
)
FIELDS = (
    "http.request.method http.request.uri http.response.code dns.qry.name dns.flags.rcode "
    "dns.id udp.srcport ip.dst "
    "http2.streamid http2.headers.method http2.headers.path http2.headers.status"
)


@pytest.mark.parametrize("name", CORPUS)
def test_requests_and_statuses_equal_tsharks(name):
    path = shared(f"corpus/pcap/{name}")
    # Without this option, tshark leaves out a reply whose body the capture does not finish.
    wanted = "(http or http2 or dns) and not icmp"
    options = ["-o", "http.desegment_body:FALSE", "-Y", wanted, "-Tfields"]
    lines = run_peer("tshark", "-nr", path, *options, *(f"-e{f}" for f in FIELDS.split()))
    expected = Counter()
    queries = set()
    for line in lines.splitlines():
        method, uri, code, question, rcode, number, port, dst, stream, *of_stream = line.split("\t")
        # A query that is sent again to the same resolver is one request.
        if question and not rcode:
            if (question, number, port, dst) in queries:
                continue
            queries.add((question, number, port, dst))
        # The request that asks for an upgrade ends with the 101, before its stream's headers.
        if any(of_stream) and "1" not in stream.split(","):
            method, uri, code = of_stream
        target = re.sub(r"^http://[^/]*|[?;].*", "", uri)
        expected.update(filter(None, [method and (method, target), code]))
        expected.update([(question, rcode)] * bool(question))
    found = Counter()
    for span in spans_of(tracekit.load(path, no_correlate=True)):
        attributes = {key: str(value) for key, value in span["attributes"].items()}
        if method := attributes.get("http.request.method"):
            code = attributes.get("http.response.status_code")
            found.update(filter(None, [(method, attributes["url.path"]), code]))
        if question := attributes.get("dns.question.name"):
            found.update({(question, ""), (question, attributes.get("dns.response_code", ""))})
    assert found == expected
    assert found


def test_a_grpc_call_is_named():
    (span,) = spans_of(tracekit.load(shared("corpus/pcap/grpc-unary.pcapng")))
    assert (span["name"], span["attributes"]["server.port"]) == ("greet.GreetService/Greet", 50051)


@pytest.fixture(scope="module")
def http_set():
    return tracekit.load(Truth("tcp-http").captures)


@pytest.fixture(scope="module")
def store(http_set, tmp_path_factory):
    path = tmp_path_factory.mktemp("http") / "http.tracekit"
    http_set.write(path)
    return path


def test_every_request_is_one_client_span_and_one_server_span(http_set):
    truth = Truth("tcp-http").rows("requests.csv")
    clients, servers = spans_of(http_set), spans_of(http_set, "server")
    assert [f"00-{s['trace_id']}-{s['span_id']}-01" for s in clients] == [
        row["traceparent"] for row in truth
    ]
    exchanges = {row["exchange"]: row for row in http_set.table("exchanges").to_pylist()}
    for row, client, server in zip(truth, clients, servers, strict=True):
        exchange = exchanges[client["exchange"]]
        assert (client["ts"], client["dur"]) == (exchange["ts"], exchange["dur"])
        assert (server["parent_id"], server["exchange"]) == (client["span_id"], client["exchange"])
        assert (client["source"], server["source"]) == ("dom0/veth-client.pcap", "web/eth0.pcap")
        assert (
            client["ts"]
            < server["ts"]
            < server["ts"] + server["dur"]
            < client["ts"] + client["dur"]
        )
        assert client["dur"] <= int(row["rtt_ns"])


def test_the_critical_path_holds_the_exchanges_waits(http_set, store):
    query = """select trace_id, s.dur, sum(w.dur) as waited
               from spans s join waits w using (exchange)
               where s.kind = 'client' and w.kind = 'vcpu_runnable'
               group by all order by waited desc"""
    trace_id, dur, vcpu_wait = http_set.sql(query).to_pylist()[0].values()
    shown = run_tracekit("latency", store, "--trace-id", trace_id, "--format", "json")
    totals = Counter()
    for step in json.loads(shown.stdout):
        totals[step["cause"]] += step["dur"]
    assert (totals.total(), totals["vcpu_wait"]) == (dur, vcpu_wait)
    assert totals["network"] > 0 < totals["work"]


def test_latency_lists_the_endpoint(store):
    assert re.search(r"GET /item/\{id\} +183 ", run_tracekit("latency", store).stdout)
    (row,) = json.loads(run_tracekit("latency", store, "--endpoints", "--format", "json").stdout)
    assert (row["requests"], row["errors"]) == (183, 0)
    assert 0 < row["vcpu_share"] < 1


def test_otlp_has_each_wait_as_a_child_span(http_set, store, tmp_path):
    http_set.write(tmp_path / "out", to="otlp")
    tracekit.load(store).write(tmp_path / "stored.otlp")
    written = (tmp_path / "out").read_bytes()
    assert written == (tmp_path / "stored.otlp").read_bytes()
    spans = {
        span.span_id: span
        for resource in TracesData.FromString(written).resource_spans
        for scope in resource.scope_spans
        for span in scope.spans
    }
    waits = [span for span in spans.values() if span.name == "wait: vcpu_runnable"]
    expected = http_set.sql(
        "select ts, ts + dur as stop from waits "
        "where kind = 'vcpu_runnable' and exchange in (select exchange from spans)"
    ).to_pylist()
    assert len(expected) > 100
    assert sorted((s.start_time_unix_nano, s.end_time_unix_nano) for s in waits) == sorted(
        (row["ts"], row["stop"]) for row in expected
    )
    for wait in waits:
        parent = spans[wait.parent_span_id]
        assert parent.start_time_unix_nano <= wait.start_time_unix_nano
        assert wait.end_time_unix_nano <= parent.end_time_unix_nano


def test_a_guests_span_file_follows_the_guests_wrong_clock(http_set, tmp_path):
    captures = Truth("tcp-http").captures
    tracekit.load(captures / "web/eth0.pcap", no_correlate=True).write(tmp_path / "web.otlp")
    document = TracesData.FromString((tmp_path / "web.otlp").read_bytes())
    servers = [each for each in document.resource_spans if "web.example" in str(each.resource)]
    (tmp_path / "web.otlp").write_bytes(TracesData(resource_spans=servers).SerializeToString())
    joined = spans_of(tracekit.load(captures, tmp_path / "web.otlp"), "server")
    for reported, rebuilt in zip(joined, spans_of(http_set, "server"), strict=True):
        assert (reported["source"], reported["exchange"]) == ("web.otlp", rebuilt["exchange"])
        assert abs(reported["ts"] - rebuilt["ts"]) < 20_000
        assert abs(reported["ts"] - reported["raw_ts"]) > 10**9
