"""Time and accuracy of clock alignment, as captures grow longer and as they grow in number.

    python -m tests.benchmarks.clock_scaling [SECONDS [CAPTURES ...]]

A repeated capture fits itself in many places, so the input is simulated. The long one is a guest
that wakes at random to answer requests, seen by a xentrace, its own perf.data and a pcap on either
side. The many are the shapes of `tests/support/fleets.py`.
"""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import tracekit
from tests.support import fleets
from tests.support.scenes import Solved
from tests.support.simulation import simulate


def measure(seconds):
    """Return the number of rows, CPU seconds, peak bytes and the worst error of any source."""
    host = simulate(seconds)
    started = time.process_time()
    result = Solved(host.recordings)
    cpu = time.process_time() - started
    tracemalloc.start()
    Solved(host.recordings)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    rows = sum(len(table) for recording in host.recordings for table in recording.tables.values())
    errors = [np.abs(host.errors(result, recording)).max() for recording in host.recordings]
    return rows, cpu, peak, max(errors)


def measure_fleet(paths):
    """Return the CPU seconds of `info` and of `convert`, and each piece's true error and bound."""
    with tempfile.TemporaryDirectory() as folder:
        captures, store = Path(folder, "captures"), Path(folder, "all.tracekit")
        fleet = fleets.write_fleet(captures, paths)
        costs = cpu_seconds("info", captures), cpu_seconds("convert", captures, "-o", store)
        return *costs, fleet.errors(tracekit.load(store).table("clocks").to_pylist())


def cpu_seconds(*arguments):
    before = os.times()
    subprocess.run([sys.executable, "-m", "tracekit", *arguments], check=True, capture_output=True)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def main(seconds=40, *counts):
    Solved(simulate(1).recordings)
    print("| Recorded | Rows | CPU time | Peak memory | Worst true error |\n|---|---|---|---|---|")
    for length in (float(seconds), 10 * float(seconds)):
        rows, cpu, peak, error = measure(length)
        costs = f"{cpu:.2f} s | {peak / 1e6:.0f} MB"
        print(f"| {length:g} s | {rows:,} | {costs} | {error / 1e3:.0f} µs |")
    print("\n| Shape | Captures | `info` | `convert` | Worst true error | Largest `error_ns` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, shape in fleets.SHAPES.items():
        for count in map(int, counts or (20, 200, 400)):
            info, convert, errors = measure_fleet(shape(count))
            assert (errors[:, 0] <= errors[:, 1]).all(), "a true error exceeds its bound"
            worst = " | ".join(f"{error / 1e3:,.0f} µs" for error in errors.max(axis=0))
            print(f"| {name} | {count} | {info:.1f} s | {convert:.1f} s | {worst} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
