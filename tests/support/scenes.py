"""Real captures, decoded once, then cut, renamed and retimed in memory for the clock solver."""

from dataclasses import asdict, dataclass, replace
from functools import cache

import numpy as np
import pyarrow as pa

from tests.support.environment import shared
from tracekit.columns.arrow import is_in, is_valid, labels, nullable, to_numpy
from tracekit.correlate.clocks.solve import solve_clocks
from tracekit.model.clocks import RelativeErrors, place
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.options import Options
from tracekit.model.tables import BATCH_ROWS
from tracekit.pipeline.load import load_trace
from tracekit.store.memory.layer import Layer, literal_batches

BULK_TABLES = ("packets", "samples", "_net_events", "vcpu_states")
KVM_TABLES = (*BULK_TABLES, "slices", "thread_states", "_vcpu_interrupts")
RAW_COLUMNS = ("raw_ts", "_raw_end")
SERVER = "192.0.2.10"


@dataclass(frozen=True)
class Recording:
    """One capture: its rows of `sources`, `_stated_clocks` and `_domains`, and its bulk tables."""

    row: dict
    clock: dict
    domains: list
    tables: dict

    @property
    def source(self):
        return self.row["source"]

    def times(self):
        """The raw times of its packets, samples or vCPU states, in order."""
        return np.sort(to_numpy(next(iter(self.tables.values()))["raw_ts"]))

    def on(self, machine, source=None, loose=False):
        """Move it to another machine, forgetting its host name."""
        source = source or f"{machine}/{self.source.rpartition('/')[2]}"
        row = {"source": source, "machine": machine, "_hostname": None, "_loose": loose}
        return Recording(
            self.row | row,
            self.clock | {"clock": source, "source": source},
            [domain | {"source": source} for domain in self.domains],
            self.tables,
        )

    def unnamed(self):
        """As if there had been no `xl list`."""
        return replace(self, domains=[domain | {"name": None} for domain in self.domains])

    def stating(self, **facts):
        return replace(self, clock=self.clock | facts)

    def without(self, table):
        return replace(self, tables={k: v for k, v in self.tables.items() if k != table})

    def with_packets(self, **columns):
        """Replace columns of `packets`. None is null."""
        packets = self.tables["packets"]
        for name, values in columns.items():
            column = pa.nulls(len(packets), packets[name].type) if values is None else values
            packets = packets.set_column(packets.column_names.index(name), name, [column])
        return replace(self, tables={"packets": packets})

    def as_interface(self, name):
        return self.with_packets(interface=labels(np.zeros(len(self.times()), int), [name]))

    def where(self, keep):
        """`keep` takes a table and returns a mask."""
        return self._with({name: table.filter(keep(table)) for name, table in self.tables.items()})

    def part(self, start, end):
        """Keep the rows between two quantiles of its times."""
        times = self.times()
        low, high = (times[round(share * (len(times) - 1))] for share in (start, end))
        return self.where(
            lambda t: (to_numpy(t["raw_ts"]) >= low) & (to_numpy(t["raw_ts"]) <= high)
        )

    def retimed(self, warp):
        """`warp` takes raw times and returns new ones."""
        return self._with({name: _retimed(table, warp) for name, table in self.tables.items()})

    def _with(self, tables):
        times = np.concatenate(
            [
                to_numpy(table[name].drop_null())
                for table in tables.values()
                for name in RAW_COLUMNS
                if name in table.column_names
            ]
        )
        span = {"raw_first": int(times.min()), "raw_last": int(times.max())}
        return replace(self, tables=tables, clock=self.clock | span)


def _retimed(table, warp):
    for name in set(RAW_COLUMNS).intersection(table.column_names):
        warped = nullable(warp(to_numpy(table[name])), is_valid(table[name]))
        table = table.set_column(table.column_names.index(name), name, warped)
    return table


def skew(origin, shift_ns, ppm):
    """Make a warp that shifts a clock, and makes it run fast from `origin` on."""
    return lambda raw: raw + shift_ns + np.rint((raw - origin) * ppm * 1e-6).astype(np.int64)


@cache
def recordings(name):
    """Decode a shared set or a folder, and return its recordings by source. Do not change them."""
    folder = shared(f"captures/{name}/captures") if isinstance(name, str) else name
    tables = load_trace([folder], {"no_correlate": True}).tables
    clocks = {row["source"]: row for row in tables.rows("_stated_clocks")}
    return {
        (source := row["source"]): Recording(
            row,
            clocks[source],
            [domain for domain in tables.rows("_domains") if domain["source"] == source],
            {
                t: tables.table(t, source=source)
                for t in (
                    KVM_TABLES if tables.has_rows("_vcpu_interrupts", source) else BULK_TABLES
                )
                if tables.has_rows(t, source)
            },
        )
        for row in tables.rows("sources")
    }


class Written(Layer):
    """Tables given as lists of rows, over those of `base`."""

    def __init__(self, rows, base=None):
        self._rows, self._base = rows, base

    def event_tables(self):
        return []

    def event_schema(self, name):
        raise KeyError(name)

    def scan(self, name, schema, source):
        if name in self._rows or self._base is None:
            return literal_batches(self._rows.get(name, []), schema, source)
        return self._base.scan(name, schema, source)


class Scene(Written):
    """The tables that the solver would get from some recordings."""

    def __init__(self, chosen):
        self._recordings = list(chosen)
        super().__init__(
            {
                "sources": [recording.row for recording in self._recordings],
                "_stated_clocks": [recording.clock for recording in self._recordings],
                "_domains": [row for recording in self._recordings for row in recording.domains],
            }
        )

    def scan(self, name, schema, source):
        yield from super().scan(name, schema, source)
        for recording in self._recordings:
            if name in recording.tables and source in (None, recording.source):
                batches = recording.tables[name].select(schema.names).to_batches(BATCH_ROWS)
                yield from filter(len, batches)


class Solved:
    """Runs the solver on some recordings, with the fields of `Options`."""

    def __init__(self, chosen, **options):
        self.log = DiagnosticLog()
        self.alignment = solve_clocks(Scene(chosen), Options(**options), self.log)
        self.machines = {machine.machine: machine for machine in self.alignment.machines}
        self.relative = RelativeErrors(map(asdict, self.alignment.pieces))

    @staticmethod
    @cache
    def whole(name):
        return Solved(recordings(name).values())

    def pieces(self, source):
        return [piece for piece in self.alignment.pieces if piece.source == source]

    def status(self, source):
        (status,) = {piece.status for piece in self.pieces(source)}
        return status

    def place(self, source, raw):
        return place(np.asarray(raw, np.int64), self.pieces(source))

    def error_at(self, source, raw):
        pieces = self.pieces(source)
        chosen = np.searchsorted([piece.raw_from for piece in pieces[1:]], raw, side="right")
        return np.array([piece.error_ns for piece in pieces])[chosen]

    def warnings(self):
        return {
            (entry.source, entry.problem.code): entry.message
            for entry in self.log
            if entry.problem.severity != "info"
        }


def transit_times(solved, outside, inside):
    """How long each packet took between a capture outside the server and one inside it."""
    seen = []
    for recording in (outside, inside):
        packets = recording.tables["packets"]
        packets = packets.filter(is_in(packets["src"], SERVER) | is_in(packets["dst"], SERVER))
        names = ("ip_id", "src_port", "tcp_seq", "tcp_ack", "_fingerprint")
        keys = zip(
            is_in(packets["src"], SERVER), *(packets[n].to_pylist() for n in names), strict=True
        )
        times = solved.place(recording.source, to_numpy(packets["raw_ts"]))
        seen.append(dict(zip(keys, times, strict=True)))
    inward = {key: seen[1][key] - seen[0][key] for key in seen[0].keys() & seen[1].keys()}
    return np.array([-time if is_reply else time for (is_reply, *_), time in inward.items()])
