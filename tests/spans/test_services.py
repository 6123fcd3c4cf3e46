"""Real services, their own spans, and a capture of their traffic."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

import tracekit
from tests.spans import services
from tests.spans.reading import spans_of, warnings
from tests.support.command import run_tracekit
from tests.support.environment import peer

CALLS_PER_REQUEST = 4
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """Return the capture, and the SDK's spans."""
    tcpdump, folder = peer("tcpdump"), tmp_path_factory.mktemp("services")
    if os.geteuid():
        pytest.skip("needs root to capture on the loopback interface")
    pcap, spans = folder / "lo.pcap", folder / "sdk.otlp"
    with subprocess.Popen(
        [sys.executable, services.__file__, spans], text=True, **PIPES
    ) as running:
        try:
            ports = " or ".join(f"port {port}" for port in json.loads(running.stdout.readline()))
            options = "-i lo -n -U -s 2000 --immediate-mode -Z root --time-stamp-precision=nano -w"
            command = [tcpdump, *options.split(), pcap, f"host 127.0.0.1 and tcp and ({ports})"]
            with subprocess.Popen(command, text=True, **PIPES) as dump:
                try:
                    assert "listening on lo" in dump.stderr.readline()
                    assert running.communicate("go\n", timeout=60)[1] == ""
                    wait_for_replies(pcap, services.REQUESTS * CALLS_PER_REQUEST)
                finally:
                    dump.send_signal(signal.SIGINT)
        finally:
            running.kill()
    return pcap, spans


def wait_for_replies(pcap, count):
    deadline = time.monotonic() + 30
    while pcap.read_bytes().count(b"done") < count and time.monotonic() < deadline:
        time.sleep(0.05)


def sdk_spans(path):
    """Read the SDK's file without tracekit: each span by its id, with its service."""
    return {
        span.span_id.hex(): (service, span)
        for resource in TracesData.FromString(path.read_bytes()).resource_spans
        for service in [resource.resource.attributes[0].value.string_value]
        for scope in resource.scope_spans
        for span in scope.spans
    }


def test_the_rebuilt_tree_is_the_sdks(recorded):
    pcap, path = recorded
    sdk, trace = sdk_spans(path), tracekit.load(pcap)
    # For each client span: its service, the one that it calls, and the call that it serves.
    expected = {}
    for service, span in sdk.values():
        if span.kind == span.SPAN_KIND_SERVER:
            caller, client = sdk[span.parent_span_id.hex()]
            served = sdk.get(client.parent_span_id.hex())
            caller = caller if served else "127.0.0.1"
            expected[client.span_id.hex()] = (
                caller,
                service,
                served and served[1].parent_span_id.hex(),
            )
    servers = spans_of(trace, "server")
    callee = {span["parent_id"]: span["service"] for span in servers}
    call_served = {span["span_id"]: span["parent_id"] for span in servers}
    assert len(expected) == services.REQUESTS * CALLS_PER_REQUEST
    assert expected == {
        span["span_id"]: (
            span["service"],
            callee[span["span_id"]],
            call_served.get(span["parent_id"]),
        )
        for span in spans_of(trace)
    }


@pytest.mark.parametrize("inputs", [slice(0, 1), slice(1, 2), slice(0, 2)])
def test_the_injected_delay_tops_the_critical_path(recorded, inputs):
    trace_id = next(iter(sdk_spans(recorded[1]).values()))[1].trace_id.hex()
    shown = run_tracekit("latency", *recorded[inputs], "--trace-id", trace_id)
    assert "Longest on the critical path: work in cart, GET /cart" in shown.stdout
    assert shown.stderr == ""


def test_spans_in_both_inputs_are_not_doubled_or_moved(recorded):
    trace = tracekit.load(*recorded)
    spans = trace.table("spans").to_pylist()
    assert sorted(span["span_id"] for span in spans) == sorted(sdk_spans(recorded[1]))
    assert all(span["ts"] == span["raw_ts"] for span in spans)
    assert set(Counter(span["exchange"] for span in spans).values()) == {2}
    assert not warnings(trace)


def test_packets_fill_in_for_a_service_that_reports_nothing(recorded, tmp_path):
    document = TracesData.FromString(recorded[1].read_bytes())
    kept = [each for each in document.resource_spans if "cart" not in str(each.resource)]
    Path(tmp_path, "some.otlp").write_bytes(TracesData(resource_spans=kept).SerializeToString())
    query = """select p.service, p.kind, c.service, c.kind, count(*) from spans c
               left join spans p on p.span_id = c.parent_id group by all order by all"""
    patched = tracekit.load(recorded[0], tmp_path / "some.otlp").sql(query)
    assert patched.equals(tracekit.load(recorded[1]).sql(query))


@pytest.mark.parametrize("with_capture", [False, True])
@pytest.mark.parametrize("skew_ns", [-3600 * 10**9, 2 * 10**9])
def test_a_wrong_clock_is_put_right_within_its_error(recorded, tmp_path, skew_ns, with_capture):
    document = TracesData.FromString(recorded[1].read_bytes())
    for resource in document.resource_spans:
        for span in resource.scope_spans[0].spans if "stock" in str(resource.resource) else ():
            span.start_time_unix_nano += skew_ns
            span.end_time_unix_nano += skew_ns
    Path(tmp_path, "skewed.otlp").write_bytes(document.SerializeToString())
    trace = tracekit.load(tmp_path / "skewed.otlp", *recorded[:with_capture])
    (error,) = trace.sql("select error_ns from clocks where clock like '%#stock'")[0].to_pylist()
    sdk = sdk_spans(recorded[1])
    for span in trace.table("spans").to_pylist():
        wrong_by = abs(span["ts"] - sdk[span["span_id"]][1].start_time_unix_nano)
        assert wrong_by <= (error if span["service"] == "stock" else 0)
    assert error < abs(skew_ns) / 2
