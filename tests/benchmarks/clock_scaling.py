"""Time and memory of clock alignment, at two sizes ten times apart.

    python -m tests.benchmarks.clock_scaling [SECONDS]

A repeated capture fits itself in many places, so the input is simulated: a guest that wakes at
random to answer requests, seen by a xentrace, its own perf.data and a pcap on either side.
"""

import sys
import time
import tracemalloc

import numpy as np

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


def main(seconds=40):
    Solved(simulate(1).recordings)
    print("| Recorded | Rows | CPU time | Peak memory | Worst true error |\n|---|---|---|---|---|")
    for length in (float(seconds), 10 * float(seconds)):
        rows, cpu, peak, error = measure(length)
        costs = f"{cpu:.2f} s | {peak / 1e6:.0f} MB"
        print(f"| {length:g} s | {rows:,} | {costs} | {error / 1e3:.0f} µs |")


if __name__ == "__main__":
    main(*sys.argv[1:])
