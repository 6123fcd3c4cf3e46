"""The command line as a user meets it: results, errors and exit statuses."""

import csv
import filecmp
import gzip
import io
import json
import os
import pty
import resource
import signal
import subprocess
import sys
import time

import pytest

import tracekit
from tests.support.command import TRACEKIT, heed_ctrl_c, run_tracekit
from tests.support.environment import SAMPLES, exhaustive
from tests.support.samples import lay_out, sample_bytes

PCAP = SAMPLES / "web/eth0.pcap.zst"


def test_version():
    assert (
        run_tracekit("--version", own_process=True).stdout == f"tracekit {tracekit.__version__}\n"
    )


def test_help_imports_nothing_heavy():
    result = run_tracekit("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"numpy", "pyarrow", "duckdb", "construct", "rich"}


def test_info_names_every_source_and_table():
    shown = run_tracekit("info", SAMPLES).stdout
    for name in ("dom0/xentrace.bin.zst", "hog/perf.data.zst", "vcpu_states", "dom0/ip-addr.txt"):
        assert name in shown
    rows = json.loads(run_tracekit("info", PCAP, "--format", "json").stdout)
    assert [(row["format"], row["status"]) for row in rows] == [("pcap", "reference")]


@pytest.mark.parametrize(
    ("suffix", "flags"),
    [("json", ["--all-events"]), *exhaustive([("pftrace", []), ("pftrace", ["--all-events"])])],
)
def test_a_store_converts_as_its_captures_do(suffix, flags, tmp_path):
    run_tracekit("convert", SAMPLES, "-o", tmp_path / "a.tracekit")
    outputs = [tmp_path / f"{name}.{suffix}" for name in ("direct", "stored")]
    for source, output in zip((SAMPLES, tmp_path / "a.tracekit"), outputs, strict=True):
        run_tracekit("convert", source, "-o", output, *flags)
    assert filecmp.cmp(*outputs, shallow=False)


def test_the_format_follows_the_suffix_or_the_flag(tmp_path):
    run_tracekit("convert", PCAP, "-o", tmp_path / "a.json.gz")
    piped = run_tracekit("convert", PCAP, "-o", "-", "--to", "chrome").stdout
    assert gzip.decompress((tmp_path / "a.json.gz").read_bytes()).decode() == piped
    assert json.loads(piped)["traceEvents"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "no such file"), (b"", "empty"), (b"GIF89a and so on", "no capture")],
)
def test_a_useless_input_gets_one_line_and_no_output(tmp_path, content, cause):
    if content is not None:
        lay_out(tmp_path, {"in.pcap": content})
    result = run_tracekit("convert", "in.pcap", "-o", "out.pftrace", status=1, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: in.pcap: ")
    assert cause in line
    assert {path.name for path in tmp_path.iterdir()} <= {"in.pcap"}


@pytest.mark.parametrize(
    "flags", [("-o", "a.txt"), ("-o", "a.json", "--start", "5"), ("-o", "a", "--to", "svg"), ()]
)
def test_bad_usage_exits_with_2(tmp_path, flags):
    run_tracekit("convert", PCAP, *flags, status=2, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("output", "to"), [("in/x.pcap", "chrome"), ("link", "chrome"), ("in", "store")]
)
def test_an_output_never_replaces_an_input(tmp_path, output, to):
    lay_out(tmp_path, {"in/x.pcap": "web/eth0.pcap"})
    (tmp_path / "link").symlink_to("in/x.pcap")
    result = run_tracekit("convert", "in", "-o", output, "--to", to, status=1, cwd=tmp_path)
    assert "would replace an input" in result.stderr
    assert (tmp_path / "in/x.pcap").read_bytes() == sample_bytes("web/eth0.pcap")


def test_a_store_replaces_only_a_store(tmp_path):
    lay_out(tmp_path, {"mine.tracekit/thesis": b"years of work"})
    with pytest.raises(tracekit.TracekitError, match="is not a store"):
        tracekit.load(PCAP).write(tmp_path / "mine.tracekit")
    tracekit.load(SAMPLES / "hog").write(tmp_path / "a.tracekit")
    tracekit.load(PCAP).write(tmp_path / "a.tracekit")
    assert not (tmp_path / "a.tracekit/samples.parquet").exists()


def test_strict_turns_a_warning_into_a_failure(tmp_path):
    lay_out(tmp_path, {"cut": sample_bytes("web/eth0.pcap")[:-5]})
    run_tracekit("convert", "cut", "-o", "a.json", "--strict", status=1, cwd=tmp_path)
    assert not (tmp_path / "a.json").exists()
    assert "warning: cut: " in run_tracekit("convert", "cut", "-o", "a.json", cwd=tmp_path).stderr


@pytest.mark.parametrize("name", ["out.pftrace", "out.tracekit"])
def test_a_failed_write_leaves_the_old_output(tmp_path, name):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    lay_out(tmp_path, {"x.pcap": "web/eth0.pcap"})
    tracekit.load(SAMPLES / "hog").write(tmp_path / name)
    before = snapshot(tmp_path)
    result = run_tracekit(
        "convert", "x.pcap", "-o", name, status=1, cwd=tmp_path, preexec_fn=limit_file_size
    )
    assert f"cannot write {name}" in result.stderr
    assert snapshot(tmp_path) == before


# Stops the process at the last moment: all is written, and nothing is in place yet.
SIGNALLED = """
import os, sys
from tracekit.cli import flags, main
number = int(sys.argv.pop())
flags.TraceFlags.warn = lambda *_: os.kill(os.getpid(), number)
main.main()
"""


@pytest.mark.parametrize("name", ["out.pftrace", "out.tracekit"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_old_output(tmp_path, name, number):
    if number == signal.SIGKILL and not hasattr(os, "O_TMPFILE"):
        pytest.skip("needs unnamed files, which only Linux has")
    tracekit.load(SAMPLES / "hog/perf.data.zst").write(tmp_path / name)
    before = snapshot(tmp_path)
    result = subprocess.run(
        [sys.executable, "-c", SIGNALLED, "convert", PCAP, "-o", name, str(int(number))],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        preexec_fn=heed_ctrl_c,
    )
    assert result.returncode in (128 + number, -number)
    assert b"Traceback" not in result.stderr
    assert snapshot(tmp_path) == before


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_hostile_names_stay_text(tmp_path):
    name = '=1+"x",\x1b[31m\n'
    lay_out(tmp_path, {name: "web/eth0.pcap"})

    def printed(row_format):
        query = "select source, 'nan'::double as x from sources"
        return run_tracekit("query", query, tmp_path, "--format", row_format).stdout

    assert json.loads(printed("json"))[0] == {"source": name, "x": None}
    assert list(csv.reader(io.StringIO(printed("csv"))))[1][0] == f"'{name}"
    assert '=1+"x",\\x1b[31m\\n' in printed("table")
    assert "\x1b" not in run_tracekit("info", tmp_path).stdout


def test_a_closed_pipe_is_no_error_message():
    command = [*TRACEKIT, "query", "from range(3000000)", PCAP, "--format", "csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_long_work_shows_progress_in_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [*TRACEKIT, "convert", "-", "-o", tmp_path / "a.json"],
        stdin=subprocess.PIPE,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        os.close(theirs)
        shown = b""
        while b"Looking for captures" not in shown:
            shown += os.read(ours, 4096)
        process.communicate(sample_bytes("web/eth0.pcap"))
    os.close(ours)
    assert process.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_a_long_query(tmp_path, number):
    started = tmp_path / "started.csv"
    endless = "select count(*) from range(1000000000000000) t(n) where hash(n) = 1"
    with subprocess.Popen(
        [*TRACEKIT, "query", f"copy (select 1) to '{started}'; {endless}", PCAP],
        stderr=subprocess.PIPE,
        preexec_fn=heed_ctrl_c,
    ) as process:
        try:
            while not started.exists() and process.poll() is None:
                time.sleep(0.05)
            time.sleep(0.5)
            process.send_signal(number)
            assert process.communicate(timeout=30)[1] == b""
        finally:
            process.kill()
    assert process.returncode == 128 + number


def test_a_table_shows_times_that_python_cannot_hold():
    shown = run_tracekit("query", "select make_timestamp_ns(1001), 'infinity'::date", PCAP).stdout
    assert shown.splitlines()[1].split() == ["1970-01-01", "00:00:00.000001001", "infinity"]


def test_a_narrow_or_closed_stream_is_no_failure(tmp_path):
    narrow = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert run_tracekit("query", "select 'né' as a", PCAP, env=narrow).stdout == "a\nn\\xe9\n"
    run_tracekit("convert", PCAP, "-o", tmp_path / "x.json", preexec_fn=lambda: os.close(2))
    assert json.loads((tmp_path / "x.json").read_text())
