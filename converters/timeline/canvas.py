"""What every layer needs: the tables, the tracks, and where each machine's tracks belong."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from tracekit.columns.arrow import filtered, is_valid
from tracekit.converters.timeline.tracks import TOP, Section, Tracks
from tracekit.model.diagnostics import Problem
from tracekit.model.tables import Tables
from tracekit.model.writing import Output, WriteOptions
from tracekit.text import EARLIEST_UNIX_NS

UNTIMED = Problem(
    "untimed_rows_not_drawn",
    "warning",
    "{count} rows have no time and are not drawn; `tracekit query` still shows them",
)

_SECOND = 10**9


class Canvas:
    def __init__(self, tables: Tables, output: Output, options: WriteOptions) -> None:
        self.tables = tables
        self.options = options
        self.report = output.report
        self.tracks = Tracks()

        sources = tables.rows("sources")
        self.machine_of: dict[str, str] = {row["source"]: row["machine"] for row in sources}
        self.first_ts: dict[str, int] = {
            row["source"]: row["_first_ts"] for row in sources if row["_first_ts"] is not None
        }
        # A whole second, no later than anything that is drawn.
        self.start = min(self.first_ts.values(), default=0) // _SECOND * _SECOND
        self.is_unix_time = any(
            row["status"] == "reference" and row["ts_at_from"] > EARLIEST_UNIX_NS
            for row in tables.rows("clocks")
        )

        domains = tables.rows("_domains")
        self._hypervisor_sources = {
            row["source"] for row in domains + tables.rows("_physical_cpus")
        }
        self._domains = {(row["machine"], row["domain"]) for row in domains}
        self.domain_of: dict[str, tuple[str, int]] = {
            row["machine"]: (row["host"], row["domain"])
            for row in tables.rows("machines")
            if row["host"] is not None and row["domain"] is not None
        }
        self._domain_names: dict[tuple[str, int], str] = {
            (row["machine"], row["domain"]): row["name"] for row in domains if row["name"]
        } | {domain: machine for machine, domain in self.domain_of.items()}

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
        """Like `batches`, for a decoded table: one source after the other, earliest first."""
        for source in sorted(self.machine_of, key=lambda name: self.first_ts.get(name, 0)):
            for batch in self.batches(table, columns, source):
                yield source, batch

    def is_hypervisor(self, source: str) -> bool:
        """Tell whether a source's CPUs are the physical ones of a Xen host."""
        return source in self._hypervisor_sources

    def domain_name(self, host: str, domain: int) -> str:
        return self._domain_names.get((host, domain), f"d{domain}")

    def domain_index(self, host: str, domain: int) -> int:
        """Count the host's domains from 0, however sparse their ids are."""
        return sum(other[0] == host and other[1] < domain for other in self._domains)

    def host_group(self, host: str) -> int:
        return self.tracks.get(TOP, f"Xen host {host}", Section.MACHINES)

    def domain_group(self, host: str, domain: int) -> int:
        name = self._domain_names.get((host, domain))
        title = f"{name} (domain {domain})" if name else f"Domain {domain}"
        return self.tracks.get(self.host_group(host), title, Section.MACHINES, domain)

    def machine_group(self, machine: str) -> int:
        """Return the group of the machine's domain, if it is known to be one, or else its own."""
        if machine in self.domain_of:
            return self.domain_group(*self.domain_of[machine])
        return self.tracks.get(TOP, f"Machine {machine}", Section.MACHINES)

    def source_group(self, source: str) -> int:
        machine = self.machine_of[source]
        return (
            self.host_group(machine) if self.is_hypervisor(source) else self.machine_group(machine)
        )

    def cpu_name(self, source: str, cpu: int) -> str:
        return f"Physical CPU {cpu}" if self.is_hypervisor(source) else f"CPU {cpu}"
