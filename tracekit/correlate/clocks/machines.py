"""Deciding which machine each source is from, and which domain each machine is.

A source is loose if no folder or flag named its machine. Only those are ever moved.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import PurePosixPath

from tracekit.errors import UsageError
from tracekit.model import suffixes
from tracekit.model.tables import Tables
from tracekit.model.topology import DOM0, is_kvm_capture

_DOM0_NAMES = ("dom0", "domain-0")


@dataclass(frozen=True)
class Machine:
    """A row of `machines`."""

    machine: str
    host: str | None = None
    domain: int | None = None
    method: str | None = None


@dataclass(frozen=True)
class Domain:
    """A Xen domain or KVM guest in its host's `trace`, and how a machine is known to be it."""

    trace: str
    number: int
    method: str

    @property
    def is_dom0(self) -> bool:
        return self.number == DOM0


class Machines:
    """The machines as folders, flags and names give them, and as evidence then corrects them."""

    def __init__(self, tables: Tables, given_domains: Mapping[str, int]) -> None:
        sources = tables.rows("sources")
        self.of_source: dict[str, str] = {row["source"]: row["machine"] for row in sources}
        self.loose = {row["source"] for row in sources if row["_loose"]}
        self.hostnames: dict[str, str | None] = {row["source"]: row["_hostname"] for row in sources}
        self._given = given_domains
        self._proven: dict[str, Domain] = {}
        # The names of the domains in each host's trace.
        self.traces: dict[str, dict[int, str | None]] = {}
        for row in tables.rows("_domains"):
            self.traces.setdefault(row["source"], {})[row["domain"]] = row["name"]
        # A KVM host's trace is its own kernel's, and the host is none of its domains.
        self._xen = [trace for trace in self.traces if not is_kvm_capture(tables, trace)]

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

    def prove(self, machine: str, domain: Domain) -> None:
        """Record which domain a machine is. Only dom0 can have recorded the xentrace."""
        if domain.trace in self.loose and domain.is_dom0:
            self.move([domain.trace], machine)
        else:
            self._part_from_trace(machine, domain.trace)
        self._proven[machine] = domain

    def doubt_dom0(self, source: str, trace: str, is_ambiguous: bool) -> None:
        """Part a source that was not placed from the xentrace beside it, if it may be a guest's."""
        is_named_guest = (self.hostnames[source] or _DOM0_NAMES[0]).lower() not in _DOM0_NAMES
        if self._only_lies_beside(source, trace) and (is_ambiguous or is_named_guest):
            self._part_from_trace(self.of_source[source], trace)

    def may_be(self, source: str, domain: Domain) -> bool:
        """Tell whether what is known so far allows that a source was recorded in a domain."""
        machine, host = self.of_source[source], self.of_source[domain.trace]
        known = self._domain_of(machine)
        if known and known.method == "xentrace" and self._only_lies_beside(source, known.trace):
            return domain.trace == known.trace
        if claims := [known] if known else self.claims(machine):
            return (host, domain.number) in {(self.of_source[c.trace], c.number) for c in claims}
        others = {name for source, name in self.of_source.items() if source not in self.traces}
        taken = filter(None, map(self._domain_of, others))
        return (host, domain.number) not in {(self.of_source[d.trace], d.number) for d in taken}

    def hosts(self) -> set[str]:
        domains = {name: self._domain_of(name) for name in self.of_source.values()}
        return self.kvm_hosts() | {
            name for name, found in domains.items() if found and found.is_dom0
        }

    def kvm_hosts(self) -> set[str]:
        return {self.of_source[trace] for trace in self.traces if trace not in self._xen}

    def claims(self, machine: str) -> list[Domain]:
        """List the domains that flags or names say a machine is: at most one for each trace."""
        own = [trace for trace in self._xen if self.of_source[trace] == machine]
        if machine in self._given:
            domain = self._given[machine]
            holders = [trace for trace in own or self.traces if domain in self.traces[trace]]
            return [Domain(trace, domain, "flag") for trace in holders]
        if own:
            return [Domain(trace, DOM0, "xentrace") for trace in own]
        names = self._names_of(machine)
        return [
            Domain(trace, named, "name")
            for trace in self.traces
            if self.of_source[trace] != machine
            and (named := self._domain_named(trace, names)) is not None
        ]

    def _domain_of(self, machine: str) -> Domain | None:
        """Return a machine's domain. Claims on several hosts wait for evidence to choose."""
        claims, proven = self.claims(machine), self._proven.get(machine)
        if proven:
            same = (c for c in claims if (c.trace, c.number) == (proven.trace, proven.number))
            return next(same, proven)
        hosts = {self.of_source[claim.trace] for claim in claims}
        return claims[0] if len(hosts) == 1 else None

    def rows(self) -> list[Machine]:
        """List the machines. Raise `UsageError` for a `--domain` that fits nothing."""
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
        if found := self._domain_of(machine):
            return Machine(machine, self.of_source[found.trace], found.number, found.method)
        if machine in self._given:
            return Machine(machine, None, self._given[machine], "flag")
        return Machine(machine)

    def _only_lies_beside(self, source: str, trace: str) -> bool:
        """Tell whether only sharing a folder says that a source is from the xentrace's dom0."""
        own, hosts = self.hostnames[source], self.hostnames[trace]
        return {source, trace} <= self.loose and (own is None or own != hosts)

    def _part_from_trace(self, machine: str, trace: str) -> None:
        """Stop taking a machine for dom0 just because a loose xentrace lay beside its files."""
        is_proven = machine in self._proven and self._proven[machine].is_dom0
        is_beside = trace in self.loose and self.of_source[trace] == machine
        if is_beside and trace in self._xen and not is_proven:
            self.split_off([trace], self.hostnames[trace] or _DOM0_NAMES[0])

    def _names_of(self, machine: str) -> list[str]:
        stated = filter(None, (self.hostnames[source] for source in self.sources_of(machine)))
        full = [PurePosixPath(machine).name.lower(), *(name.lower() for name in stated)]
        return full + [name.partition(".")[0] for name in full]

    def _domain_named(self, trace: str, names: Sequence[str]) -> int | None:
        known = {name.lower(): domain for domain, name in self.traces[trace].items() if name}
        if trace in self._xen and self.sources_of(self.of_source[trace]) == [trace]:
            host = self.hostnames[trace]
            known |= dict.fromkeys([*_DOM0_NAMES, *([host.lower()] if host else [])], DOM0)
        else:
            known = {name: domain for name, domain in known.items() if domain != DOM0}
        return next((known[name] for name in names if name in known), None)
