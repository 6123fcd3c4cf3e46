"""Recordings of a container host, each with one injected cause, and their truth."""

import csv
import json
from collections import defaultdict
from functools import cache, cached_property

from tests.support.environment import shared, unpacked
from tracekit.pipeline.load import load_trace

MS = 10**6
RUNTIMES = ("lock-go", "throttled-db", "blocked-loop", "connection-pool")
_CAUSES = {"none": "healthy", "neighbour": "cpu_contention", "qdisc": "queueing"}
_CAUSES |= {"slow_method": "server"}


class Recorded:
    def __init__(self, folder, options):
        self.folder = folder
        self.truth = json.loads((folder / "truth/truth.json").read_text())
        self.cause = _CAUSES.get(self.truth["cause"], self.truth["cause"])
        self.tables = load_trace([folder / "captures"], options).tables

    @cached_property
    def requests(self):
        """The client's log, each row with the `exchange` that carried it."""
        with (self.folder / "truth/requests.csv").open() as file:
            rows = list(csv.DictReader(file))
        front = [e for e in self.tables.rows("exchanges") if e["dst_port"] == self.truth["port"]]
        for row in rows:
            row |= {name: int(value) for name, value in row.items() if value.isdigit()}
            row["exchange"] = next(
                e["exchange"]
                for e in front
                if e["src_port"] == row["client_port"] and e["ts"] >= row["send_ns"]
            )
        return rows

    @property
    def hit(self):
        return [row for row in self.requests if row["injected_ns"] >= 5 * MS]

    @cached_property
    def waits(self):
        """The rows of `waits` by exchange."""
        found = defaultdict(list)
        for row in self.tables.rows("waits"):
            found[row["exchange"]].append(row)
        return found

    @cached_property
    def served(self):
        """The application's log, by request id."""
        lines = (self.folder / "truth/app.jsonl").read_text().splitlines()
        return {entry["id"]: entry for entry in map(json.loads, lines)}


@cache
def recorded(name, pcap_only=False):
    """`lab/NAME` is a whole recording in `../shared`, and any other name a checked-in part."""
    if name.startswith("lab/"):
        folder = shared(f"labs/linux/{name[4:]}")
    else:
        folder = unpacked("root-causes-runtimes" if name in RUNTIMES else "root-causes") / name
    return Recorded(folder, {"only": ("*.pcap",)} if pcap_only else {})
