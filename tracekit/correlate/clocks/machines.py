"""Which machine each source is from, and which Xen domain each machine is."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import PurePosixPath

from tracekit.errors import UsageError
from tracekit.model import suffixes
from tracekit.model.tables import Tables

DOM0_NAMES = ("dom0", "domain-0")


@dataclass(frozen=True)
class Machine:
    """A row of `machines`."""

    machine: str
    host: str | None = None
    domain: int | None = None
    method: str | None = None


@dataclass(frozen=True)
class Domain:
    """A domain of the xentrace `trace`, and how a machine is known to be it."""

    trace: str
    domain: int
    method: str


class Machines:
    """Starts from folders, flags and names. Evidence may move loose sources, and adds domains."""

    def __init__(self, tables: Tables, given_domains: Mapping[str, int]) -> None:
        sources = tables.rows("sources")
        self.of_source: dict[str, str] = {row["source"]: row["machine"] for row in sources}
        self.loose = {row["source"] for row in sources if row["_loose"]}
        self.hostnames: dict[str, str | None] = {row["source"]: row["_hostname"] for row in sources}
        self._given = given_domains
        self._proven: dict[str, Domain] = {}
        # The names of the domains in each xentrace.
        self.traces: dict[str, dict[int, str | None]] = {}
        for row in tables.rows("_domains"):
            self.traces.setdefault(row["source"], {})[row["domain"]] = row["name"]

    def sources_of(self, machine: str) -> list[str]:
        return [source for source, name in self.of_source.items() if name == machine]

    def regroup(self, share_clock: Mapping[tuple[str, str], bool]) -> None:
        """Part the loose captures of a machine where pairs of them are on different clocks."""
        pairs = {pair: same for pair, same in share_clock.items() if set(pair) <= self.loose}
        groups = {source: [source] for pair in pairs for source in pair}
        for (one, other), same in pairs.items():
            if same and groups[one] is not groups[other]:
                merged = groups[one] + groups[other]
                groups |= dict.fromkeys(merged, merged)
        parted = {
            groups[source][0]: groups[source]
            for one, other in pairs
            if groups[one] is not groups[other] and self.of_source[one] == self.of_source[other]
            for source in (one, other)
        }
        for first, sources in parted.items():
            self.split_off(sources, self.hostnames[first])

    def split_off(self, sources: Sequence[str], name: str | None = None) -> None:
        """Make a new machine of `sources`, named after the first one's file unless told."""
        taken = {machine for source, machine in self.of_source.items() if source not in sources}
        stem = name or suffixes.stem(PurePosixPath(sources[0]).name, suffixes.CAPTURE)
        names = (stem if number == 1 else f"{stem}-{number}" for number in count(1))
        self.move(sources, next(name for name in names if name not in taken))

    def move(self, sources: Iterable[str], machine: str) -> None:
        self.of_source |= dict.fromkeys(sources, machine)

    def prove(self, machine: str, trace: str, domain: int) -> None:
        """Record which domain a machine is. Only dom0 can have recorded the xentrace."""
        if trace in self.loose and domain == 0:
            self.move([trace], machine)
        else:
            self.part_from_trace(machine, trace)
        self._proven[machine] = Domain(trace, domain, "containment")

    def part_from_trace(self, machine: str, trace: str) -> None:
        """Stop taking a machine for dom0 just because a loose xentrace lay beside its files."""
        is_proven = machine in self._proven and self._proven[machine].domain == 0
        if trace in self.loose and self.of_source[trace] == machine and not is_proven:
            self.split_off([trace], self.hostnames[trace] or DOM0_NAMES[0])

    def claims(self, machine: str) -> list[Domain]:
        """List the domains that flags or names say a machine is: at most one for each xentrace."""
        own = [trace for trace in self.traces if self.of_source[trace] == machine]
        if machine in self._given:
            domain = self._given[machine]
            holders = [trace for trace in own or self.traces if domain in self.traces[trace]]
            return [Domain(trace, domain, "flag") for trace in holders]
        if own:
            return [Domain(trace, 0, "xentrace") for trace in own]
        names = self._names_of(machine)
        return [
            Domain(trace, named, "name")
            for trace in self.traces
            if (named := self._domain_named(trace, names)) is not None
        ]

    def domain_of(self, machine: str) -> Domain | None:
        """Claims on several hosts count only once the evidence has chosen among them."""
        claims, proven = self.claims(machine), self._proven.get(machine)
        if proven:
            same = (c for c in claims if (c.trace, c.domain) == (proven.trace, proven.domain))
            return next(same, proven)
        hosts = {self.of_source[claim.trace] for claim in claims}
        return claims[0] if len(hosts) == 1 else None

    def unclaimed(self, trace: str) -> list[int]:
        """List the domains of a xentrace that no machine with other captures is known to be."""
        others = {name for source, name in self.of_source.items() if source not in self.traces}
        host = self.of_source[trace]
        known = filter(None, map(self.domain_of, others))
        taken = {domain.domain for domain in known if self.of_source[domain.trace] == host}
        return sorted(self.traces[trace].keys() - taken)

    def rows(self) -> list[Machine]:
        """Raises `UsageError` for a `--domain` that fits nothing."""
        names = list(dict.fromkeys(self.of_source.values()))
        for machine, domain in self._given.items():
            if machine not in names:
                known = ", ".join(names)
                raise UsageError(f"--domain: there is no machine {machine}; choose from {known}")
            if self.traces and not self.claims(machine):
                ids = ", ".join(map(str, sorted(set().union(*self.traces.values()))))
                raise UsageError(f"--domain {machine}={domain}: the traced domains are {ids}")
        return [self._row(name) for name in names]

    def _row(self, machine: str) -> Machine:
        if found := self.domain_of(machine):
            return Machine(machine, self.of_source[found.trace], found.domain, found.method)
        if machine in self._given:
            return Machine(machine, None, self._given[machine], "flag")
        return Machine(machine)

    def _names_of(self, machine: str) -> list[str]:
        stated = filter(None, (self.hostnames[source] for source in self.sources_of(machine)))
        full = [PurePosixPath(machine).name.lower(), *(name.lower() for name in stated)]
        return full + [name.partition(".")[0] for name in full]

    def _domain_named(self, trace: str, names: Sequence[str]) -> int | None:
        known = {name.lower(): domain for domain, name in self.traces[trace].items() if name}
        if self.sources_of(self.of_source[trace]) == [trace]:
            host = self.hostnames[trace]
            known |= dict.fromkeys([*DOM0_NAMES, *([host.lower()] if host else [])], 0)
        else:
            known = {name: domain for name, domain in known.items() if domain}
        return next((known[name] for name in names if name in known), None)
