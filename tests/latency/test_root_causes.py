"""Requests through nginx, an application and its backends, judged by the workloads' own logs."""

from collections import Counter

import pytest

from tests.support.containers import MS, recorded
from tests.support.environment import exhaustive
from tracekit.model.catalog.waits import KINDS

CULPRITS = {
    "throttled": "a8d5571f",
    "backend": "172.17.0.4:5432 (postgres)",
    "tls-redis": "172.17.0.3:6379 (redis-server)",
    "disk": "vdb",
    "lock": "gunicorn",
    "pool": "gunicorn",
    "qdisc": "veth8244441",
}
OTHERS = {"quiet": "", "neighbour": "transcode", "neighbour-ftrace": "transcode", "nagle": ""}
OTHERS |= {"loss": "eth0 and socket", "grpc": "shop.Catalog/Search", "grpc-midstream": ""}
WHOLE = [f"lab/{name}" for name in CULPRITS]


def charged(trace, request):
    """Add up a request's time under the injected cause, by culprit."""
    totals = Counter()
    for wait in trace.waits[request["exchange"]]:
        if KINDS[wait["kind"]].cause == trace.cause:
            totals[wait["_holder"] or ""] += wait["dur"]
    return totals


@pytest.mark.parametrize("name", [*CULPRITS, "lab/neighbour", *exhaustive(WHOLE)])
def test_the_injected_time_is_charged_to_its_cause_and_culprit(name):
    trace, culprit = recorded(name), CULPRITS.get(name.removeprefix("lab/"), "transcode")
    assert len(trace.hit) >= 2
    found = [
        sum(ns for holder, ns in charged(trace, request).items() if culprit in holder)
        >= 0.8 * request["injected_ns"]
        for request in trace.hit
    ]
    assert sum(found) >= 0.9 * len(found)


@pytest.mark.parametrize("name", ["quiet", *CULPRITS])
def test_waits_tile_each_exchange_and_name_no_cause_that_was_not_there(name):
    trace = recorded(name)
    for row in trace.tables.rows("exchanges"):
        cursor = row["ts"]
        for wait in trace.waits[row["exchange"]]:
            assert wait["ts"] == cursor
            cursor += wait["dur"]
            if wait["kind"] in ("throttled", "disk", "queueing", "lock") and wait["dur"] > 2 * MS:
                assert KINDS[wait["kind"]].cause == trace.cause
        assert cursor == row["ts"] + (row["dur"] or 0)


@pytest.mark.parametrize(
    "name", ["quiet", *CULPRITS, *(f"lab/{name}" for name in OTHERS), *exhaustive(WHOLE)]
)
def test_the_front_service_comes_first_with_the_root_cause(name):
    trace = recorded(name)
    first = trace.tables.rows("verdicts")[0]
    assert (first["dst_port"], first["cause"]) == (trace.truth["port"], trace.cause)
    assert (CULPRITS | OTHERS)[name.removeprefix("lab/")] in (first["culprit"] or "")


@pytest.mark.parametrize("name", ["quiet", "lab/quiet"])
def test_a_quiet_host_has_no_finding(name):
    assert recorded(name).tables.rows("findings") == []


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("backend", ":80 (nginx) → 172.17.0.5:8000 (gunicorn) → 172.17.0.4:5432 (postgres)."),
        ("throttled", "a quota of about 20.1 ms of CPU time in every 100 ms"),
        ("lock", "The holder was serving GET /refresh/{id}"),
        ("lab/nagle", "The server here is 172.17.0.5:8080 (shop-api)."),
        ("lab/loss", "between eth0 and socket; the kernel says NETFILTER_DROP."),
        ("lab/neighbour", "transcode runs in docker:1f02e2fbd15f"),
    ],
)
def test_the_verdict_says_where_the_cause_lies(name, words):
    assert words in recorded(name).tables.rows("verdicts")[0]["message"]


def test_a_socket_that_closes_drops_nothing():
    """Each request has a connection of its own, whose FIN the kernel frees as QUEUE_PURGE."""
    assert "dropped" not in {row["outcome"] for row in recorded("pool").tables.rows("journeys")}


@pytest.mark.parametrize(
    ("name", "culprit", "words"),
    [
        ("lock-go", "GET /refresh/{id} in shop-api", "That is inferred"),
        ("throttled-db", "postgres (podman:", "imply a quota of about 2."),
    ],
)
def test_a_lock_in_go_and_a_backends_small_quota(name, culprit, words):
    first = recorded(name).tables.rows("verdicts")[0]
    assert (first["dst_port"], first["cause"]) == (80, recorded(name).cause)
    assert first["culprit"].startswith(culprit)
    assert words in first["message"]


@pytest.mark.parametrize(
    ("name", "cause", "culprit"),
    [
        ("blocked-loop", "server", "GET /render/{id}"),
        ("connection-pool", "backend", "172.17.0.4:5432"),
    ],
)
def test_packets_show_what_the_other_requests_queued_behind(name, cause, culprit):
    first = recorded(name).tables.rows("verdicts")[0]
    assert (first["cause"], first["culprit"]) == (cause, culprit)


@pytest.mark.parametrize("name", ["tls-redis", "qdisc", "lab/grpc"])
def test_requests_that_only_overlap_are_no_convoy(name):
    assert "convoy" not in {row["kind"] for row in recorded(name).tables.rows("waits")}


def test_throttling_implies_its_period_and_quota():
    rows = recorded("throttled").tables.rows("_throttles")
    assert {row["period_ns"] for row in rows} == {100 * MS}
    assert rows[0]["quota_ns"] == pytest.approx(20 * MS, rel=0.1)


@pytest.mark.parametrize("name", ["lock", "pool"])
def test_the_holder_is_the_request_that_the_application_logged(name):
    trace = recorded(name)
    parents = {row["exchange"]: row["parent"] for row in trace.tables.rows("exchanges")}
    culprits = {row["exchange"] for row in trace.requests if row["culprit"]}
    waited = Counter()
    for request in trace.hit:
        for wait in trace.waits[request["exchange"]]:
            if wait["reason"] in ("mutex", "pool"):
                waited[parents.get(wait["_holder_exchange"]) in culprits] += wait["dur"]
    assert waited[True] > 0.9 * waited.total()


def right_parents(trace):
    """Tell for each logged call whether the request's child lies in its time, if it has one."""
    exchanges = trace.tables.rows("exchanges")
    for request in trace.requests:
        entry = trace.served[request["id"]]
        callers = [e for e in exchanges if e["parent"] == request["exchange"]]
        for call in callers:
            yield (
                call["src_port"] == entry["peer"] and 0 < entry["start"] - call["ts"] < call["dur"]
            )
            for name, port in ("redis", 6379), ("pg", 5432):
                own = [
                    e for e in exchanges if (e["parent"], e["dst_port"]) == (call["exchange"], port)
                ]
                start, end = entry[name]
                yield any(start < e["ts"] < e["ts"] + e["dur"] < end for e in own) if own else None
        yield from [None] * 3 * (not callers)


@pytest.mark.parametrize("name", ["quiet", "lab/quiet"])
def test_each_call_has_the_right_parent(name):
    found = Counter(right_parents(recorded(name)))
    assert found[True] >= 0.99 * found.total()


@pytest.mark.parametrize(("name", "pcap_only"), [("quiet", True), ("tls-redis", False)])
def test_without_threads_to_go_by_a_doubtful_parent_is_null(name, pcap_only):
    trace = recorded(name, pcap_only)
    found = Counter(right_parents(trace))
    assert found[True] > 0.6 * found.total()
    assert found[False] <= 0.01 * found.total()
    assert "callers_inferred" in {row["code"] for row in trace.tables.rows("diagnostics")}


@pytest.mark.parametrize("name", ["backend", "tls-redis", "throttled", "disk", "lock"])
def test_a_pcap_alone_names_the_backend_and_nothing_inside_a_kernel(name):
    trace, totals = recorded(name, pcap_only=True), Counter()
    for request in trace.hit:
        for wait in trace.waits[request["exchange"]]:
            totals[wait["kind"], wait["_holder"]] += wait["dur"]
    assert not {kind for kind, _ in totals} & {"throttled", "disk", "lock", "thread_runnable"}
    app = f"{trace.truth['victim']['address']}:8000"
    expected = trace.truth["holder"]["address"] if trace.cause == "backend" else app
    assert totals.most_common(1)[0][0] == ("backend", expected)


def test_spans_nest_as_the_calls_do():
    spans = recorded("lab/quiet").tables.rows("spans")
    by_id = {row["span_id"]: row for row in spans}
    for row in spans:
        if row["kind"] == "client" and row["name"] in ("SELECT", "INCRBY"):
            app = by_id[row["parent_id"]]
            front = by_id[by_id[app["parent_id"]]["parent_id"]]
            assert app["name"] == front["name"]
            assert app["name"].startswith("GET /items/")
    assert set(Counter(row["trace_id"] for row in spans).values()) == {8}


def test_a_recording_of_one_process_says_nothing_of_other_threads():
    trace = recorded("one-process")
    own = set(trace.truth["victim"]["pids"])
    others = {row["state"] for row in trace.tables.rows("thread_states") if row["tid"] not in own}
    assert others == {"lost"}


def test_a_recording_of_one_process_shows_that_it_slept_in_its_turn():
    trace = recorded("one-process")
    (request,) = (row for row in trace.requests if row["culprit"])
    call = max(trace.waits[request["exchange"]], key=lambda wait: wait["dur"])["_call"]
    wait = max(trace.waits[call], key=lambda wait: wait["dur"])
    assert (wait["kind"], wait["reason"]) == ("thread_blocked", "inferred")
    assert wait["tid"] == request["app_tid"]
    assert wait["dur"] == pytest.approx(request["injected_ns"], rel=0.05)
