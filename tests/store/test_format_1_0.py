"""Stores that the first release wrote open whole, and give the answers that they gave then."""

import gzip
import json
import shutil

import pyarrow.parquet as pq
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace

import tracekit
from tests.support.command import run_tracekit
from tests.support.environment import RECORDINGS
from tracekit.pipeline.load import load_trace

STORES = ["xen", "http", "lost"]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(RECORDINGS / "stores-1.0.tar.xz", folder)
    return folder


def converted(released, store, output):
    tracekit.load(released / f"{store}.tracekit").write(output)
    return output.read_bytes()


@pytest.mark.parametrize("name", STORES)
def test_every_row_and_column_is_read_and_stored_again(released, name, tmp_path):
    store, copy = released / f"{name}.tracekit", tmp_path / "copy.tracekit"
    manifest = json.loads((store / "manifest.json").read_text())
    assert manifest["format_version"] == "1.0"
    tracekit.load(store).write(copy)
    for path in (store, copy):
        tables = load_trace([path], {}).tables
        for table, row_count in manifest["tables"].items():
            stored = pq.read_table(store / f"{table}.parquet")
            batches = tables.batches(table, stored.column_names)
            rows = [row for batch in batches for row in batch.to_pylist()]
            assert len(rows) == row_count
            assert rows == stored.to_pylist(), table


@pytest.mark.parametrize("case", ["xen.latency", "xen.profile", "http.latency", "lost.profile"])
def test_commands_give_the_released_answers(released, case):
    store, command = case.split(".")
    then = json.loads((released / f"{case}.json").read_text())
    result = run_tracekit(command, released / f"{store}.tracekit", "--format", "json")
    assert then
    assert [{key: row[key] for key in then[0]} for row in json.loads(result.stdout)] == then


def test_the_report_names_the_culprit(released, tmp_path):
    run_tracekit("report", released / "xen.tracekit", "-o", tmp_path / "report.html")
    assert "held by hog" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("store", "shown"), [("xen", "hog"), ("http", "GET /"), ("lost", "Physical CPU")]
)
def test_timelines(released, store, shown, tmp_path):
    perfetto = converted(released, store, tmp_path / "out.pftrace")
    assert any(packet.HasField("track_event") for packet in Trace.FromString(perfetto).packet)
    assert shown.encode() in perfetto
    assert shown in str(json.loads(converted(released, store, tmp_path / "out.json")))


def test_profiles(released, tmp_path):
    folded = converted(released, "xen", tmp_path / "out.folded")
    assert sorted(folded.splitlines()) == sorted(
        (released / "xen.folded").read_bytes().splitlines()
    )
    assert b"xenvif_poll" in gzip.decompress(converted(released, "xen", tmp_path / "out.pb.gz"))


def test_spans(released, tmp_path):
    document = TracesData.FromString(converted(released, "http", tmp_path / "out.otlp"))
    scopes = [scope for resource in document.resource_spans for scope in resource.scope_spans]
    stored = pq.read_table(released / "http.tracekit/spans.parquet")["span_id"].to_pylist()
    assert sorted(span.span_id.hex() for scope in scopes for span in scope.spans) == sorted(stored)
