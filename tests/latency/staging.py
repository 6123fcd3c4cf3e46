"""Hops and states written by hand, alone or over a real capture, run through the real stages.

Times are in µs unless they say otherwise.
"""

from collections import Counter
from functools import cache
from itertools import pairwise

from tests.support.environment import shared
from tests.support.scenes import Written
from tracekit.columns.spool import Spool
from tracekit.correlate.derivations import derivations
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.options import Options
from tracekit.pipeline.load import load_trace
from tracekit.store.memory.derived import DerivedTables

US = 1000
DOMAINS = {"dom0": 0, "web": 1, "hog": 2}
XENTRACE = "dom0/xentrace"
TRAFFIC_TABLES = ("hops", "exchanges", "journeys", "waits", "findings", "_finding_cases")
POINTS = {
    "vif1.0": ("dom0", "vif1.0", "backend"),
    "vif2.0": ("dom0", "vif2.0", "backend"),
    "eth0": ("dom0", "eth0", "device"),
    "web/eth0": ("web", "eth0", "frontend"),
    "web/socket": ("web", None, "socket"),
    "far/eth0": ("far", "eth0", "device"),
    "far/socket": ("far", None, "socket"),
}


@cache
def loaded(name, **options):
    """Load a capture set once. `only` and `skip` take tuples."""
    return load_trace([shared(f"captures/{name}/captures")], options)


def time_by(tables, *columns, exchange=None):
    """Add up `waits` in µs by some columns."""
    totals = Counter()
    for row in tables.rows("waits"):
        if exchange in (None, row["exchange"]):
            totals[tuple(row[name] for name in columns)] += row["dur"] / US
    return dict(totals)


class Stage:
    """A Xen host `dom0` with the guests `web` and `hog`, and the machine `far`, on exact clocks.

    With `over`, everything but the traffic is that real trace's, and times count from `origin` ns.
    """

    def __init__(self, over=None, origin=0, unaligned=(), cpus=(1,)):
        self._base, self._origin = over, origin
        self.rows = {name: [] for name in TRAFFIC_TABLES}
        self.rows["points"] = [
            {"point": point, "machine": machine, "interface": interface, "layer": layer}
            for point, (machine, interface, layer) in POINTS.items()
            if over is None or machine == "dom0"
        ]
        if over is None:
            self._describe_machines(unaligned)
            for cpu in cpus:
                self.add("_physical_cpus", XENTRACE, -1e6, 1e6, cpu=cpu)

    def _describe_machines(self, unaligned):
        pcaps = ["dom0/pcap", "web/pcap", "far/pcap"]
        sources = [XENTRACE, "dom0/perf", "web/perf", "far/perf", *pcaps]
        self.rows["sources"] = [self._origin_of(source) for source in sources]
        self.rows["packets"] = [self._origin_of(source) for source in pcaps]
        self.rows["clocks"] = [
            {"clock": s, "source": s, "_group": int(s in unaligned), "_timebase": 0}
            | {"_errors_to": [0]}
            for s in sources
        ]
        self.rows["machines"] = [
            *({"machine": m, "host": "dom0", "domain": DOMAINS[m]} for m in ("dom0", "web")),
            {"machine": "far"},
        ]
        self.rows["_domains"] = [
            {"domain": domain, "name": name, **self._origin_of(XENTRACE)}
            for name, domain in DOMAINS.items()
        ]

    @staticmethod
    def _origin_of(source):
        return {"source": source, "machine": source.partition("/")[0]}

    def _span(self, start, end):
        dur = None if end is None else round((end - start) * US)
        return {"ts": self._origin + round(start * US), "dur": dur}

    def add(self, table, source, start, end=None, **columns):
        row = self._origin_of(source) | self._span(start, end) | columns
        self.rows.setdefault(table, []).append(row)

    def vcpu(self, machine, *changes, vcpu=0):
        """Each change is a time, a state and a physical CPU. The last is only a time."""
        previous = None
        for (start, state, cpu), (end, *_) in pairwise([*changes[:-1], changes[-1:]]):
            columns = {"domain": DOMAINS[machine], "vcpu": vcpu, "cpu": cpu, "state": state}
            self.add("vcpu_states", XENTRACE, start, end, prev_state=previous, **columns)
            previous = state

    def thread(self, machine, tid, comm, *changes):
        """Likewise. A thread that becomes runnable from sleep is woken on the CPU that it gets."""
        previous = None
        for (start, state, cpu), (end, *_) in pairwise([*changes[:-1], changes[-1:]]):
            columns = {"tid": tid, "comm": comm, "cpu": cpu, "state": state}
            if (previous, state) == ("sleeping", "runnable"):
                columns |= {"waker_tid": 0, "_waker_cpu": cpu}
            self.add("thread_states", f"{machine}/perf", start, end, **columns)
            previous = state

    def mark(self, time, kind, machine, value=None, cpu=1):
        columns = {"kind": kind, "domain": DOMAINS[machine], "vcpu": 0, "cpu": cpu}
        scheduler = None if kind == "slice" else "credit"
        value = value and value * US
        self.add("_scheduler_marks", XENTRACE, time, value=value, scheduler=scheduler, **columns)

    def exchange(self, *stops, dst="192.0.2.10"):
        """Each stop is a point, a time, and perhaps a CPU and a thread. A repeat is the turn."""
        number, kind = len(self.rows["exchanges"]) + 1, "request"
        for hop, (first, last) in enumerate(pairwise(stops)):
            kind = "turn" if first[0] == last[0] else "request" if kind == "request" else "reply"
            row = {"exchange": number, "hop": hop, "kind": kind, "error_ns": 0}
            for end, (point, _, *handler) in (("from", first), ("to", last)):
                row |= {f"{end}_point": point, f"_{end}_machine": POINTS[point][0]}
                row |= dict(zip((f"_{end}_cpu", f"_{end}_tid"), handler, strict=False))
            self.rows["hops"].append(row | self._span(first[1], last[1]))
        self.unanswered(stops[0][1], dst, end=stops[-1][1])

    def unanswered(self, start, dst="192.0.2.10", end=None):
        number = len(self.rows["exchanges"]) + 1
        route = {"protocol": "TCP", "src": "192.0.2.2", "dst": dst, "dst_port": 80}
        points = {"_point": "vif1.0", "_server_point": "vif1.0"}
        self.rows["exchanges"].append(
            {"exchange": number} | self._span(start, end) | route | points
        )
        self.journey(start, _exchange=number)

    def request_to_web(self, sent, received):
        """An exchange that is quick, apart from its way into web."""
        self.exchange(
            ("vif1.0", sent),
            ("web/eth0", received),
            ("web/eth0", received + 20),
            ("vif1.0", received + 40),
        )

    def journey(self, time, **columns):
        row = {"journey": len(self.rows["journeys"]) + 1, "outcome": "delivered"}
        row |= {"retransmission": False, "_first_point": "vif1.0"}
        self.rows["journeys"].append(row | self._span(time, time) | columns)

    def derive(self):
        ours = [
            d
            for d in derivations(Options())
            if {"waits", "findings", "_calls", "_throttles"} & set(d.outputs)
        ]
        return DerivedTables(Written(self.rows, self._base), ours, DiagnosticLog(), Spool())

    def findings(self):
        return {row["code"]: row for row in self.derive().rows("findings")}
