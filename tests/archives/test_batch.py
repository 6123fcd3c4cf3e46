"""Converting an archive: which jobs there are, what they write, and what a second run does."""

import gzip
import os
import shutil
import signal
import subprocess

import pytest

import tracekit
from tests.archives.support import (
    TROUBLE,
    contents,
    has_ended,
    index_of,
    pcap_of,
    rows_of,
    statuses,
    wait_for,
    waiting_worker,
    with_plugins,
)
from tests.support.command import TRACEKIT, run_tracekit
from tests.support.environment import shared
from tests.support.internals import patch
from tests.support.samples import lay_out, tar_of, zip_of
from tracekit.batch.index import locked_index
from tracekit.batch.planning import Request, plan
from tracekit.batch.running import preview_batch
from tracekit.batch.workers import Failure, LocalWorkers
from tracekit.errors import TracekitError, UsageError


def jobs_of(archive, **request):
    return {job.record.job: job for job in plan(Request(archive, archive / "out", **request)).jobs}


def due(archive, output, **request):
    records = preview_batch(Request(archive, output, **request)).records
    return {record.job for record in records if record.status == "pending"}


def test_each_good_capture_is_right_and_each_bad_one_explained(tmp_path):
    archive, out = tmp_path / "archive", tmp_path / "out"
    files = {
        "a/ten.pcap": pcap_of(10),
        "a/b/packed": gzip.compress(pcap_of(20)),
        "a/cut.pcap": pcap_of(30)[:-5],
        "a/empty.pcap": b"",
        "a/headless.pcap": bytes(4) + pcap_of(5)[4:],
        "a/notes.txt": b"not a capture",
        "bundle.tgz": gzip.compress(tar_of({"eth0.pcap": pcap_of(40)})),
        "slides.zip": zip_of({"slide.xml": "<a/>"}),
        "nested.tar": tar_of({"mail.zip": zip_of({"eth0.pcap": pcap_of(50)})}),
        "cut.zip": zip_of({"eth0.pcap": pcap_of(50)})[:32],
        "hog/perf.data": "hog/perf.data",
        "hog/kallsyms": "hog/kallsyms",
        "stub/perf.data": b"PERFILE2",
        "xen/xentrace.bin": "dom0/xentrace.bin",
        "xen/xl-info.txt": "dom0/xl-info.txt",
        os.fsdecode(b"caf\xe9.pcap"): pcap_of(7),
    }
    before = contents(lay_out(archive, files))
    result = run_tracekit("batch", archive, "-o", out, "--to", "store,chrome.gz", status=1)
    index = index_of(out)
    assert {job: (row["status"], row["records"]) for job, row in index.items()} == {
        "a/ten.pcap": ("done", 10),
        "a/b/packed": ("done", 20),
        "a/cut.pcap": ("warned", 29),
        "a/empty.pcap": ("failed", None),
        "a/headless.pcap": ("failed", None),
        "a/notes.txt": ("ignored", None),
        "bundle.tgz": ("done", 40),
        "nested.tar": ("done", 50),
        "cut.zip": ("failed", None),
        "slides.zip": ("ignored", None),
        "hog/perf.data": ("done", 850),
        "stub/perf.data": ("failed", None),
        "xen/xentrace.bin": ("done", 32_631),
        "caf\\xe9.pcap": ("done", 7),
    }
    assert "it is empty" in index["a/empty.pcap"]["error"]
    assert "starts with 00 00 00 00" in index["a/headless.pcap"]["error"]
    for job, row in index.items():
        assert (f"error: {job}: {row['error']}" in result.stderr) == (row["status"] == "failed")
        assert bool(row["warnings"]) == (row["status"] == "warned")
        assert bool(row["outputs"]) == (row["records"] is not None)
        assert all((out / path).exists() for path in row["outputs"])
    assert index["a/ten.pcap"]["outputs"] == ["a/ten.pcap.tracekit", "a/ten.pcap.json.gz"]
    assert b"traceEvents" in gzip.decompress((out / "a/ten.pcap.json.gz").read_bytes())
    for job, table in (("hog/perf.data", "samples"), ("xen/xentrace.bin", "vcpu_states")):
        alone = tracekit.load([archive / path for path in index[job]["inputs"]]).table(table)
        assert len(index[job]["inputs"]) == 2
        assert tracekit.load(out / f"{job}.tracekit").table(table).equals(alone)
    assert contents(archive) == before


def test_a_second_run_does_only_what_is_new_changed_or_failed(tmp_path):
    names = ("same", "changed", "removed", "lost", "cut", "spoilt", "side/beside")
    files = {f"{name}.pcap": pcap_of(5) for name in names}
    archive = lay_out(tmp_path, files | {"bad.pcap": b"", "side/xl.txt": "dom0/xl-list.txt"})
    out = archive / "out"
    run_tracekit("batch", archive, "-o", out, status=1)
    assert due(archive, out) == {"bad.pcap"}
    everything = {*files, "bad.pcap"}
    assert due(archive, out, options={"start": "1ms"}) == everything
    assert due(archive, out, formats=["store", "perfetto"]) == everything
    with pytest.MonkeyPatch.context() as monkeypatch:
        patch(monkeypatch, batch_version="9.0")
        assert due(archive, out) == everything

    fresh = {"changed.pcap": pcap_of(6), "new.pcap": pcap_of(7), "bad.pcap": pcap_of(8)}
    lay_out(archive, fresh | {"spoilt.pcap": b"", "side/xl.txt": "dom0/xl-info.txt"})
    (archive / "removed.pcap").unlink()
    shutil.rmtree(out / "lost.pcap.tracekit")
    os.truncate(out / "cut.pcap.tracekit/packets.parquet", 100)
    redone = {*fresh, "lost.pcap", "cut.pcap", "spoilt.pcap", "side/beside.pcap"}
    assert due(archive, out) == redone
    untouched = (out / "same.pcap.tracekit").stat().st_ino
    result = run_tracekit("batch", archive, "-o", out, status=1)
    assert "6 converted, 1 up to date, 1 failed, 1 gone from the archive" in result.stderr
    assert (out / "same.pcap.tracekit").stat().st_ino == untouched
    assert index_of(out)["changed.pcap"]["records"] == 6
    assert (out / "removed.pcap.tracekit").exists()
    assert not (out / "spoilt.pcap.tracekit").exists()


def test_killed_halfway_and_rerun_it_ends_with_the_same_outputs(tmp_path):
    environment = with_plugins(tmp_path, TROUBLE)
    # The largest go first, so this one comes up after the three of 11 packets or more.
    files = {f"{count}.pcap": pcap_of(count) for count in (1, 2, 3, 11, 12, 13)}
    files["wait"] = f"trouble wait {tmp_path}".ljust(len(pcap_of(7))).encode()
    archive, out = lay_out(tmp_path / "archive", files), tmp_path / "out"
    arguments = ("batch", archive, "--to", "store,perfetto", "--jobs", "1", "-o")
    command = [*TRACEKIT, *arguments, out]
    with subprocess.Popen(command, env=environment) as batch:
        try:
            worker, _ = waiting_worker(tmp_path)
            wait_for(lambda: (out / ".tracekit-journal").read_text().count("\n") == 3)
        finally:
            batch.kill()
    wait_for(lambda: has_ended(worker))
    assert set(index_of(out)) == set(files)
    lay_out(out, {".tracekit-0123.partial/packets.parquet": b"half"})
    with (out / ".tracekit-journal").open("a") as journal:
        journal.write('{"job": "1.pc')

    (tmp_path / "go").touch()
    assert "4 converted, 3 up to date" in run_tracekit(*arguments, out, env=environment).stderr
    run_tracekit(*arguments, tmp_path / "whole", env=environment)
    assert contents(out) == contents(tmp_path / "whole")


def test_a_crash_an_exception_or_a_timeout_fails_that_job_alone(tmp_path):
    files = {f"{count}.pcap": pcap_of(count) for count in range(1, 5)}
    files |= {name: f"trouble {name} {tmp_path}".ljust(999).encode() for name in ("crash", "raise")}
    archive = lay_out(tmp_path / "archive", files | {"wait": f"trouble wait {tmp_path}".encode()})
    (tmp_path / "temporary").mkdir()
    environment = with_plugins(tmp_path, TROUBLE) | {"TMPDIR": str(tmp_path / "temporary")}
    arguments = ("batch", archive, "-o", tmp_path / "out", "--timeout", "8", "-j", "2")
    errors = {row["job"]: row["error"] for row in rows_of(*arguments, env=environment, status=1)}
    assert "its worker died (Killed)" in errors.pop("crash")
    assert "KeyError: 'no such thing'" in errors.pop("raise")
    assert "stopped after 8 s" in errors.pop("wait")
    assert errors == dict.fromkeys(f"{count}.pcap" for count in range(1, 5))
    assert has_ended(waiting_worker(tmp_path)[0])
    assert not any((tmp_path / "temporary").iterdir())


def test_a_worker_that_dies_while_idle_fails_nothing():
    workers = LocalWorkers(1, 1, None, "spawn")
    try:
        ((_, pid),) = workers.run(os.readlink, ["/proc/self"], None)
        os.kill(int(pid), signal.SIGKILL)
        outcomes = dict(workers.run(int, ["1", "x", "3"], None))
    finally:
        workers.close()
    assert isinstance(outcomes.pop("x"), Failure)
    assert outcomes == {"1": 1, "3": 3}


def test_depth_makes_each_folder_one_trace_and_flags_apply_where_they_match(tmp_path):
    files = {
        "one/web/eth0.pcap": pcap_of(4),
        "one/hog/eth0.pcap": pcap_of(5),
        "two/web/eth0.pcap": pcap_of(6),
        "two/web/lo.pcap": b"",
        "three/hog/eth0.pcap": pcap_of(7),
        "loose.pcap": pcap_of(8),
    }
    archive, out = lay_out(tmp_path / "archive", files), tmp_path / "out"
    arguments = ("batch", archive, "-o", out, "--depth", "1", "--skip=hog", "--skip=xen.*")
    listed = run_tracekit(*arguments, "--dry-run").stdout
    assert "one.tracekit" in listed
    assert not out.exists()
    rows = rows_of(*arguments)
    assert {row["job"]: (row["status"], row["records"]) for row in rows} == {
        "one": ("done", 4),
        "two": ("warned", 6),
        "three": ("ignored", None),
        "loose.pcap": ("done", 8),
    }
    assert "two/web/lo.pcap: it is empty" in index_of(out)["two"]["warnings"][0]
    run_tracekit(*arguments, "--strict", status=1)
    assert [job for job, status in statuses(out).items() if status == "failed"] == ["two"]
    assert list(jobs_of(archive, depth=0)) == ["archive"]
    assert list(jobs_of(archive, options={"only": ["lo*"]})) == ["loose.pcap", "two/web/lo.pcap"]


def test_a_perf_threads_folder_is_one_job(tmp_path):
    (folder,) = [p for p in shared("captures/extras/perf-variants").rglob("data") if p.is_file()]
    shutil.copytree(folder.parent, tmp_path / "day/threads")
    assert list(jobs_of(tmp_path)) == ["day/threads"]


def test_no_two_jobs_share_an_output_and_none_lands_among_the_inputs(tmp_path):
    names = ("a.pcap", "a.cap", "a", "a.tracekit/b", "in/c")
    archive = lay_out(tmp_path / "in", dict.fromkeys(names, pcap_of(1)))
    (archive / "loop").symlink_to(archive)
    outputs = [job.record.outputs[0] for job in jobs_of(archive).values()]
    assert sorted(outputs) == [
        "a.cap.tracekit",
        "a.pcap.tracekit",
        "a.tracekit/b.tracekit",
        "a~.tracekit",
        "in/c.tracekit",
    ]
    for output in (archive, tmp_path):
        with pytest.raises(UsageError, match="a folder of its own"):
            plan(Request(archive, output))


def test_a_folder_takes_one_batch_at_a_time(tmp_path, monkeypatch):
    patch(monkeypatch, batch_lock_seconds=0)
    with locked_index(tmp_path), pytest.raises(TracekitError, match="another batch"):
        locked_index(tmp_path).__enter__()


@pytest.mark.parametrize(
    ("request_fields", "message"),
    [
        ({"options": {"skip": ["pakets"]}}, "matches no source"),
        ({"formats": ["pdf"]}, "no output format pdf"),
        ({"options": {"start": "soon"}}, "--start"),
    ],
)
def test_a_bad_flag_is_refused_before_any_job(tmp_path, request_fields, message):
    with pytest.raises(UsageError, match=message):
        jobs_of(lay_out(tmp_path, {"a": pcap_of(1)}), **request_fields)
