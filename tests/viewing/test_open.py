"""`tracekit open`. Every run names a UI on the loopback interface, and has no real browser."""

import gzip
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from itertools import takewhile
from urllib.parse import parse_qsl, urlsplit

import pytest

import tracekit
from tests.support.command import TRACEKIT, heed_ctrl_c, run_tracekit
from tests.support.environment import SAMPLES, exhaustive, unpacked
from tests.support.internals import patch
from tests.support.landing import followed, labels_on_screen
from tracekit.model.writing import WriteOptions
from tracekit.pipeline.load import load_trace
from tracekit.pipeline.progress import Progress
from tracekit.viewer import link
from tracekit.viewer.server import origin_of

# Only ever an `Origin` header: nothing connects to it.
UI = "http://127.0.0.1:1"
PCAP = SAMPLES / "dom0/veth-client.pcap.zst"
CHROME_TRACE = b'{"traceEvents": [{"ph": "X", "ts": 1, "dur": 2, "name": "a"}]}'
# One packet, with a time and a sequence.
PERFETTO_TRACE = b"\n\x04\x40\x01\x50\x01"
NO_BROWSER = {
    name: value
    for name, value in os.environ.items()
    if name not in ("DISPLAY", "WAYLAND_DISPLAY", "SSH_CONNECTION")
} | {"BROWSER": "true" if sys.platform == "darwin" else ""}


class Opened:
    def __init__(self, process):
        self.process = process
        self.link = process.stdout.readline().strip()
        assert self.link, process.stderr.read()
        self.parameters = dict(parse_qsl(self.link.partition("#!/?")[2]))
        self.url = urlsplit(self.parameters["url"])

    def ask(self, method="GET", path=None, **headers):
        connection = HTTPConnection("127.0.0.1", self.url.port, timeout=30)
        connection.request(method, path or self.url.path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()

    def finish(self, status=0):
        _, errors = self.process.communicate(timeout=30)
        assert "Traceback" not in errors
        assert self.process.returncode == status, errors
        return errors


@contextmanager
def opened(*arguments, ui=UI, port=0, **environment):
    command = [*TRACEKIT, "open", *map(str, arguments), "--ui", ui, "--port", str(port)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        command, env=NO_BROWSER | environment, preexec_fn=heed_ctrl_c, **pipes
    ) as process:
        try:
            yield Opened(process)
        finally:
            process.kill()


def refused(*arguments, status, port=0, ui=UI):
    arguments = ("open", *arguments, "--ui", ui, "--port", port)
    return run_tracekit(*arguments, status=status, env=NO_BROWSER, timeout=60).stderr


@pytest.fixture
def converted(tmp_path):
    path = tmp_path / "my trace #1.json"
    path.write_bytes(CHROME_TRACE)
    return path


SELECTION_JS = """async () => {
  const {timeline, selection: {selection}, engine} = app.trace;
  const view = timeline.visibleWindow.toTimeSpan();
  const times = [view.start, view.end, selection.ts].map(t => `to_realtime(${t})`);
  const result = await engine.query(`select ${times.join(" || ' ' || ")} as times`);
  return [...result.firstRow({times: 'str'}).times.split(' '), `${selection.dur}`];
}"""
PINNED_JS = "() => app.trace.workspace.pinnedTracks.map(track => track.name)"
VCPU_WAIT = r"web's vCPU waited for pCPU \d, held by hog"
# Each input, the cause that must be painted inside its worst request, and the pinned tracks.
LANDINGS = {
    "xen": (lambda: SAMPLES, VCPU_WAIT, "Physical CPU 1,web CPU 0 stolen"),
    "kvm": (
        lambda: unpacked("kvm") / "kvm-noisy-guest/captures",
        VCPU_WAIT,
        r"Physical CPU \d,web CPU 0 stolen",
    ),
    "containers": (
        lambda: unpacked("root-causes") / "disk/captures",
        r"gunicorn.* waited for the disk vdb.*",
        r"(gunicorn \d+,?)+",
    ),
    "pcap": (
        lambda: unpacked("causes") / "causes/loss.pcap",
        r"packets were lost .* sent again",
        "",
    ),
}


@pytest.mark.parametrize("name", ["xen", "pcap", *exhaustive(["kvm", "containers"])])
def test_the_link_lands_on_the_worst_request_with_its_cause_on_screen(browser, name):
    path, cause, pinned = LANDINGS[name]
    (worst,) = (
        tracekit.load(path())
        .sql("select ts, dur, message from verdicts join exchanges using (exchange) where rank = 1")
        .to_pylist()
    )
    with followed(browser, opened, path()) as (run, page):
        left, right, ts, dur = map(int, page.evaluate(SELECTION_JS))
        labels = labels_on_screen(page)
        assert re.fullmatch(pinned, ",".join(page.evaluate(PINNED_JS)))
        assert page.locator(".pf-modal-dialog, .modal-dialog").count() == 0
        assert "link is now spent" in run.finish()
    assert (ts, dur) == (worst["ts"], worst["dur"])
    assert left <= ts < ts + dur <= right <= left + 5 * dur + 2
    assert any(re.fullmatch(cause, label) for label in labels), labels
    assert any(label.startswith(worst["message"][:80]) for label in labels)


def test_the_link_to_a_span_file_lands_on_its_critical_path(browser, tmp_path):
    def span(trace, number, service, name, start_ms, ms):
        ids = {"traceId": f"{trace:016x}", "id": f"{trace * 10 + number:016x}"}
        ids |= {"parentId": f"{trace * 10 + 1:016x}"} if number > 1 else {}
        times = {"timestamp": (1_700_000_000_000 + trace * 1000 + start_ms) * 1000}
        facts = {"duration": ms * 1000, "name": name, "localEndpoint": {"serviceName": service}}
        return ids | times | facts

    spans = [
        each
        for trace, ms in enumerate([5, 5, 300, 5, 5], 1)
        for each in (
            span(trace, 1, "shop", "checkout", 0, ms + 2),
            span(trace, 2, "stock", "reserve items", 1, ms),
        )
    ]
    (tmp_path / "spans.json").write_text(json.dumps(spans))
    with followed(browser, opened, tmp_path / "spans.json") as (_, page):
        assert int(page.evaluate(SELECTION_JS)[3]) == 302_000_000
        assert {"shop checkout", "stock", "reserve items"} <= set(labels_on_screen(page))


def test_without_requests_the_link_opens_the_host_and_its_guests():
    given = [SAMPLES / "dom0/xentrace.bin.zst"]
    view = link.convert_for_viewing(load_trace(given, {}), given, WriteOptions(), list, Progress())
    view.file.close()
    (command,) = json.loads(view.position["startupCommands"])
    assert command["id"] == "dev.perfetto.ExpandTracksByRegex"
    assert all(re.match(command["args"][0], name) for name in ("Xen host host", "Domain 2"))


def test_a_long_wait_says_what_to_check(converted):
    with opened(converted) as run:
        assert run.ask(Origin="http://127.0.0.1:2")[0] == 403
        said = "".join(takewhile(lambda line: "tracekit convert" not in line, run.process.stderr))
        assert run.ask(Origin=UI)[0] == 200
    for hint in ("Local network access", "Safari", "http://127.0.0.1:2 asked for it"):
        assert hint in said


def test_only_the_ui_gets_only_that_file(converted):
    with opened(converted) as run:
        folder, name = run.url.path.rsplit("/", 1)
        for path in ("/", f"/{name}", f"{folder}/", f"{folder}/../{name}", str(converted.parent)):
            assert run.ask(path=path, Origin=UI)[0] == 404
        for headers in (
            {},
            {"Origin": "null"},
            {"Origin": f"{UI}0"},
            {"Origin": UI, "Host": "127.0.0.1.example.com"},
        ):
            for method in ("GET", "OPTIONS"):
                status, replied, _ = run.ask(method, **headers)
                assert (status, replied["Access-Control-Allow-Origin"]) == (403, None)

        status, replied, _ = run.ask("OPTIONS", Origin=UI)
        assert (status, replied["Access-Control-Allow-Private-Network"]) == (200, "true")
        status, replied, body = run.ask(Origin=UI)
        assert (status, replied["Access-Control-Allow-Origin"], body) == (200, UI, CHROME_TRACE)
        assert f"ssh -N -L {run.url.port}:127.0.0.1:{run.url.port} " in run.finish()
    assert converted.exists()


def test_a_broken_download_can_be_tried_again(tmp_path):
    path = tmp_path / "large.pftrace"
    path.write_bytes(PERFETTO_TRACE * 7_000_000)
    with opened(path) as run:
        with socket.create_connection(("127.0.0.1", run.url.port)) as client:
            request = f"GET {run.url.path} HTTP/1.1\r\nHost: localhost\r\nOrigin: {UI}\r\n\r\n"
            client.sendall(request.encode())
            assert b" 200 " in client.recv(100)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert len(run.ask(Origin=UI)[2]) == 42_000_000
        run.finish()


def test_the_browser_is_given_the_link(converted, tmp_path):
    script = tmp_path / "browser"
    script.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/link\n')
    script.chmod(0o755)
    os.mkfifo(tmp_path / "link")
    with opened(converted, BROWSER=str(script)) as run:
        assert (tmp_path / "link").read_text().strip() == run.link
        run.ask(Origin=UI)
        assert "ssh" not in run.finish()


def test_over_ssh_any_port_is_forwarded_to_the_one_that_the_ui_allows(converted):
    with opened(converted, SSH_CONNECTION="a 1 b 22", BROWSER="true") as run:
        assert run.url.port == 9001
        assert "rpc_port" not in run.parameters
        assert any("ssh -N -L 9001:127.0.0.1:" in line for line in run.process.stderr)


def test_ctrl_c_ends_it_and_no_file_is_left(tmp_path):
    with opened(PCAP, TMPDIR=str(tmp_path)) as run:
        assert list(tmp_path.iterdir()) == []
        run.process.send_signal(signal.SIGINT)
        run.finish(status=130)


def test_a_busy_port_is_reported_before_any_input_is_read():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        assert f"port {port} is in use" in refused("missing.pcap", status=1, port=port)


def test_usage_errors(converted, tmp_path):
    tracekit.load(PCAP).write(ours := tmp_path / "ours.json")
    assert "already converted" in refused(ours, "--slowest", 3, status=2)
    assert "already converted" in refused(PCAP, ours, status=2)
    assert "http://" in refused(converted, status=2, ui="perfetto")


def test_a_trace_too_large_for_a_tab_is_abridged_and_opens_on_the_same_request(
    monkeypatch, tmp_path
):
    def convert():
        trace, notes = load_trace([PCAP], {}), []
        view = link.convert_for_viewing(trace, [PCAP], WriteOptions(), notes.extend, Progress())
        with view.file:
            return len(view.file.read()), view.position, [note.problem.code for note in notes]

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    size, position, notes = convert()
    assert notes == []
    patch(monkeypatch, browser_tab_bytes=size // 2)
    smaller, same_position, notes = convert()
    assert (same_position, notes) == (position, ["trace_abridged"])
    assert smaller <= size // 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.pftrace", PERFETTO_TRACE, True),
        ("a.json.gz", gzip.compress(CHROME_TRACE), True),
        ("a.json", b'[{"name": "a", "ph": "X", "ts": 1}]', True),
        ("late.json", b'{"metadata": "%s", %s' % (b"x" * 9000, CHROME_TRACE[1:]), True),
        ("spans.json", b'{"resourceSpans": []}', False),
        ("pcapng.pftrace", b"\n\r\r\n", False),
        ("damaged.pftrace.gz", PERFETTO_TRACE, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_converted_traces_are_told_from_captures(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert link.is_converted(tmp_path / name) == expected


def test_origins_are_spelled_as_browsers_do():
    assert origin_of("https://UI.Example.com:443/v52/?a#b") == "https://ui.example.com"
    assert origin_of("http://user@[::1]:8080") == "http://[::1]:8080"
