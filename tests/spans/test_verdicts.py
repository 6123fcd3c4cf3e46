"""Verdicts from span files alone, on traces with a planted cause."""

import pytest

import tracekit
from tests.spans.documents import load, request, traffic
from tests.support.command import run_tracekit
from tests.support.environment import shared, shared_files

REFUSED, TIMEOUT = "dial tcp: connect: connection refused", "context deadline exceeded"


def verdicts(folder, spans):
    return load(folder, spans).table("verdicts").to_pylist()


@pytest.mark.parametrize(
    ("planted", "cause", "culprit", "words"),
    [
        ({"front": 200}, "server", "s1", "its own work, in s1"),
        ({"cart": 200}, "backend", "cart", "100% in GET /cart/{id} of cart"),
        ({"query": 200}, "backend", "db", "it waited for cart, which waited for db"),
        ({"way": 200}, "network", None, "on the way to cart and back"),
        ({"front": 70, "way": 60, "cart": 70}, "unknown", None, "for no one reason"),
        # What every request spends is not what the slow ones lost.
        ({"usual": {"front": 60}, "query": 200}, "backend", "db", "100% in the call SELECT to db"),
    ],
)
def test_the_front_comes_first_with_the_root_cause(tmp_path, planted, cause, culprit, words):
    first, second = verdicts(tmp_path, traffic(**planted))
    assert [first[name] for name in ("dst", "cause", "culprit")] == ["front", cause, culprit]
    assert (first["exchanges"], first["slow"], second["dst"]) == (50, 5, "cart")
    assert first["delay_ns"] == pytest.approx(5 * 200e6, rel=1e-6)
    assert words in first["message"]
    assert "estimated" not in first["message"]


def test_all_slow_alike_lose_their_whole_time(tmp_path):
    first, second = verdicts(tmp_path, traffic(every=1, cart=300))
    assert (first["cause"], first["slow"], first["delay_ns"]) == ("backend", 50, 50 * 304e6)
    assert (second["cause"], second["culprit"]) == ("server", "GET /cart/{id}")


def test_jitter_is_healthy(tmp_path):
    assert [row["cause"] for row in verdicts(tmp_path, traffic(query=7))] == ["healthy"] * 2


@pytest.mark.parametrize(
    ("planted", "expected"),
    [
        ({"error": REFUSED}, ("reset", "db", 5)),
        ({"error": TIMEOUT, "query": 1000}, ("no_reply", "db", 5)),
        ({"error": "duplicate key"}, ("healthy", None, 0)),
    ],
)
def test_failed_calls_count(tmp_path, planted, expected):
    first, _ = verdicts(tmp_path, traffic(**planted))
    assert (first["cause"], first["culprit"], first["unanswered"]) == expected
    assert "5 " in first["message"]


def test_many_requests_are_sampled_and_say_so(tmp_path):
    def planted(number):
        return {"query" if number % 4 else "front": 200 + number % 100} if number % 3 == 0 else {}

    first, _ = verdicts(tmp_path, [s for n in range(1800) for s in request(n, **planted(n))])
    assert (first["cause"], first["culprit"], first["slow"]) == ("backend", "db", 600)
    assert first["share"] == pytest.approx(0.75, abs=0.07)
    assert "estimated from 200 requests, to about ±7 points" in first["message"]


def test_the_screen_the_store_and_the_notebook_say_the_same(tmp_path):
    trace = load(tmp_path, traffic(query=200))
    rows = trace.table("verdicts").to_pylist()
    screen = " ".join(run_tracekit("latency", tmp_path / "spans").stdout.split())
    assert screen.startswith(rows[0]["message"])
    assert "The worst case is `--trace-id " in screen
    assert "GET /cart/{id}" in screen
    trace.write(tmp_path / "spans.tracekit")
    assert tracekit.load(tmp_path / "spans.tracekit").table("verdicts").to_pylist() == rows


def test_every_public_file_gets_well_formed_verdicts():
    for path in shared_files("corpus/spans/*.json*"):
        if not path.endswith(".expected.json"):
            for row in tracekit.load(shared(path)).table("verdicts").to_pylist():
                assert "None" not in row["message"]
                assert row["cause"] in ("healthy", "unknown") or 0.5 < row["share"] <= 1
