"""A domain can log an event only while one of its vCPUs runs."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from tracekit.correlate.clocks.case import Case, Clock
from tracekit.correlate.clocks.fitting import Fit, follow
from tracekit.correlate.clocks.gaps import ANY_LANE, Events, Gaps, complement
from tracekit.correlate.clocks.links import Floats, Link
from tracekit.correlate.clocks.searching import Standard, Verdict, confirm, search
from tracekit.model.arrays import is_in, is_valid, numbers
from tracekit.model.diagnostics import Problem

DOMAIN_AMBIGUOUS = Problem(
    "domain_ambiguous",
    "warning",
    "its events fit Xen domains {domains} alike; say which with --domain {machine}=ID, or put the "
    "output of `xl list` beside the xentrace",
)

# The vCPUs of one guest can disagree about the time by a little, so a few events may miss.
_STANDARD = Standard(worst_ratio=0.03, lead=4)
_BURST_NS = 20e3
_MOST_EVENTS = 1 << 19
_STOPPED = ("runnable", "blocked", "offline")


@dataclass(frozen=True)
class _Domain:
    """A domain in one xentrace. Its gaps are the times at which each vCPU did not run."""

    trace: Clock
    number: int
    gaps: Gaps


def tie_to_vcpus(case: Case) -> None:
    traces = [c for c in case.clocks_with("vcpu_states") if c.stated.rate_error_ppm is not None]
    loggers = dict.fromkeys([*case.clocks_with("samples"), *case.clocks_with("packets")])
    if not (traces and loggers):
        return
    domains = [domain for trace in traces for domain in _read_domains(case, trace)]
    events = {clock: _read_events(case, clock) for clock in loggers}
    # Named machines go first, and their richest captures: each success narrows the next search.
    waiting = sorted(
        (clock for clock in loggers if len(events[clock])),
        key=lambda clock: (not case.machines.claims(case.machine_of(clock)), -len(events[clock])),
    )
    waiting = [c for c in waiting if not _place(case, c, events[c], domains, may_search=True)]
    for clock in waiting:
        _place(case, clock, events[clock], domains, may_search=False)


def _place(
    case: Case, clock: Clock, events: Events, domains: list[_Domain], may_search: bool
) -> bool:
    """Tie a clock to each xentrace of its host, if its events fit one domain in one way."""
    verdicts = {
        domain: verdict
        for domain in _candidates(case, clock, domains)
        if (verdict := _try(case, clock, events, domain, may_search)).fit
    }
    identities = {(case.machine_of(domain.trace), domain.number) for domain in verdicts}
    if len(identities) > 1:
        _doubt_domain(case, clock, list(verdicts), is_final=not may_search)
        return False
    for domain, verdict in verdicts.items():
        if verdict.rivals:
            _doubt_offset(case, clock, domain, verdict)
        elif verdict.fit:
            fits = follow(_in_lanes(events, domain.gaps), domain.gaps, verdict.fit, 0.1)
            case.links.append(Link.joined([_link(clock, domain, fit) for fit in fits]))
            _settle(case, clock, domain)
    return any(not verdict.rivals for verdict in verdicts.values())


def _candidates(case: Case, clock: Clock, domains: list[_Domain]) -> list[_Domain]:
    machines, machine = case.machines, case.machine_of(clock)
    known = machines.domain_of(machine)
    if known and known.method == "xentrace" and _is_loose_stranger(case, clock, known.trace):
        return [domain for domain in domains if domain.trace.source == known.trace]
    if claims := [known] if known else machines.claims(machine):
        wanted = {(machines.of_source[claim.trace], claim.domain) for claim in claims}
        return [d for d in domains if (case.machine_of(d.trace), d.number) in wanted]
    return [d for d in domains if d.number in machines.unclaimed(d.trace.source)]


def _is_loose_stranger(case: Case, clock: Clock, trace: str) -> bool:
    """Tell whether only lying in one folder says that a capture is from the xentrace's dom0."""
    machines = case.machines
    own, hosts = machines.hostnames[clock.source], machines.hostnames[trace]
    return {clock.source, trace} <= machines.loose and (own is None or own != hosts)


def _try(case: Case, clock: Clock, events: Events, domain: _Domain, may_search: bool) -> Verdict:
    events = _in_lanes(events, domain.gaps)
    if hint := case.hint(clock, domain.trace):
        return Verdict(confirm(events, domain.gaps, hint, _STANDARD))
    if not may_search:
        return Verdict()
    verdict = search(events, domain.gaps, _STANDARD)
    # Many fits, all of them flawed, are what two unrelated periodic schedules give.
    return Verdict() if verdict.fit and verdict.rivals and verdict.fit.misses else verdict


def _in_lanes(events: Events, gaps: Gaps) -> Events:
    return Events(events.times, np.where(gaps.knows(events.lanes), events.lanes, ANY_LANE))


def _settle(case: Case, clock: Clock, domain: _Domain) -> None:
    """Record which domain the clock's machine is. Only dom0 can have recorded the xentrace."""
    machines, trace = case.machines, domain.trace.source
    machine = case.machine_of(clock)
    if trace in machines.loose and domain.number == 0:
        machines.move([trace], machine)
    elif machines.of_source[trace] == machine and domain.number and trace in machines.loose:
        machines.split_off([trace], machines.hostnames[trace] or "dom0")
    machines.prove(machine, trace, domain.number)


def _doubt_domain(case: Case, clock: Clock, domains: list[_Domain], is_final: bool) -> None:
    machine = case.machine_of(clock)
    listed = " and ".join(dict.fromkeys(str(domain.number) for domain in domains))
    details = {"domains": listed, "machine": machine}
    if is_final:
        case.log.report(DOMAIN_AMBIGUOUS, source=clock.source, **details)
    for domain in domains:
        case.doubts[clock.name, domain.trace.name] = DOMAIN_AMBIGUOUS.template.format(**details)


def _doubt_offset(case: Case, clock: Clock, domain: _Domain, verdict: Verdict) -> None:
    lines = [fit.line for fit in (verdict.fit, *verdict.rivals) if fit]
    apart = min(abs(line.at(lines[0].pivot) - lines[0].at(lines[0].pivot)) for line in lines[1:])
    case.doubts[clock.name, domain.trace.name] = (
        f"the events of {clock.source} fit the schedule of domain {domain.number} in several "
        f"places, {apart / 1e6:.3g} ms apart; --offset settles it, as would a longer recording, "
        "or packets captured both there and in dom0"
    )


def _link(clock: Clock, domain: _Domain, fit: Fit) -> Link:
    """Hold each event between the gaps round it. Events that miss measure the noise."""
    gaps, times = domain.gaps, fit.line(fit.events.times)
    positions = gaps.positions(times, fit.events.lanes)
    depths = gaps.depths(positions)
    inside = depths <= 0
    after = gaps.starts.searchsorted(positions[inside])
    shifts = (times - positions)[inside]
    starts, ends = gaps.ends[after - 1] + shifts, gaps.starts[after] + shifts
    link = Link.within(
        "containment", domain.trace.name, clock.name, starts, ends, fit.events.times[inside]
    )
    # An event may really belong on the other side of a gap that is shorter than our doubt.
    beside = np.r_[after - 1, after].clip(1, len(gaps))
    is_firm = gaps.ends[beside] - gaps.starts[beside] > fit.box.reach
    noise = 0.0 if inside.all() else float(np.quantile(depths[~inside], 0.9))
    return replace(link[is_firm & gaps.covers(link.x)], noise=noise)


def _read_events(case: Case, clock: Clock) -> Events:
    """Keep the edges of each burst: its inside says nothing more."""
    times, lanes = [], []
    for table, columns in (("samples", ["raw_ts", "cpu"]), ("packets", ["raw_ts"])):
        for batch in case.tables.batches(table, columns, clock.source):
            cpus = numbers(batch["cpu"]) if "cpu" in columns else np.full(len(batch), ANY_LANE)
            timed = is_valid(batch["raw_ts"])
            elapsed, cpus = clock.elapsed(batch["raw_ts"])[timed], cpus[timed]
            order = np.lexsort((elapsed, cpus))
            is_edge = np.abs(np.diff(elapsed[order], prepend=-np.inf, append=np.inf)) > _BURST_NS
            kept = order[is_edge[:-1] | is_edge[1:]]
            times.append(elapsed[kept])
            lanes.append(cpus[kept])
    return Events.sorted(np.concatenate(times), np.concatenate(lanes)).at_most(_MOST_EVENTS)


def _read_domains(case: Case, trace: Clock) -> Iterator[_Domain]:
    stopped: dict[int, dict[int, list[Floats]]] = defaultdict(lambda: defaultdict(list))
    columns = ["raw_ts", "_raw_end", "domain", "vcpu", "state"]
    for batch in case.tables.batches("vcpu_states", columns, trace.source):
        rows = np.flatnonzero(is_in(batch["state"], *_STOPPED) & is_valid(batch["_raw_end"]))
        keys = numbers(batch["domain"])[rows].astype(np.int64) << 32 | numbers(batch["vcpu"])[rows]
        order = np.argsort(keys, kind="stable")
        spans = np.array([trace.elapsed(batch[name])[rows[order]] for name in columns[:2]])
        names, firsts = np.unique(keys[order], return_index=True)
        for key, part in zip(names.tolist(), np.split(spans, firsts[1:], axis=1), strict=False):
            stopped[key >> 32][key & 0xFFFFFFFF].append(part)
    for number, vcpus in sorted(stopped.items()):
        spans_of = {vcpu: np.concatenate(parts, axis=1) for vcpu, parts in vcpus.items()}
        yield _Domain(trace, number, _gaps(spans_of))


def _gaps(stopped: dict[int, Floats]) -> Gaps:
    """Time in no state, or in a lost one, is time in which the vCPU may have run."""
    first = min(float(spans[0].min()) for spans in stopped.values())
    last = max(float(spans[1].max()) for spans in stopped.values())
    free = {vcpu: complement(spans[0], spans[1], first, last) for vcpu, spans in stopped.items()}
    starts, ends = np.concatenate(list(free.values()), axis=1)
    free[ANY_LANE] = starts, ends
    return Gaps(
        {lane: complement(*spans, first, last) for lane, spans in free.items()}, first, last
    )
