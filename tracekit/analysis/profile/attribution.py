"""How much CPU time each machine's samples share out, and what one unit of period is worth."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tracekit.analysis.profile import problems
from tracekit.analysis.profile.events import CYCLES, label_of, time_events
from tracekit.analysis.profile.hosts import Domain, running_within
from tracekit.analysis.profile.tally import tally
from tracekit.columns.intervals import Window, intersection, length, union
from tracekit.model.clocks import RelativeErrors
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.tables import Tables, selected_windows

# Samples are matched to vCPU states only if the clocks agree to this share of a selected window,
# so that nine in ten of the samples are truly from inside it.
_TOLERATED_CLOCK_ERROR = 0.1


@dataclass(frozen=True)
class SampledEvent:
    """An event of one capture. Only one that tells where time went has `ns_per_period`."""

    source: str
    machine: str
    event: str
    kind: str
    label: str
    spans: Sequence[Window]
    ns_per_period: float | None = None
    # The time of the xentrace, if the two are aligned. Samples outside it get no CPU time.
    window: Window | None = None
    # It sees every moment in which a vCPU runs and no other, so its samples divide all of them.
    is_exhaustive: bool = False
    # Its samples can be charged to one vCPU each.
    has_cpus: bool = False
    # Those of its samples that interrupt a guest are no part of the machine's time.
    omits_guests: bool = False


@dataclass(frozen=True)
class RunTime:
    """The time that a vCPU ran while it was sampled. With no `cpu`, that of the whole machine."""

    machine: str
    cpu: int | None
    ran_ns: int


def sampled_events(tables: Tables) -> list[SampledEvent]:
    """List the events that have samples, in the order in which they were declared."""
    if not (declared := tables.rows("_sampled_events")):
        return []
    keys = ["source", "event", "cpu"]
    cpus = defaultdict(set)
    for source, event, cpu in tally(tables.batches("samples", keys), keys):
        cpus[source, event].add(cpu)
    spans = recorded_spans(tables)
    return [
        SampledEvent(
            **row,
            label=label_of(row["event"], row["kind"]),
            spans=spans[row["source"]],
            has_cpus=None not in cpus[row["source"], row["event"]],
        )
        for row in declared
        if (row["source"], row["event"]) in cpus
    ]


def recorded_spans(tables: Tables) -> dict[str, Sequence[Window]]:
    """Return the selected time in which each source was recording."""
    spans: dict[str, Sequence[Window]] = {}
    windows = selected_windows(tables)
    for row in tables.rows("sources"):
        own = [] if row["_first_ts"] is None else [(row["_first_ts"], row["_last_ts"])]
        spans[row["source"]] = own if windows is None else intersection(own, windows)
    return spans


def plan_attribution(
    tables: Tables,
    events: Sequence[SampledEvent],
    domains: Mapping[str, Domain],
    log: DiagnosticLog,
) -> tuple[list[SampledEvent], list[RunTime]]:
    """Return `events` with their worth, and the run times of the machines in `domains`."""
    planned = {(each.source, each.event): each for each in events}
    clocks = tables.rows("clocks")
    errors, tick_ns = RelativeErrors(clocks), {row["source"]: row["ns_per_tick"] for row in clocks}
    hosts = {domain.host.name for domain in domains.values()}
    aligned, run_times = {}, []
    for machine, timing in _time_events_by_machine(events, log).items():
        if (domain := domains.get(machine)) is None:
            others_have_states = bool(domains) and machine not in hosts
            timing = _without_states(machine, timing, others_have_states, log)
        elif domain.domain is None:
            timing = [
                replace(e, ns_per_period=1.0, is_exhaustive=True, has_cpus=False) for e in timing
            ]
            run_times.append(RunTime(machine, None, domain.cpu_ns))
        else:
            host = domain.host
            timing = _with_worth(timing, None if host.runs_kvm else tick_ns[min(host.sources)])
            if _is_aligned(timing, domain, errors):
                hull = domain.host.spans[0][0], domain.host.spans[-1][1]
                timing = aligned[machine] = [replace(each, window=hull) for each in timing]
            else:
                log.report(problems.UNALIGNED, source=timing[0].source, machine=machine)
                timing, run_time = _unaligned(machine, timing, domain)
                run_times.append(run_time)
        planned |= {(each.source, each.event): each for each in timing}
    return list(planned.values()), run_times + _aligned_run_times(tables, aligned, domains, log)


def sampled_spans(events: Sequence[SampledEvent]) -> list[Window]:
    return union(span for each in events for span in each.spans)


def _time_events_by_machine(
    events: Sequence[SampledEvent], log: DiagnosticLog
) -> dict[str, list[SampledEvent]]:
    by_source = defaultdict(list)
    by_machine: dict[str, list[SampledEvent]] = defaultdict(list)
    for each in events:
        by_source[each.source].append(each)
    for own in by_source.values():
        chosen = time_events({each.event: each.kind for each in own})
        by_machine[own[0].machine] += [each for each in own if each.event in chosen]
    for machine, timing in by_machine.items():
        if not timing:
            source = next(each.source for each in events if each.machine == machine)
            log.report(problems.NO_TIME_EVENT, source=source, machine=machine)
    return {machine: timing for machine, timing in by_machine.items() if timing}


def _without_states(
    machine: str, timing: Sequence[SampledEvent], others_have_states: bool, log: DiagnosticLog
) -> list[SampledEvent]:
    clocks = [replace(each, ns_per_period=1.0) for each in timing if each.kind == "clock"]
    problem = problems.NO_STATES if clocks else problems.ONLY_CYCLES
    if others_have_states or not clocks:
        log.report(problem, source=timing[0].source, machine=machine)
    return clocks


def _with_worth(timing: Sequence[SampledEvent], ns_per_cycle: float | None) -> list[SampledEvent]:
    """Give each event its `ns_per_period`. A cycle is worth one tick of Xen's counter.

    A KVM host's capture does not give that rate. There, cycles get time only if they divide it all.
    """
    has_cpus = all(each.has_cpus for each in timing)
    is_exhaustive = has_cpus and all(each.label == CYCLES for each in timing)
    ns_per_cycle = ns_per_cycle or float(is_exhaustive)
    return [
        replace(
            each,
            ns_per_period=1.0 if each.kind == "clock" else ns_per_cycle,
            is_exhaustive=is_exhaustive,
            has_cpus=has_cpus,
            omits_guests=True,
        )
        for each in timing
    ]


def _is_aligned(timing: Sequence[SampledEvent], domain: Domain, errors: RelativeErrors) -> bool:
    host = domain.host
    tolerated = _TOLERATED_CLOCK_ERROR * host.dur / len(host.spans)
    bounds = [errors.between(each.source, source) for each in timing for source in host.sources]
    return all(bound is not None and bound <= tolerated for bound in bounds)


def _unaligned(
    machine: str, timing: Sequence[SampledEvent], domain: Domain
) -> tuple[list[SampledEvent], RunTime]:
    """Take the shorter of the two recordings to be typical of the longer."""
    sampled, traced = length(sampled_spans(timing)), domain.host.dur
    overlap = sampled / traced if sampled and traced else 1
    timing = [
        replace(each, ns_per_period=(each.ns_per_period or 0) / max(overlap, 1)) for each in timing
    ]
    return timing, RunTime(machine, None, int(domain.ns_by_state["running"] * min(overlap, 1)))


def _aligned_run_times(
    tables: Tables,
    timings: Mapping[str, Sequence[SampledEvent]],
    domains: Mapping[str, Domain],
    log: DiagnosticLog,
) -> list[RunTime]:
    keys = {machine: (domains[machine].host.name, domains[machine].domain) for machine in timings}
    spans = {machine: sampled_spans(timing) for machine, timing in timings.items()}
    ran = running_within(tables, {keys[machine]: spans[machine] for machine in timings})
    run_times = []
    for machine, timing in timings.items():
        by_vcpu, host = ran[keys[machine]], domains[machine].host
        if timing[0].has_cpus:
            run_times += [RunTime(machine, vcpu, ns) for vcpu, ns in by_vcpu.items()]
        else:
            run_times.append(RunTime(machine, None, by_vcpu.total()))
        shared = length(intersection(spans[machine], host.spans))
        if shared < problems.NOTABLE_OVERLAP * max(host.dur, length(spans[machine])):
            seconds = {"shared": shared / 1e9, "traced": host.dur / 1e9}
            seconds["sampled"] = length(spans[machine]) / 1e9
            log.report(problems.PARTLY_SAMPLED, 1, timing[0].source, machine=machine, **seconds)
    return run_times
