"""The recording script, run on a server of our own in a network namespace of its own."""

import os
import signal
import subprocess
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tracekit
from tests.support.command import heed_ctrl_c
from tests.support.environment import peer
from tests.support.namespaces import SERVER, lab_in
from tracekit.cli.app import app

REQUESTS = 40


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "record.sh"
    path.write_text(CliRunner().invoke(app, ["record-script"]).stdout)
    return path


@pytest.fixture
def lab(tmp_path):
    for tool in ("perf", "tcpdump", "nsenter"):
        peer(tool)
    with lab_in(tmp_path / "lab") as lab:
        yield lab


def run(script, *options):
    command = ["sh", script, *map(str, options)]
    return subprocess.run(command, cwd=script.parent, capture_output=True, text=True, timeout=60)


def test_shellcheck_finds_nothing(script):
    found = subprocess.run([peer("shellcheck"), script], capture_output=True, text=True)
    assert (found.returncode, found.stdout) == (0, "")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["-t", "1.5"], "-t takes whole seconds"),
        (["-p", "nginx"], "-p takes a process id"),
        (["-p", 2**23], "there is no process"),
        (["10"], "usage:"),
    ],
)
def test_bad_options_are_named(script, options, cause):
    result = run(script, "-n", *options)
    assert result.returncode != 0
    assert cause in result.stderr


def test_a_dry_run_says_what_would_run_and_leaves_nothing(script, lab):
    result = run(script, "-n", "-w", "-p", lab.serve().pid, "-f", "port 9000")
    assert "-w any.pcap port 9000" in result.stdout
    assert "perf record -p" in result.stdout
    assert "whole packets" in result.stdout
    assert not list(script.parent.glob("*.gz"))


def test_ctrl_c_stops_the_tools_and_leaves_an_archive_of_one_machine(script, lab):
    server, archive = lab.serve(), script.with_name("out.tar.gz")
    command = ["sh", script, "-t", "50", "-p", str(server.pid), "-o", archive]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, process_group=0, preexec_fn=heed_ctrl_c
    ) as shell:
        assert any(line.startswith("Recording now") for line in shell.stdout)
        children = Path(f"/proc/{shell.pid}/task/{shell.pid}/children").read_text().split()
        assert all(lab.client("tcp", SERVER, REQUESTS, 1000))
        os.killpg(shell.pid, signal.SIGINT)
        assert shell.wait(timeout=30) == 0
    assert len(children) >= 2
    assert not any(Path("/proc", child).exists() for child in children)

    with tarfile.open(archive) as saved:
        names = {Path(member.name).name for member in saved if member.isfile()}
    assert names == {"any.pcap", "perf.data", "kallsyms"}
    trace = tracekit.load(archive)
    found = trace.sql(
        """select (select count(distinct machine) from sources) as machines,
                  (select count(*) from exchanges where dur is not null) as exchanges,
                  (select max(cap_len) from packets) as kept,
                  (select count(*) from thread_states where pid = $pid) > 0 as has_states""",
        {"pid": server.pid},
    )
    assert found.to_pylist() == [
        {"machines": 1, "exchanges": REQUESTS, "kept": 100, "has_states": True}
    ]
