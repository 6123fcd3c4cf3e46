"""Span files: the corpus, its other spellings, damage, and the way out to other tools."""

import base64
import functools
import json
import re
import struct
from collections import Counter

import pytest
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import tracekit
from tests.spans.documents import load, zipkin
from tests.spans.reading import problems, warnings
from tests.support.environment import SAMPLES, SHARED, shared, shared_files
from tests.support.internals import patch
from tests.support.perfetto import open_trace
from tracekit.errors import InputError
from tracekit.formats.spans.recognition import format_of

FILES = [
    name.removesuffix(".expected.json") for name in shared_files("corpus/spans/*.expected.json")
]


@functools.cache
def corpus(name):
    return tracekit.load(shared(name))


def contents(trace):
    rows = trace.table("spans").drop_columns(["source", "machine", "raw_ts"]).to_pylist()
    return sorted(json.dumps(row) for row in rows)


@pytest.mark.parametrize("name", FILES)
def test_the_corpus_gives_its_counts(name):
    expected = json.loads(shared(f"{name}.expected.json").read_text())
    spans = corpus(name).table("spans").to_pylist()
    found = {
        "spans": len(spans),
        "traces": len({span["trace_id"] for span in spans}),
        "distinct_span_ids": len({span["span_id"] for span in spans}),
        "spans_without_start": sum(span["ts"] is None for span in spans),
        "spans_without_end": sum(span["dur"] is None for span in spans),
        "min_start_ns": min(span["raw_ts"] for span in spans if span["ts"]),
        "max_end_ns": max(span["raw_ts"] + span["dur"] for span in spans if span["dur"]),
        "spans_by_service": Counter(span["service"] for span in spans),
    }
    assert found == {key: expected[key] for key in found}
    assert not warnings(corpus(name))
    moved = {span["service"] for span in spans if span["ts"] != span["raw_ts"]}
    # In the large file, one server starts after its client has ended.
    skewed = {"zipkin-skew.json": {"serviceb"}, "zipkin-large.json": {"bookie"}}
    assert moved == skewed.get(name.rpartition("/")[2], set())


@pytest.mark.parametrize("suffix", [".otlp", ".otlp.json"])
@pytest.mark.parametrize("name", FILES)
def test_our_otlp_reads_back_the_same(name, suffix, tmp_path):
    corpus(name).write(path := tmp_path / f"out{suffix}")
    assert contents(tracekit.load(path, no_correlate=True)) == contents(corpus(name))


@pytest.mark.parametrize("suffix", [".pftrace", ".json"])
def test_the_importer_gets_every_span_and_arrow(suffix, tmp_path):
    # One trace of all the files, as starting the importer costs far more than loading one.
    trace = tracekit.load(map(shared, FILES), no_correlate=True, skip=["jaeger-api-multi.json"])
    trace.write(path := tmp_path / f"out{suffix}")
    spans = trace.sql(
        "select coalesce(name, 'span'), coalesce(dur, 0) from spans where ts is not null"
    )
    prefix = "debug" if suffix == ".pftrace" else "args"
    with open_trace(path) as processor:
        assert processor.complaints() == {}
        drawn = processor.tuples("select name, dur from slice where category = 'span'")
        arrows = processor.tuples(
            f"""select extract_arg(a.arg_set_id, '{prefix}.service'),
                       extract_arg(b.arg_set_id, '{prefix}.service')
                from flow join slice a on a.id = slice_out join slice b on b.id = slice_in
                where a.category = 'span'"""
        )
        nested = processor.tuples(
            "select name, depth from slice where category = 'span' and name in ('main', 'info')"
        )
    # The JSON importer leaves escapes in names as they are.
    drawn = [(name.replace("\\n", "\n"), dur) for name, dur in drawn]
    assert Counter(drawn) == Counter(zip(*spans.to_pydict().values(), strict=True))
    assert {("mobile_api", "spectre"), ("load-generator", "ride-sharing-app")} <= set(arrows)
    assert all(caller != callee for caller, callee in arrows)
    assert sorted(nested) == [("info", 1), ("main", 0)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("name", ["otlp-lines.jsonl", "jaeger-bare-trace.json", "zipkin-yelp.json"])
def test_encodings_and_piecemeal_reading_change_nothing(name, encoding, tmp_path, monkeypatch):
    name = f"corpus/spans/{name}"
    expected = contents(corpus(name))
    patch(monkeypatch, json_read_bytes=7)
    text = shared(name).read_text().replace("\n", "\r\n")
    assert contents(load(tmp_path, text.encode(encoding), no_correlate=True)) == expected


def test_every_spelling_of_otlp_gives_the_same_spans(tmp_path):
    name = "corpus/spans/otlp-links-events.json"
    text = shared(name).read_text()
    in_base64 = re.sub(
        r'(?<=Id": ")\w+', lambda id_: base64.b64encode(bytes.fromhex(id_[0])).decode(), text
    )
    message = ParseDict(json.loads(in_base64), TracesData())
    wire = message.SerializeToString()
    snake = re.sub(r'"\w+":', lambda key: re.sub("([A-Z])", r"_\1", key[0]).lower(), in_base64)
    old = text.replace("resourceSpans", "batches").replace(
        "scopeSpans", "instrumentationLibrarySpans"
    )
    named = text.replace('"kind": 2', '"kind": "SPAN_KIND_SERVER"')
    named = re.sub(r'"(\d{19})"', r"\1", named.replace('"code": 2', '"code": "STATUS_CODE_ERROR"'))
    texts = snake, old, named, f'{{"result": {text}}}', f"[{text}]"
    for content in wire, struct.pack(">I", len(wire)) + wire, *map(str.encode, texts):
        assert contents(load(tmp_path, content)) == contents(corpus(name))
    corpus(name).write(tmp_path / "ours.otlp")
    ours = TracesData.FromString((tmp_path / "ours.otlp").read_bytes())
    written, given = (
        next(s for g in m.resource_spans[0].scope_spans for s in g.spans if s.span_id[-1] == 2)
        for m in (ours, message)
    )
    for field in "trace_id", "parent_span_id", "kind", "status", "events", "links", "trace_state":
        assert getattr(written, field) == getattr(given, field)


def test_jaegers_references_tags_and_logs_are_kept():
    spans = corpus("corpus/spans/jaeger-bare-trace.json").table("spans").to_pylist()
    by_name = {span["name"]: span for span in spans}
    (failed,) = (span for span in spans if span["status"] == "error")
    assert json.loads(failed["attributes"])["javascript_limit"] == 9223372036854775222
    assert by_name["reference-test"]["parent_id"] == "0000000000000002"
    assert [link["span_id"][-2:] for link in json.loads(by_name["reference-test"]["links"])] == [
        "ff",
        "02",
    ]
    assert json.loads(by_name["test-general-conversion"]["events"]) == [
        {"name": "some-event", "attributes": {}, "offset_ns": 0},
        {"name": "", "attributes": {"x": "y"}, "offset_ns": 0},
    ]


def test_bad_spans_are_counted(tmp_path):
    bad = [zipkin(2, id="xyz"), zipkin(3, timestamp=10**20), zipkin(4, tags=[1]), 7, None, {}]
    odd = [zipkin(5, dur=-5), zipkin(6, name="\ud800", service="\ud800", tags={"n": float("nan")})]
    trace = load(tmp_path, [zipkin(1), *bad, *odd])
    assert trace.table("spans")["name"].to_pylist() == ["s1", "s5", "?"]
    assert problems(trace).items() >= {"spans_malformed": 6, "spans_end_before_start": 1}.items()


def test_damage_loses_only_the_spans_that_it_touches(tmp_path, monkeypatch):
    patch(monkeypatch, json_item_bytes=1000)
    lines = [json.dumps([zipkin(number)]) for number in range(1, 7)]
    lines[1], lines[3] = lines[1][:50], json.dumps([zipkin(4, tags={"long": "x" * 5000})])
    trace = load(tmp_path, "\n".join(lines).encode()[:-20])
    assert trace.table("spans")["name"].to_pylist() == ["s1", "s3", "s5"]
    assert problems(trace) == {"spans_damaged": 2, "spans_item_too_large": 1}


def test_cut_protobuf_keeps_its_whole_resources(tmp_path):
    load(tmp_path, [zipkin(1), zipkin(2, service="b")]).write(tmp_path / "whole.otlp")
    wire = (tmp_path / "whole.otlp").read_bytes()
    trace = load(tmp_path, wire[:-5])
    assert trace.table("spans")["name"].to_pylist() == ["s1"]
    assert problems(trace) == {"spans_damaged": 1}
    with pytest.raises(InputError, match="no span that can be read"):
        load(tmp_path, wire[: len(wire) // 2 - 5])


def test_other_files_are_not_claimed(tmp_path):
    trace = load(
        tmp_path, [zipkin(1, tags={"resourceSpans": "", "operationName": "", "spans": ""})]
    )
    assert trace.table("sources")["format"].to_pylist() == ["zipkin"]
    for name in "a.json", "a.pftrace", "a.tracekit":
        trace.write(tmp_path / name)
    others = [tmp_path / "a.json", tmp_path / "a.pftrace", tmp_path / "a.tracekit/manifest.json"]
    others += [*SAMPLES.glob("*/*"), shared("captures/sample/truth/truth.json")]
    others += SHARED.glob("corpus/*/*.expected.json")
    heads = [path.read_bytes()[:4096] for path in others]
    heads.append(b'{"timestamp": 1, "traceId": "ab", "id": "cd", "duration": 3, "level": "info"}')
    assert not any(map(format_of, heads))
