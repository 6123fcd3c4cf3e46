"""Service clocks, on calls whose true times are known."""

from random import Random

import pytest

from tests.spans.documents import CLIENT, SERVER, load, zipkin


def test_a_drifting_service_is_followed(tmp_path):
    spans = []
    for number in range(1, 41):
        start, own = number * 10**7, {"traceId": f"{number:x}"}
        spans.append(zipkin(1, None, start, 1000, **CLIENT, **own))
        spans.append(zipkin(2, 1, start + 100 + 5 * 10**6 + start // 10**4, 800, **SERVER, **own))
    leads = load(tmp_path, spans).sql("select max(ts) - min(ts) from spans group by trace_id")
    assert leads[0].to_pylist() == pytest.approx([100_000] * 40, abs=5000)


def test_a_message_bounds_its_consumer_from_one_side_only(tmp_path):
    sent = zipkin(1, None, 5000, kind="PRODUCER")
    trace = load(tmp_path, [sent, zipkin(2, 1, 0, kind="CONSUMER", service="b")])
    sent_at, received_at = trace.sql("select ts from spans order by name")[0].to_pylist()
    assert 0 <= received_at - sent_at <= 2000
    assert trace.table("clocks")["status"].to_pylist() == ["reference", "one_sided"]


def test_services_that_no_call_ties_are_counted_without_a_warning(tmp_path):
    spans = [zipkin(number, service=name) for number, name in enumerate("abc", 1)]
    notes = load(tmp_path, spans).sql(
        "select severity, count from diagnostics where code = 'clock_unaligned'"
    )
    assert notes.to_pylist() == [{"severity": "info", "count": 2}]


def test_many_services_that_are_all_off_are_placed_so_that_every_call_fits(tmp_path):
    """Three tiers of ten. Each call leaves 200 µs at both ends, and clocks are up to 2 ms off."""
    random, spans = Random(0), []
    wrong = {f"{tier}{pod}": random.randint(-2000, 2000) for tier in "abc" for pod in range(10)}
    for trace in range(1, 301):
        a, b, c = (f"{tier}{random.randrange(10)}" for tier in "abc")
        for depth, (service, kind) in enumerate(
            zip((a, b, b, c), ("CLIENT", "SERVER") * 2, strict=True)
        ):
            start, dur = trace * 10**4 + 200 * depth + wrong[service], 9000 - 400 * depth
            own = {"kind": kind, "service": service, "traceId": f"{trace:x}"}
            spans.append(zipkin(depth + 1, depth or None, start, dur, **own))
    inside = load(tmp_path, spans).sql(
        "select c.ts >= p.ts and c.ts + c.dur <= p.ts + p.dur from spans c "
        "join spans p on c.parent_id = p.span_id and c.trace_id = p.trace_id"
    )
    assert inside[0].to_pylist() == [True] * 900
