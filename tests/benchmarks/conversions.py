"""Time tracekit beside its peers: `make bench`, or `make bench ARGS=--scaling` for 2 GB."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.benchmarks.measuring import TRACEKIT, enlarged, hardware, measure
from tests.support.environment import SAMPLES

PCAP, PERF, XENTRACE = "veth-client.pcap", "perf.data", "xentrace.bin"
FLAGS = {PCAP: [], PERF: [], XENTRACE: ["--all-events"]}


def convert(path, *flags):
    return [TRACEKIT, "convert", path, "-o", "out.pftrace", *flags]


def jobs(folder):
    """Yield a title, our command, what it is compared with, and the highest ratio on target."""
    pcap, perf, xentrace = paths = [enlarged(name, 200, folder) for name in FLAGS]
    alone = [convert(p, *f, "--no-correlate") for p, f in zip(paths, FLAGS.values(), strict=True)]
    yield "pcap → Perfetto", alone[0], "tcpdump -ttnr", ["tcpdump", "-ttnr", pcap], 1 / 2
    yield "perf.data → Perfetto", alone[1], "perf script", ["perf", "script", "-fi", perf], 1 / 5
    dump, summary = (["xenalyze", flag, xentrace] for flag in ("--dump-all", "--summary"))
    yield "xentrace → Perfetto, all events", alone[2], "xenalyze --dump-all", dump, 1 / 5
    yield "xentrace → profile", [TRACEKIT, "profile", xentrace], "xenalyze --summary", summary, 2
    report = ["perf", "report", "--stdio", "-fi", perf]
    yield "perf.data → profile", [TRACEKIT, "profile", perf], "perf report --stdio", report, 1 / 5
    for name, command in zip(("pcap", "perf.data", "xentrace"), alone, strict=True):
        yield f"{name} → Perfetto, correlated", command[:-1], "--no-correlate", command, 3
    imports = [sys.executable, "-c", "import pyarrow.compute, duckdb"]
    yield "the sample → Perfetto", convert(str(SAMPLES)), "importing pyarrow and duckdb", imports, 4


def compare_with_peers(folder, runs, wanted):
    print("| Job | Time | Peak memory | Beside | Its time | Ratio | Target |")
    print("|---|--:|--:|---|--:|--:|---|")
    for title, ours, peer_title, peer, target in jobs(folder):
        if wanted not in title:
            continue
        if not shutil.which(peer[0]):
            print(f"| {title} | | | {peer[0]} is not on PATH | | | |")
            continue
        own, other = measure([ours, peer], folder, runs)
        ratio = own.wall_s / other.wall_s
        print(
            f"| {title} | {own.wall_s:.2f} s | {own.peak_mb:.0f} MB | {peer_title} "
            f"| {other.wall_s:.2f} s | {ratio:.2f} "
            f"| {target:g}, {'met' if ratio <= target else 'missed'} |",
            flush=True,
        )
    (helping,) = measure([[TRACEKIT, "--help"]], folder, 5)
    print(f"\n`tracekit --help` answers in {helping.wall_s:.2f} s.")


def compare_sizes(folder, runs, wanted):
    print("| Input | 200 MB | 2 GB | Ratio | Peak memory at 2 GB |")
    print("|---|--:|--:|--:|--:|")
    for name, flags in FLAGS.items():
        if wanted in name:
            paths = [enlarged(name, megabytes, folder) for megabytes in (200, 2000)]
            small, large = measure([convert(path, *flags) for path in paths], folder, runs)
            Path(paths[1]).unlink()
            print(
                f"| {name} | {small.wall_s:.2f} s | {large.wall_s:.1f} s "
                f"| {large.wall_s / small.wall_s:.1f} | {large.peak_mb:.0f} MB |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="runs of each command")
    parser.add_argument("--only", default="", help="only jobs whose title holds this")
    parser.add_argument("--scaling", action="store_true", help="compare 2 GB with 200 MB")
    arguments = parser.parse_args()
    print(f"Wall time, the median of {arguments.runs} runs, on {hardware()}.\n")
    with tempfile.TemporaryDirectory(prefix="tracekit-bench-") as folder:
        compare = compare_sizes if arguments.scaling else compare_with_peers
        compare(folder, arguments.runs, arguments.only)


if __name__ == "__main__":
    main()
