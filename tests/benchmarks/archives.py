"""Time and check `batch` and `query --archive`: `python -m tests.benchmarks.archives`."""

import argparse
import filecmp
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.archives.support import index_of, pcap_of
from tests.benchmarks.measuring import TRACEKIT, hardware, measure, run_once
from tests.support.samples import lay_out

GROUP_BY = (
    "select protocol, dst_port, count(*) as n, sum(len)::bigint as bytes from {} group by all"
)


def report(title, measured, target, is_met):
    print(f"| {title} | {measured} | {target}: {'met' if is_met else 'MISSED'} |", flush=True)


def mixed_capture(number):
    """Return a capture's file name, its content, and its status and records in the index."""
    count = 100 + number % 900
    rare = {
        0: ("perf.data", "hog/perf.data", "done", 850),
        1: ("xentrace.bin", "dom0/xentrace.bin", "done", 32_631),
        2: ("cut.pcap", pcap_of(count)[:-9], "warned", count - 1),
        3: ("eth0.pcap.gz", gzip.compress(pcap_of(count)), "done", count),
        4: ("perf.data", "web/perf.data", "done", 6217),
    }
    broken = {
        5: ("empty.pcap", b""),
        30: ("zeros.pcap", bytes(999)),
        55: ("perf.data", b"PERFILE2"),
    }
    if number % 100 in broken:
        return *broken[number % 100], "failed", None
    return rare.get(number % 25) or ("eth0.pcap", pcap_of(count), "done", count)


def lay_out_mixed(archive, size):
    expected = {}
    for number in range(size):
        name, content, *outcome = mixed_capture(number)
        job = f"day-{number // 100}/{number}-{name}".replace("-perf.data", "/perf.data")
        side_files = {f"{Path(job).parent}/xl-info.txt": "dom0/xl-info.txt"}
        lay_out(archive, {job: content} | (side_files if name == "xentrace.bin" else {}))
        expected[job] = tuple(outcome)
    return expected


def timed_batch(archive, output):
    """Some jobs are meant to fail."""
    started = time.perf_counter()
    result = subprocess.run([TRACEKIT, "batch", archive, "-o", output], capture_output=True)
    assert result.returncode == 1, result.stderr
    return time.perf_counter() - started


def kill_halfway(archive, output, size):
    with subprocess.Popen([TRACEKIT, "batch", archive, "-o", output]) as batch:
        while len(list(output.glob("day-*/*.tracekit"))) < size // 2:
            assert batch.poll() is None, "it ended before it could be killed"
            time.sleep(0.2)
        batch.kill()


def check_outputs(output, expected):
    index = index_of(output)
    assert {job: (row["status"], row["records"]) for job, row in index.items()} == expected
    assert all(row["error"] or row["warnings"] or row["status"] == "done" for row in index.values())
    query = "select trace, count(*) as n from packets group by all"
    printed = subprocess.check_output(
        [TRACEKIT, "query", query, "--archive", output, "--format=json"]
    )
    packets = {job: n for job, (_, n) in expected.items() if ".pcap" in job and n}
    assert {row["trace"]: row["n"] for row in json.loads(printed)} == packets


def files_in(folder):
    files = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(str(path) for path in files if path.name != "index.parquet")


def mixed_archive(folder, size):
    archive, whole, resumed = folder / "mixed", folder / "whole", folder / "resumed"
    expected = lay_out_mixed(archive, size)
    first = timed_batch(archive, whole)
    check_outputs(whole, expected)
    report(f"{size:,} mixed captures", f"{first:.1f} s", "each right or explained", True)
    again = statistics.median(timed_batch(archive, whole) for _ in range(3))
    share = again / first
    report("Rerun, nothing changed", f"{again:.2f} s, {share:.1%}", "under 5%", share < 0.05)
    kill_halfway(archive, resumed, size)
    timed_batch(archive, resumed)
    check_outputs(resumed, expected)
    files = files_in(whole)
    same = files_in(resumed) == files == filecmp.cmpfiles(whole, resumed, files, shallow=False)[0]
    report("Killed halfway and rerun", f"{len(files):,} files", "the same bytes", same)


def small_captures(folder, size):
    lay_out(folder / "small", dict.fromkeys(map(str, range(size // 2)), pcap_of(1000)))
    one, two = (
        run_once([TRACEKIT, "batch", "small", "-o", f"with-{jobs}", "-j", jobs], folder).wall_s
        for jobs in "12"
    )
    measured = f"{one:.1f} s and {two:.1f} s, {one / two:.2f}x"
    report(f"{size // 2:,} pcaps, one job and two", measured, "1.7x", one / two >= 1.7)
    ms = 1000 * statistics.median(row["seconds"] for row in index_of(folder / "with-2").values())
    report("1,000 packets to a store, warm", f"{ms:.0f} ms", "100 ms", ms <= 100)


def group_by(folder, size):
    stores, count = folder / "stores", size // 2
    lay_out(folder, {"large.pcap": pcap_of(100_000)})
    run_once([TRACEKIT, "convert", "large.pcap", "-o", "large.tracekit"], folder)
    for number in range(count):
        shutil.copytree(
            folder / "large.tracekit", stores / f"{number}.tracekit", copy_function=os.link
        )
    ours = [TRACEKIT, "query", GROUP_BY.format("packets"), "--archive", stores, "--format", "json"]
    query = GROUP_BY.format(f"'{stores}/*/packets.parquet'")
    alone = [sys.executable, "-c", f"import duckdb; print(duckdb.sql({query!r}).fetchall())"]
    own, peer = measure([ours, alone], folder, runs=3)
    assert sum(row["n"] for row in json.loads(subprocess.check_output(ours))) == count * 100_000
    ratio = own.wall_s / peer.wall_s
    measured = f"{own.wall_s:.2f} s, DuckDB alone {peer.wall_s:.2f} s, {ratio:.2f}x"
    report(f"Group-by, {count:,} stores of 100,000 rows", measured, "under 3x", ratio < 3)


def main():
    parts = {part.__name__: part for part in (mixed_archive, small_captures, group_by)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captures", type=int, default=2000, help="the targets are for 2000")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()
    print(f"{hardware()}\n\n| Job | Measured | Target |\n|---|---|---|")
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory(prefix="tracekit-benchmark-") as folder:
            parts[name](Path(folder), arguments.captures)


if __name__ == "__main__":
    main()
