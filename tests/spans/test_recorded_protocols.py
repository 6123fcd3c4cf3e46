"""Real clients and servers, against what the clients logged; and cases against tshark's answers."""

import csv
import json
from collections import Counter

import pytest

import tracekit
from tests.spans.reading import problems, rows_of, spans_of, written_bytes
from tests.support.environment import shared, unpacked

APPLICATIONS = {
    "http2": "HTTP/2",
    "grpc": "gRPC",
    "redis": "Redis",
    "postgresql": "PostgreSQL",
    "mysql": "MySQL",
}
CASES = (
    *("erspan3-http", "vntag-http", "gtp-u-http", "gre-in-udp-http", "same-addresses-two-vlans"),
    *("proxy-protocol", "reply-stored-before-request", "dns-one-id-a-and-aaaa", "dns-port-8053"),
)


def recorded(name):
    path = unpacked("protocols") / f"{name}.pcap"
    answer = path.with_suffix(".pcap.expected.json")
    return tracekit.load(path), answer.exists() and json.loads(answer.read_text())


def altered(name, folder, snap_len=None, first=0):
    """Load a recording as a shorter snap length or a later start would have left it."""
    data, at, records = (unpacked("protocols") / f"{name}.pcap").read_bytes(), 24, []
    while at < len(data):
        size = int.from_bytes(data[at + 8 : at + 12], "little")
        kept = data[at + 16 : at + 16 + size][:snap_len]
        length = len(kept).to_bytes(4, "little")
        records.append(data[at : at + 8] + length + data[at + 12 : at + 16] + kept)
        at += 16 + size
    (folder / "altered.pcap").write_bytes(data[:24] + b"".join(records[first:]))
    return tracekit.load(folder / "altered.pcap", no_correlate=True)


@pytest.mark.parametrize("name", APPLICATIONS)
def test_names_errors_and_times_equal_the_clients_log(name, tmp_path):
    trace, expected = recorded(name)
    spans = spans_of(trace, "server")
    assert Counter(span["name"] for span in spans) == expected["by_name"]
    assert sum(span["status"] == "error" for span in spans) == expected["errors"]
    slowest = max(spans, key=lambda span: span["dur"])
    assert slowest["name"] == expected["slowest_name"]
    assert slowest["dur"] / 1e6 == pytest.approx(expected["slowest_wire_ms"], abs=0.1)
    (connection,) = trace.table("connections").to_pylist()
    assert connection["application"] == APPLICATIONS[name]
    assert connection["dst_port"] == expected["port"]
    exchanges = trace.sql("select exchange, dur from exchanges").to_pylist()
    assert {s["exchange"]: s["dur"] for s in spans} == {e["exchange"]: e["dur"] for e in exchanges}
    assert len(exchanges) == expected["requests"]
    for output in written_bytes(trace, tmp_path):
        assert expected["slowest_name"].encode() in output
        assert not [secret for secret in expected["secrets"] if secret.encode() in output]


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("http2", "http.response.status_code"),
        ("grpc", "rpc.grpc.status_code"),
        ("postgresql", "db.response.status_code"),
        ("mysql", "db.response.status_code"),
    ],
)
def test_codes_equal_the_clients_log(name, key):
    trace, expected = recorded(name)
    codes = Counter(str(span["attributes"].get(key) or "ok") for span in spans_of(trace))
    assert codes == {text.removeprefix("error "): n for text, n in expected["by_status"].items()}


def test_a_call_has_opentelemetrys_attributes():
    attributes = max(spans_of(recorded("grpc")[0]), key=lambda span: span["dur"])["attributes"]
    names = "rpc.system", "rpc.service", "rpc.method", "server.port"
    assert [attributes[name] for name in names] == ["grpc", "shop.Inventory", "Reserve", 50051]
    attributes = spans_of(recorded("redis")[0])[0]["attributes"]
    assert (attributes["db.system.name"], attributes["db.operation.name"]) == ("redis", "AUTH")


@pytest.mark.parametrize("name", APPLICATIONS)
@pytest.mark.parametrize("change", [{"snap_len": 128}, {"snap_len": 256}, {"first": 19}])
def test_a_cut_capture_loses_requests_but_invents_none(name, change, tmp_path):
    whole = {row["identity"]: row for row in rows_of(recorded(name)[0], "_requests")}
    rows = rows_of(altered(name, tmp_path, **change), "_requests")
    assert len(rows) >= 3
    for row in rows:
        true = whole[row["identity"]]
        for column in "method", "target", "error", "status":
            assert row[column] in (None, true[column])
        assert row["dur"] == true["dur"] or (row["dur"] is None and not row["expects_reply"])


# For each recording: what its clients sent, the codes of the errors, and what slept for 200 ms.
CLIENTS = {
    # Nested comments, COPY both ways, two statements in one query, and a notice before the sleep.
    "pg-psql": ("CREATE SELECT*2 COPY*2 DO", ["22012"], "DO"),
    "pg-pipeline": ("SELECT*10 UPDATE*5 BEGIN*5 END*5", [], None),
    # Statements prepared apart, one in vain; a batch; and COPY in the extended protocol.
    "pg-python": ("SELECT*5 UPDATE*4 INSERT COPY DELETE SHOW", ["42P01", "23505"], "SELECT"),
    # An upload, 600 rows, and two results of one query. The client adds a SELECT to `use`.
    "my-cli": ("CREATE*2 LOAD SELECT*5", ["1146"], "SELECT"),
    "my-prepared": ("SET*2 SELECT*4 UPDATE INSERT DO", ["1146", "1062"], "DO"),
    # Maps, sets, a pushed invalidation, an error with a script's own code, and a subscriber.
    "redis-resp3": (
        "HELLO COMMAND HSET HGETALL SADD SMEMBERS GET*2 CLIENT SET MULTI INCR EXEC NOSUCH EVAL "
        "BLPOP SUBSCRIBE PUBLISH",
        ["ERR", None],
        "BLPOP",
    ),
    "redis-pipeline": ("CONFIG*2 SET*200 LPUSH*200 LRANGE*200", [], None),
    "h2-load": ("GET*40", [], None),
    # Padding, priorities, a CONTINUATION, trailers and a pushed stream.
    "h2-push": ("GET", [], None),
}


@pytest.mark.parametrize("name", CLIENTS)
def test_other_clients_give_what_they_sent(name):
    sent, errors, sleeper = CLIENTS[name]
    rows = rows_of(recorded(f"clients/{name}")[0], "_requests")
    counts = (word.partition("*") for word in sent.split())
    assert Counter(row["method"] for row in rows) == {word: int(n or 1) for word, _, n in counts}
    assert [row["status"] for row in rows if row["error"] is not False] == errors
    slow = [row for row in rows if row["dur"] > 200e6]
    assert [row["method"] for row in slow] == [sleeper] * bool(sleeper)
    assert all(r["frame"] <= r["sent_frame"] < r["reply_frame"] <= r["end_frame"] for r in rows)
    assert "hush" not in str(rows).lower()


def test_http2_has_trace_ids():
    spans = spans_of(recorded("clients/h2-load")[0])
    assert {span["trace_id"] for span in spans} == {"0af7651916cd43dd8448eb211c80319c"}


@pytest.mark.parametrize(
    ("name", "application", "server_name"),
    [("pg-tls", "PostgreSQL", "db.example"), ("my-tls", "MySQL", None)],
)
def test_a_database_may_switch_to_tls(name, application, server_name):
    trace, _ = recorded(f"clients/{name}")
    (row,) = rows_of(trace, "_conversations")
    assert (row["application"], row["server_name"]) == (application, server_name)
    assert row["tls_version"] == "1.3"
    assert row["raw_ts"] < row["raw_hello"] < row["raw_secured"]
    # The handshake, the login and two queries.
    assert [span["dur"] > 200e6 for span in spans_of(trace)] == [False, False, False, True]


def test_a_compressed_connection_is_named_and_left_to_turns():
    trace, _ = recorded("clients/my-compressed")
    (row,) = rows_of(trace, "_conversations")
    assert (row["application"], row["lost_frame"]) == ("MySQL", 6)
    assert not rows_of(trace, "_requests")
    assert problems(trace)["requests_unreadable"] == 1


def test_an_unknown_protocol_gives_no_requests():
    assert not rows_of(recorded("memcached")[0], "_requests")


@pytest.mark.parametrize("name", ["tls12_names", "tls13_names", "tls12_http1", "tls13_http1"])
def test_tls_gives_its_names_and_a_turn_for_each_request(name):
    trace, expected = recorded(name)
    rows, tls = rows_of(trace, "_conversations"), expected["tls"]
    connections = trace.table("connections").to_pylist()
    assert sorted(row["server_name"] for row in connections) == expected["server_names"]
    assert {row["tls_version"] for row in rows} == set(tls["versions"])
    assert {p for row in rows for p in row["alpn_offered"].split(",")} == set(tls["alpn_offered"])
    chosen = tls["alpn_chosen"] if tls["versions"] == ["1.2"] else [None]
    assert {row["alpn"] for row in rows} == set(chosen)
    # At the client, a handshake takes two round trips in TLS 1.2, and one in 1.3.
    least_ms = expected["rtt_ms"] * (2 if tls["versions"] == ["1.2"] else 1)
    assert all(least_ms < row["tls_dur"] / 1e6 < 100 for row in connections)
    turns = [span for span in spans_of(trace, "server") if span["name"] == "TLS"]
    assert len(turns) == expected["requests"]
    assert {turn["service"] for turn in turns} == set(expected["server_names"])
    assert max(t["dur"] for t in turns) / 1e6 == pytest.approx(expected["slowest_wire_ms"], abs=5)


@pytest.mark.parametrize("snap_len", [None, 96, 256])
def test_tickets_and_alerts_are_neither_requests_nor_replies(snap_len, tmp_path):
    rows = rows_of(altered("https", tmp_path, snap_len), "_requests")
    turns = [row for row in rows if row["name"] == "TLS"]
    assert len(turns) == 20
    slow = [turn for turn in turns if turn["dur"] > 400e6]
    assert slow
    assert all(turn["raw_reply"] - turn["raw_sent"] > 400e6 for turn in slow)


def test_slow_and_failed_streams_are_found_among_others():
    spans = spans_of(recorded("h2c")[0], "server")
    assert sum(span["dur"] > 400e6 for span in spans) == 12
    assert round(max(span["dur"] for span in spans) / 1e9, 2) == 1.04
    assert [span["name"] for span in spans if span["status"] == "error"] == ["GET /api/err"] * 10


@pytest.mark.parametrize("name", CASES)
def test_a_case_gives_tsharks_answer(name):
    case = json.loads((unpacked("protocols") / "cases/cases.json").read_text())[f"{name}.pcap"]
    assert recorded(f"cases/{name}")[0].sql(case["sql"]).to_pylist() == case["expected"]


@pytest.mark.parametrize(
    ("name", "count", "slowest_ms"),
    [
        ("dns-query-resent", 2, 1002),
        ("mirror-twice-dns", 6, 4),
        ("mirror-twice-http", 4, 28.02),
        ("tls-client-closes", 2, 12),
        ("tls-server-idle-close", 2, 12),
        ("websocket-push", 1, 2),
    ],
)
def test_repeats_alerts_and_pushes_are_no_messages(name, count, slowest_ms):
    spans = [s for s in spans_of(recorded(f"cases/{name}")[0]) if s["name"] != "TLS handshake"]
    assert (len(spans), max(span["dur"] for span in spans) / 1e6) == (count, slowest_ms)


@pytest.mark.parametrize("name", ["grpc", "grpc-midstream"])
def test_calls_under_load_equal_the_clients_log(name):
    with shared(f"labs/linux/{name}/truth/requests.csv").open() as file:
        truth = list(csv.DictReader(file))
    trace = tracekit.load(shared(f"labs/linux/{name}/captures/host/cni0.pcap"))
    rows = rows_of(trace, "_requests")
    counts = Counter(row["application"] for row in rows)
    assert counts == dict.fromkeys(("gRPC", "Redis", "PostgreSQL"), len(truth))
    slow = [row["name"] for row in rows if row["dur"] > 60e6]
    paths = [row["path"][1:] for row in truth if int(row["injected_ns"])]
    assert slow == (paths if name == "grpc" else ["gRPC"] * len(paths))
    verdict = trace.sql("select dst_port, cause, culprit from verdicts where rank = 1").to_pylist()
    culprit = paths[0] if name == "grpc" else None
    assert verdict == [{"dst_port": 50051, "cause": "server", "culprit": culprit}]
