"""Time tracekit beside its peers: `make bench`, or `make bench ARGS=--scaling` for 4 GB."""

import argparse
import shutil
import sys
import tempfile
from dataclasses import dataclass

from tests.benchmarks.measuring import TRACEKIT, hardware, made_input, measure
from tests.support.environment import SHARED

PCAP, PERF, XENTRACE = "mixed.pcap", "perf.data", "xentrace.bin"
TRACE_DAT = "trace.dat"
# In a command, this stands for the job's input.
INPUT = "INPUT"
SCALE = 4
START_TITLE, SMALL_PCAP = "a small pcap → Perfetto", SHARED / "labs/wire/verdicts/server.pcap"


@dataclass(frozen=True)
class Job:
    title: str
    input_name: str
    arguments: str
    peer: str
    # The highest ratio of our time to the peer's that is on target.
    target: float | None = None


TO_PERFETTO = "convert INPUT -o out.pftrace"
TCPDUMP, PERF_SCRIPT = "tcpdump -ttnSr INPUT", "perf script -fi INPUT"
XENALYZE, TRACE_CMD = "xenalyze --dump-all INPUT", "trace-cmd report INPUT"
JOBS = (
    Job("pcap → store", PCAP, "convert INPUT -o out.tracekit", TCPDUMP),
    Job("pcap → Perfetto", PCAP, TO_PERFETTO, TCPDUMP, 1),
    Job("pcap → Perfetto, --no-correlate", PCAP, f"{TO_PERFETTO} --no-correlate", TCPDUMP, 1 / 2),
    Job("pcap → latency", PCAP, "latency INPUT", TCPDUMP, 1),
    Job("pcap → report", PCAP, "report INPUT -o out.html", TCPDUMP),
    Job("perf.data → Perfetto", PERF, TO_PERFETTO, PERF_SCRIPT, 1 / 5),
    Job("perf.data → profile", PERF, "profile INPUT", "perf report --stdio -fi INPUT", 1 / 5),
    # No packaged tool imports these two, so gzip gives the scale.
    Job("Chrome JSON → Perfetto", "app.json", TO_PERFETTO, "gzip -c INPUT"),
    Job("Perfetto → Perfetto", "app.pftrace", TO_PERFETTO, "gzip --stdout INPUT"),
    Job("trace.dat → Perfetto", TRACE_DAT, TO_PERFETTO, TRACE_CMD, 1 / 3),
    Job("trace.dat → store", TRACE_DAT, "convert INPUT -o out.tracekit", TRACE_CMD, 1 / 3),
    Job("xentrace → Perfetto", XENTRACE, TO_PERFETTO, XENALYZE),
    Job(
        "xentrace → Perfetto, --all-events",
        XENTRACE,
        f"{TO_PERFETTO} --all-events",
        XENALYZE,
        1 / 5,
    ),
    Job("xentrace → profile", XENTRACE, "profile INPUT", "xenalyze --summary INPUT", 1),
)


def command(words, path):
    return [path if word == INPUT else word for word in words.split()]


def ours(job, path):
    return [TRACEKIT, *command(job.arguments, path)]


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def print_comparison(title, own, peer_title, peer, target):
    ratio = own.wall_s / peer.wall_s
    verdict = f"{target:g}, {'met' if ratio <= target else 'missed'}" if target else ""
    costs = f"{own.wall_s:.2f} s", f"{own.cpu_s:.2f} s", f"{own.peak_mb:.0f} MB"
    print_row(title, *costs, peer_title, f"{peer.wall_s:.2f} s", f"{ratio:.2f}", verdict)


def compare_with_peers(jobs, megabytes, folder, runs):
    """Jobs with one peer run in turn with it, and so share its time."""
    print("| Job | Time | CPU time | Peak memory | Beside | Its time | Ratio | Target |")
    print("|---|--:|--:|--:|---|--:|--:|---|")
    for peer in dict.fromkeys(job.peer for job in jobs):
        group = [job for job in jobs if job.peer == peer]
        program = peer.split()[0]
        if not shutil.which(program):
            for job in group:
                print_row(job.title, "", "", "", f"{program} is not on PATH", "", "", "")
            continue
        path = made_input(group[0].input_name, megabytes, folder)
        commands = [*(ours(job, path) for job in group), command(peer, path)]
        *costs, peer_cost = measure(commands, folder, runs)
        for job, cost in zip(group, costs, strict=True):
            print_comparison(job.title, cost, peer.removesuffix(f" {INPUT}"), peer_cost, job.target)


def time_the_start(folder, runs):
    small = [TRACEKIT, *command(TO_PERFETTO, str(SMALL_PCAP))]
    imports = [sys.executable, "-c", "import pyarrow.compute"]
    own, peer, helping = measure([small, imports, [TRACEKIT, "--help"]], folder, runs)
    print_comparison(START_TITLE, own, "importing pyarrow.compute", peer, 2.2)
    print(f"\n`tracekit --help` answers in {helping.wall_s:.2f} s.")


def compare_sizes(jobs, megabytes, folder, runs):
    sizes = megabytes, SCALE * megabytes
    times, peaks = ([f"{what} at {size:,} MB" for size in sizes] for what in ("Time", "Memory"))
    print_row("Job", *times, "Ratio", *peaks, "Ratio")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for job in jobs:
        paths = [made_input(job.input_name, size, folder) for size in sizes]
        small, large = costs = measure([ours(job, path) for path in paths], folder, runs)
        print_row(
            job.title,
            *(f"{cost.wall_s:.1f} s" for cost in costs),
            f"{large.wall_s / small.wall_s:.1f}",
            *(f"{cost.peak_mb:.0f} MB" for cost in costs),
            f"{large.peak_mb / small.peak_mb:.2f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000, help="megabytes of each input")
    parser.add_argument("--runs", type=int, default=3, help="runs of each command")
    parser.add_argument("--only", default="", help="only jobs whose title holds this")
    parser.add_argument(
        "--scaling", action="store_true", help=f"compare with {SCALE} times the size"
    )
    arguments = parser.parse_args()
    jobs = [job for job in JOBS if arguments.only in job.title]
    with_start = arguments.only in START_TITLE and not arguments.scaling
    if not (jobs or with_start):
        parser.error(f"no job's title holds {arguments.only!r}")
    print(f"Wall time, the median of {arguments.runs} runs, on {hardware()}.")
    print(f"Each input is of {arguments.size:,} MB. Memory is the highest peak.\n")
    with tempfile.TemporaryDirectory(prefix="tracekit-bench-") as folder:
        compare = compare_sizes if arguments.scaling else compare_with_peers
        compare(jobs, arguments.size, folder, arguments.runs)
        if with_start:
            time_the_start(folder, arguments.runs)


if __name__ == "__main__":
    main()
