"""The machines of a trace by number, and whose states may be laid over whose packets."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, codes_and_names, labels
from tracekit.columns.rows import NONE
from tracekit.model.clocks import RelativeErrors
from tracekit.model.tables import Tables


def translated(column: pa.Array | pa.ChunkedArray, number: Callable[[str], int]) -> Int64s:
    """Turn a text column into numbers, asking once for each name. Null becomes `NONE`."""
    codes, names = codes_and_names(column)
    return lookup(map(number, names))[codes]


def lookup(values: Iterable[int]) -> Int64s:
    """Make an array to index by number, in which `NONE` leads to `NONE`."""
    return np.array([*values, NONE], np.int64)


class Roster:
    """Every domain of a Xen host counts as a machine, even if it recorded nothing."""

    def __init__(self, tables: Tables) -> None:
        machines = tables.rows("machines")
        self.names: list[str] = [row["machine"] for row in machines]
        self._numbers = {name: number for number, name in enumerate(self.names)}
        places = [(self.number(row["host"]), row["domain"]) for row in machines]
        self._of_domain = {place: number for number, place in enumerate(places)}
        for row in tables.rows("_domains"):
            place = self.number(row["machine"]), row["domain"]
            if self._of_domain.setdefault(place, len(places)) == len(places):
                places.append(place)
                self.names.append(row["name"] or f"d{row['domain']}")
        self.host = lookup(NONE if domain is None else host for host, domain in places)
        self.domain = lookup(NONE if domain is None else domain for _, domain in places)

        sources = tables.rows("sources")
        self.sources: list[str] = [row["source"] for row in sources]
        self.machine_of_source = lookup(self.number(row["machine"]) for row in sources)
        # The clock error between a machine's packets and a source, or `NONE` if it is unbounded.
        self.errors = self._errors(tables, sources)

    def number(self, name: str | None) -> int:
        return self._numbers.get(name or "", NONE)

    def of_domain(self, host: int, domain: int) -> int:
        return self._of_domain.get((host, domain), NONE)

    def of_domains(self, hosts: Array, domains: Array) -> Int64s:
        places, rows = np.unique(hosts.astype(np.int64) << 32 | domains, return_inverse=True)
        return lookup(self.of_domain(*divmod(place, 1 << 32)) for place in places.tolist())[rows]

    def column(self, machines: Array) -> pa.Array:
        return labels(machines, self.names)

    def _errors(self, tables: Tables, sources: list[dict[str, Any]]) -> Int64s:
        pieces = tables.rows("clocks")
        relative = RelativeErrors(pieces)
        clocks = [{p["clock"] for p in pieces if p["source"] == name} for name in self.sources]
        has_packets = [tables.has_rows("packets", name) for name in self.sources]
        errors = np.full((len(self.names) + 1, len(sources) + 1), NONE, np.int64)
        for machine in set(self.machine_of_source[:-1].tolist()):
            own = np.flatnonzero(self.machine_of_source[:-1] == machine).tolist()
            # Without a pcap, a machine's packets are timed by its tracepoints.
            timing = [source for source in own if has_packets[source]] or own
            timers = set().union(*(clocks[source] for source in timing))
            for source, others in enumerate(clocks):
                bounds = [relative.between(timer, other) for timer in timers for other in others]
                if bounds and None not in bounds:
                    errors[machine, source] = max(filter(None, bounds), default=0)
        return errors
