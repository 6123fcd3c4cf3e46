"""A real Dask scheduler and two workers, on loopback."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.archives.support import (
    TROUBLE,
    contents,
    has_ended,
    index_of,
    pcap_of,
    rows_of,
    wait_for,
    waiting_worker,
    with_plugins,
)
from tests.support.command import TRACEKIT, run_tracekit
from tests.support.environment import package
from tests.support.samples import lay_out
from tracekit.batch.execution import ClusterWorkers
from tracekit.errors import TracekitError

ON_LOOPBACK = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")


@contextmanager
def dask(folder, environment, *arguments):
    command = [sys.executable, "-m", "dask", *map(str, arguments), *ON_LOOPBACK]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def written_address(path):
    with suppress(OSError, ValueError):
        return json.loads(path.read_text())["address"]


@pytest.fixture
def cluster(tmp_path):
    package("distributed")
    home = tmp_path / "cluster"
    environment = with_plugins(home, TROUBLE) | {"TMPDIR": str(home)}
    with ExitStack() as stack:
        described = ("--port", "0", "--scheduler-file", "scheduler.json")
        stack.enter_context(dask(home, environment, "scheduler", *described))
        address = wait_for(lambda: written_address(home / "scheduler.json"))
        for _ in range(2):
            stack.enter_context(dask(home, environment, "worker", address, "--nthreads", "1"))
        import distributed

        with distributed.Client(address) as client:
            client.wait_for_workers(2, timeout=90)
        yield address, environment


def test_a_cluster_gives_the_local_results_even_if_a_worker_is_killed(cluster, tmp_path):
    address, environment = cluster
    here = {"cwd": tmp_path, "env": environment}
    files = {f"day/{count}.pcap": pcap_of(count) for count in range(1, 9)}
    files |= {"empty.pcap": b"", "crash": b"trouble crash"}
    lay_out(tmp_path / "in", files | {"wait": f"trouble wait {tmp_path}".ljust(5000).encode()})
    arguments = ("batch", "in", "--to", "store,perfetto", "-o")

    command = [*TRACEKIT, *arguments, "remote", "--scheduler", address]
    with subprocess.Popen(command, **here) as batch:
        try:
            job_process, dask_worker = waiting_worker(tmp_path)
            assert dask_worker != batch.pid
            os.kill(dask_worker, signal.SIGKILL)
            wait_for(lambda: has_ended(job_process))
        finally:
            (tmp_path / "go").touch()
    assert batch.returncode == 1
    assert len(list(tmp_path.glob("*.pids"))) == 2

    run_tracekit(*arguments, "local", status=1, **here)
    assert contents(tmp_path / "remote") == contents(tmp_path / "local")
    remote, local = (
        [row | {"seconds": None} for row in index_of(tmp_path / name).values()]
        for name in ("remote", "local")
    )
    assert remote == local
    assert [row["job"] for row in remote if row["status"] != "done"] == ["crash", "empty.pcap"]

    each = ("--archive", "remote", "--each", "select count(*) as n from packets")
    rows = rows_of("query", "from each", *each, "--scheduler", address, **here)
    assert [row["n"] for row in rows] == [*range(1, 9), 0]

    (tmp_path / "go").unlink()
    lay_out(tmp_path / "slow", {"wait": f"trouble wait {tmp_path}".encode()})
    slow = ("batch", "slow", "-o", "none", "--scheduler", address, "--timeout", "500ms")
    assert "stopped after 0.5 s" in run_tracekit(*slow, status=1, **here).stderr


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(TracekitError, match="extra `cluster`"):
        ClusterWorkers("never used")
