"""Service clocks, on calls whose true times are known."""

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
