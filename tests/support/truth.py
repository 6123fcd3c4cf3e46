"""What the capture sets recorded about their own clocks, in `truth/`."""

import csv
import json
from dataclasses import dataclass

import numpy as np

from tests.support.environment import shared

# The truth's own readings are this wide.
TRUTH_NS = 4_000


@dataclass(frozen=True)
class Ruler:
    """A straight line from a clock to the hypervisor's TSC."""

    ns: int
    tsc: float
    cycles_per_ns: float

    def to_tsc(self, times):
        return self.tsc + (np.asarray(times, np.int64) - self.ns) * self.cycles_per_ns


class Truth:
    """The truth of one set, such as `sample` or `extras/noisy-wandering-clock`."""

    def __init__(self, name):
        self.folder = shared(f"captures/{name}/truth")
        self.captures = shared(f"captures/{name}/captures")
        self.facts = json.loads((self.folder / "truth.json").read_text())
        self.tsc_hz = self.facts["tsc_hz"]
        self.wander_ns = self.facts["web_clock_wander_us"] * 1000
        self.xentrace_span = self.facts["xentrace"]["first_tsc"], self.facts["xentrace"]["last_tsc"]

    def domain(self, machine):
        return self.facts["domains"][machine]["domid"]

    def rows(self, path):
        """Read a CSV file of the truth, such as `requests.csv`."""
        with (self.folder / path).open() as file:
            return list(csv.DictReader(file))

    def ruler(self, machine, clock):
        """Fit `realtime` or `monotonic` to the readings at the start and end of the run."""
        rows = self.rows(f"{machine}/clocks.csv")
        origin = int(rows[0][f"{clock}_ns"])
        times = [int(row[f"{clock}_ns"]) - origin for row in rows]
        cycles = [(int(row["tsc_before"]) + int(row["tsc_after"])) / 2 for row in rows]
        slope, start = np.polyfit(times, cycles, 1)
        return Ruler(origin, start, slope)

    def to_tsc(self, source, raw):
        """Return the true TSC of a source's raw times, or None on perf's default clock."""
        machine, _, file = source.partition("/")
        if file.startswith("xentrace"):
            return np.asarray(raw, float)
        if ".pcap" in file:
            return self.ruler(machine, "realtime").to_tsc(raw)
        if self.facts["perf_clock"] == "default":
            return None
        return self.ruler(machine, "monotonic").to_tsc(raw)

    def allowance(self, source):
        """How wrong the truth may be. Guests share the stray of the physical CPUs, seen in web."""
        return TRUTH_NS + (0 if source.startswith("dom0") else self.wander_ns)

    def error_ns(self, source, raw, ts):
        """How much later than the truth `ts` is, on a timeline that is dom0's wall clock."""
        wall = self.ruler("dom0", "realtime")
        return (wall.to_tsc(ts) - self.to_tsc(source, raw)) / wall.cycles_per_ns
