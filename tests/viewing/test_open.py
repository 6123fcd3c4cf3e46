"""`tracekit open`. Every run names a UI on the loopback interface, and has no real browser."""

import gzip
import json
import os
import signal
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager
from http.client import HTTPConnection
from operator import itemgetter
from urllib.parse import parse_qsl, urlsplit

import pytest

import tracekit
from tests.support.command import TRACEKIT, heed_ctrl_c, run_tracekit
from tests.support.environment import SAMPLES
from tests.support.internals import patch
from tests.support.perfetto import DONE_JS, serve_ui, settle
from tracekit.model.writing import WriteOptions
from tracekit.pipeline.load import load_trace
from tracekit.pipeline.progress import Progress
from tracekit.viewer import link
from tracekit.viewer.server import origin_of

# Only ever an `Origin` header: nothing connects to it.
UI = "http://127.0.0.1:1"
PCAP = SAMPLES / "dom0/veth-client.pcap.zst"
CHROME_TRACE = b'{"traceEvents": [{"ph": "X", "ts": 1, "dur": 2, "name": "a"}]}'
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


def test_the_link_shows_the_slowest_exchange_in_the_ui(browser):
    exchanges = tracekit.load(SAMPLES).sql(
        "select ts, dur from exchanges where dur > 0 order by ts"
    )
    first, slowest = exchanges["ts"][0].as_py(), max(exchanges.to_pylist(), key=itemgetter("dur"))
    with serve_ui() as ui, opened(SAMPLES, ui=f"{ui}?testing=1") as run:
        context = browser.new_context(service_workers="block")
        context.set_default_timeout(120_000)
        # With this flag on, the UI also probes our port for a trace processor, and not 9001.
        flags = json.dumps({"cspAllowAnyWebsocketPort": "OVERRIDE_TRUE"})
        context.add_init_script(f"localStorage.perfettoFeatureFlags = {json.dumps(flags)}")
        ours = (ui, f"http://{run.url.netloc}/")
        context.route(lambda url: not url.startswith(ours), lambda route: route.abort())
        page = context.new_page()
        page.goto(run.link)
        page.wait_for_function("() => window.waitForPerfettoIdle")
        page.wait_for_function(DONE_JS, polling=200)
        settle(page)
        left, right, selected, length = page.evaluate(
            """async () => {
              const {timeline, selection: {selection}, engine} = app.trace;
              const view = timeline.visibleWindow.toTimeSpan();
              const times = [view.start, view.end, selection.ts].map(t => `to_realtime(${t})`);
              const result = await engine.query(`select ${times.join(" || ' ' || ")} as times`);
              return [...result.firstRow({times: 'str'}).times.split(' '), `${selection.dur}`];
            }"""
        )
        assert page.locator(".pf-modal-dialog, .modal-dialog").count() == 0
        context.close()
        assert "has the trace" in run.finish()
    assert (int(selected), int(length)) == (slowest["ts"], slowest["dur"])
    assert int(left) <= slowest["ts"] < slowest["ts"] + slowest["dur"] <= int(right)
    assert int(right) - int(left) <= 5 * slowest["dur"] + 2
    # Selecting zooms too, so the parameters that a UI falls back on are checked by themselves.
    ts, start, end = (int(run.parameters[name]) for name in ("ts", "visStart", "visEnd"))
    assert ts - start == min(2 * slowest["dur"], slowest["ts"] - first)
    assert end - ts == 3 * slowest["dur"]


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
    path.write_bytes(b"\n\0" * 20_000_000)
    with opened(path) as run:
        with socket.create_connection(("127.0.0.1", run.url.port)) as client:
            request = f"GET {run.url.path} HTTP/1.1\r\nHost: localhost\r\nOrigin: {UI}\r\n\r\n"
            client.sendall(request.encode())
            assert b" 200 " in client.recv(100)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        assert len(run.ask(Origin=UI)[2]) == 40_000_000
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


def test_a_trace_too_large_for_a_tab_gets_three_choices(monkeypatch, tmp_path):
    def convert(**options):
        trace = load_trace([PCAP], options)
        return link.convert_for_viewing(trace, [PCAP], WriteOptions(), list, Progress())

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    patch(monkeypatch, browser_tab_bytes=10_000)
    with pytest.raises(tracekit.TracekitError, match=r"--slowest.*--start.*trace_processor"):
        convert()
    assert list(tmp_path.iterdir()) == []
    with convert(slowest=1).file as file:
        assert 0 < len(file.read()) <= 10_000


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.pftrace", b"\n\x04", True),
        ("a.json.gz", gzip.compress(CHROME_TRACE), True),
        ("a.json", b'[{"name": "a", "ph": "X"}]', True),
        ("spans.json", b'{"resourceSpans": []}', False),
        ("pcapng.pftrace", b"\n\r\r\n", False),
        ("damaged.pftrace.gz", b"\n\x04", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_converted_traces_are_told_from_captures(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert link.is_converted(tmp_path / name) == expected


def test_origins_are_spelled_as_browsers_do():
    assert origin_of("https://UI.Example.com:443/v52/?a#b") == "https://ui.example.com"
    assert origin_of("http://user@[::1]:8080") == "http://[::1]:8080"
