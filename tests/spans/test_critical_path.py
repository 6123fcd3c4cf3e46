"""The critical path and the endpoints, on trees that are small enough to work out by hand."""

import pytest

from tests.spans.documents import CLIENT, SERVER, load, zipkin
from tracekit.analysis.requests.critical_path import critical_path
from tracekit.analysis.requests.endpoints import endpoints
from tracekit.errors import TracekitError

ROOT = zipkin(1, None, 0, 1000)


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        pytest.param(
            [ROOT, zipkin(2, 1, 100, 300), zipkin(3, 1, 150, 500), zipkin(4, 1, 700, 200)],
            "s1 work 150, s3 work 500, s1 work 50, s4 work 200, s1 work 100",
            id="of parallel children, the last to end",
        ),
        pytest.param(
            [ROOT, zipkin(2, 1, 0, 1000, **CLIENT), zipkin(2, 1, 100, 800, shared=True, **SERVER),
             zipkin(3, 2, 200, 700, service="b", **CLIENT)],
            "s2 network 100, s2 work 100, s3 untraced 700, s2 network 100",
            id="a shared id",
        ),
        pytest.param([ROOT, zipkin(2, 1, 500, 5000)], "s1 work 1000", id="a task left running"),
        pytest.param(
            [zipkin(1, None, 0, 1000, **CLIENT), zipkin(2, 1, 300, 5000, **SERVER)],
            "s1 network 300, s2 work 700",
            id="a timeout",
        ),
        pytest.param(
            [ROOT, zipkin(2, 1, 100, None), zipkin(3, 2, 200, 800)],
            "s1 work 200, s3 work 800",
            id="a span without an end",
        ),
        pytest.param(
            [zipkin(1, 9, 0, 100), zipkin(2, 3, 300, 100), zipkin(3, 2, 350, 50)],
            "s1 work 100, None untraced 200, s2 work 50, s3 work 50",
            id="a missing parent and a cycle",
        ),
        pytest.param(
            [zipkin(number + 1, number, 0, 5) for number in range(3000)],
            "s3000 work 5",
            id="deeper than Python's stack",
        ),
    ],
)  # fmt: skip
def test_the_path(tmp_path, spans, expected):
    path = critical_path(load(tmp_path, spans)._tables, "00A1")
    assert ", ".join(f"{s.name} {s.cause} {s.dur // 1000}" for s in path.steps) == expected


@pytest.mark.parametrize(("given", "message"), [("b2", "no trace b2"), ("' or 1", "hex digits")])
def test_a_wrong_id_is_explained(tmp_path, given, message):
    with pytest.raises(TracekitError, match=message):
        critical_path(load(tmp_path, [ROOT])._tables, given)


def test_endpoints_join_paths_that_differ_in_ids(tmp_path):
    spans = []
    for number in range(1, 11):
        own = {"traceId": f"{number:x}", "name": f"GET /v2/{number}/{number:032x}"}
        failure = {"tags": {"error": ""}} if number == 3 else {}
        spans.append(zipkin(1, None, 0, 200 * number, **CLIENT, **own))
        spans.append(zipkin(2, 1, 10, 100 * number, **SERVER, **own, **failure))
    (row,) = endpoints(load(tmp_path, spans)._tables).to_pylist()
    assert list(row.values()) == [
        *("b", "GET /v2/{id}/{id}", 10, 1, 1_000_000, 1_800_000, 2_000_000, 2_000_000),
        *(0.5, None, None, "000000000000000a"),
    ]
