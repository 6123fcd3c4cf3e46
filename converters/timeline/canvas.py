"""What every layer needs: the tables, the tracks, and where each machine's tracks belong."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import pyarrow as pa

from tracekit.columns.arrow import filtered, is_valid
from tracekit.columns.intervals import SECOND
from tracekit.converters.timeline.cases import Case, find_cases
from tracekit.converters.timeline.tracks import TOP, Section, Tracks
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import Tables, unselected
from tracekit.model.topology import Topology
from tracekit.model.writing import Output, WriteOptions
from tracekit.text import EARLIEST_UNIX_NS

UNTIMED = Problem(
    "untimed_rows_not_drawn",
    "warning",
    "{count} rows have no time and are not drawn; `tracekit query` still shows them",
)


class Canvas:
    def __init__(self, tables: Tables, output: Output, options: WriteOptions) -> None:
        self.tables = tables
        self.options = options
        self.report = output.report
        self.tracks = Tracks()
        self.topology = Topology(tables)

        sources = tables.rows("sources")
        self.machine_of: dict[str, str] = {row["source"]: row["machine"] for row in sources}
        self.first_ts: dict[str, int] = {
            row["source"]: row["_first_ts"] for row in sources if row["_first_ts"] is not None
        }
        self.applications = [name for name in self.machine_of if tables.has_rows("_tracks", name)]
        ends = [row["_last_ts"] for row in sources if row["_last_ts"] is not None]
        # From the first record to the last.
        self.span = min(self.first_ts.values(), default=0), max(ends, default=0)
        # A whole second, no later than anything that is drawn.
        self.start = self.span[0] // SECOND * SECOND
        self.is_unix_time = any(
            row["status"] == "reference" and row["ts_at_from"] > EARLIEST_UNIX_NS
            for row in tables.rows("clocks")
        )

    @cached_property
    def packet_sources(self) -> list[str]:
        """List the streams of packets, each under the name of its first file."""
        whole = unselected(self.tables)
        files = (row for row in whole.rows("sources") if whole.has_rows("packets", row["source"]))
        return list(dict.fromkeys(row["stream"] or row["source"] for row in files))

    @cached_property
    def cases(self) -> list[Case]:
        """Packets that were not followed, as with `--no-correlate`, are drawn undiagnosed."""
        tables, streams = self.tables, self.packet_sources
        others = (source for source in self.machine_of if source not in streams)
        if (
            tables.has_rows("connections")
            or tables.has_rows("exchanges")
            or any(tables.has_rows("spans", source) for source in others)
        ):
            return find_cases(tables, tables.rows("verdicts"))
        return []

    def batches(
        self, table: str, columns: Sequence[str], source: str | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Stream `ts` and `columns` of the rows that have a time, and count the others."""
        for batch in self.tables.batches(table, ["ts", *columns], source):
            if untimed := batch["ts"].null_count:
                self.report(UNTIMED, untimed)
                batch = filtered(batch, is_valid(batch["ts"]))
            if len(batch):
                yield batch

    def by_source(self, table: str, columns: Sequence[str]) -> Iterator[tuple[str, pa.RecordBatch]]:
        """Like `batches`, for a decoded table: one source after the other, earliest first.

        Applications' traces are left out, as they have a layer of their own.
        """
        others = (source for source in self.machine_of if source not in self.applications)
        for source in sorted(others, key=lambda name: self.first_ts.get(name, 0)):
            for batch in self.batches(table, columns, source):
                yield source, batch

    def is_hypervisor(self, source: str) -> bool:
        """Tell whether a source's CPUs are the physical ones of a Xen host."""
        return self.topology.hypervisor_of_source.get(source) == "xen"

    def runs_kvm(self, machine: str) -> bool:
        return self.topology.hypervisor_of_host.get(machine) == "kvm"

    def domain_of(self, machine: str) -> tuple[str, int] | None:
        """Return a machine's host and its id there, if it is known to be a domain."""
        known = self.topology.machine(machine)
        return None if known.host is None or known.domain is None else (known.host, known.domain)

    def host_group(self, host: str) -> int:
        kind = "KVM" if self.runs_kvm(host) else "Xen"
        return self.tracks.get(TOP, f"{kind} host {host}", Section.MACHINES)

    def domain_group(self, host: str, domain: int) -> int:
        guest = self.topology.guest(host, domain)
        title = f"{guest.name} (domain {domain})" if guest.is_named else f"Domain {domain}"
        if self.runs_kvm(host):
            title = f"{guest.name} (QEMU {domain})"
        return self.tracks.get(self.host_group(host), title, Section.MACHINES, domain)

    def machine_group(self, machine: str) -> int:
        """Return the group of the machine's domain, if it is known to be one, or else its own."""
        if domain := self.domain_of(machine):
            return self.domain_group(*domain)
        parent = self.host_group(machine) if self.runs_kvm(machine) else TOP
        return self.tracks.get(parent, f"Machine {machine}", Section.MACHINES)

    def group_of(self, name: str) -> int:
        """Return the group of a machine, or of a domain that recorded nothing."""
        known = next((each for each in self.topology.machines if each.name == name), None)
        if known and known.host and known.domain is not None:
            return self.domain_group(known.host, known.domain)
        return self.machine_group(name)

    def source_group(self, source: str) -> int:
        machine = self.machine_of[source]
        return (
            self.host_group(machine) if self.is_hypervisor(source) else self.machine_group(machine)
        )

    def cpu_name(self, source: str, cpu: int) -> str:
        return f"Physical CPU {cpu}" if self.is_hypervisor(source) else f"CPU {cpu}"
