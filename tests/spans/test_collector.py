"""What OpenTelemetry's collector requires of our files, and how it writes its own."""

import json

import pytest
import zstandard

import tracekit
from tests.spans.reading import problems
from tests.support.environment import unpacked

QUERY = "select ts, dur, trace_id, span_id, name, attributes from spans order by all"


def case(name):
    return tracekit.load(unpacked("protocols") / "cases" / name)


def spans_in(path):
    return [
        span
        for line in path.read_bytes().splitlines()
        for resource in json.loads(line)["resourceSpans"]
        for scope in resource["scopeSpans"]
        for span in scope["spans"]
    ]


def test_no_line_is_too_long_for_the_collector(tmp_path):
    case("many.pcap").write(tmp_path / "small.otlp.json")
    large = {"traceId": "1" * 32, "timestamp": 1, "duration": 1, "tags": {"a": "x" * 30_000}}
    (tmp_path / "in.json").write_text(
        json.dumps([{"id": f"{n + 1:x}", "kind": "SERVER"} | large for n in range(99)])
    )
    tracekit.load(tmp_path / "in.json").write(tmp_path / "large.otlp.json")
    for name, count in ("small.otlp.json", 3000), ("large.otlp.json", 99):
        assert len(spans_in(tmp_path / name)) == count
        assert max(map(len, (tmp_path / name).read_bytes().splitlines())) < 1 << 20


def test_an_unanswered_request_ends_where_it_starts_and_says_so(tmp_path, caplog):
    trace = case("unanswered.pcap")
    trace.write(tmp_path / "out.otlp.json")
    spans = spans_in(tmp_path / "out.otlp.json")
    assert all(int(s["endTimeUnixNano"]) >= int(s["startTimeUnixNano"]) > 0 for s in spans)
    marked = [span for span in spans if "tracekit.unfinished" in str(span["attributes"])]
    assert len(marked) == len(trace.sql("from spans where dur is null")) > 0
    assert "have no end" in caplog.text
    assert tracekit.load(tmp_path / "out.otlp.json").sql(QUERY)["dur"] == trace.sql(QUERY)["dur"]


def framed(message):
    frame = zstandard.compress(message)
    return len(frame).to_bytes(4) + frame


@pytest.mark.parametrize("suffix", ["otlp", "otlp.json"])
def test_compressed_messages_read_as_plain_ones(tmp_path, suffix):
    plain = tmp_path / f"plain.{suffix}"
    case("proxy-protocol.pcap").write(plain)
    message = framed(plain.read_bytes())
    damaged = message[:8] + b"\xff" * (len(message) - 8)
    (tmp_path / "packed").write_bytes(damaged + framed(bytes(65 << 20)) + message + message[:20])
    trace = tracekit.load(tmp_path / "packed")
    assert trace.sql(QUERY) == tracekit.load(plain).sql(QUERY)
    assert (problems(trace)["spans_damaged"], problems(trace)["spans_item_too_large"]) == (2, 1)


def test_a_compressed_file_of_the_collector_is_read():
    packed = (unpacked("protocols") / "cases/collector-zstd.json").read_bytes()
    first = zstandard.decompress(packed[4 : 4 + int.from_bytes(packed[:4])])
    name = json.loads(first)["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["name"]
    assert name in case("collector-zstd.json").table("spans")["name"].to_pylist()
