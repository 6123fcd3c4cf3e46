"""A domain can log an event only while one of its vCPUs runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from tracekit.correlate.clocks.bends import unevenness
from tracekit.correlate.clocks.case import Case, Clock, Hint
from tracekit.correlate.clocks.evidence.running_bounds import link_of_fit
from tracekit.correlate.clocks.evidence.schedules import Schedule, read_events, read_schedules
from tracekit.correlate.clocks.fitting import follow
from tracekit.correlate.clocks.gaps import Events
from tracekit.correlate.clocks.links import Link
from tracekit.correlate.clocks.machines import DOM0_NAMES
from tracekit.correlate.clocks.searching import (
    Standard,
    Verdict,
    allows,
    confirm,
    is_loose,
    search,
)
from tracekit.model.diagnostics import Problem

DOMAIN_AMBIGUOUS = Problem(
    "domain_ambiguous",
    "warning",
    "the events of {name} could be those of Xen domain {domains}; say which with "
    "--domain {machine}=ID, or put the output of `xl list` beside the xentrace",
)

_FOLLOWED_RATIO = 0.1
# Xen steers the time that it gives guests on each physical CPU, so that it strays from the TSC.
# Events that fit nowhere exactly are tried again with ever more ns of slack at each edge of a
# gap, which calls for a clearer win. The smallest must do whole, or it would hide a larger stray.
_STANDARDS = {
    0.0: Standard(0.02, lead=4),
    100e3: Standard(0.001, lead=4, clearance=0.01),
    250e3: Standard(0.02, lead=4, clearance=0.05),
    500e3: Standard(0.02, lead=4, clearance=0.05),
}
# dom0 handles a guest's packet within this time of the guest.
_RELAY_NS = 500e3


def tie_to_vcpus(case: Case) -> None:
    traces = [c for c in case.clocks_with("vcpu_states") if c.stated.rate_error_ppm is not None]
    # Packets that have twins say nothing that their tracepoints do not.
    captures = [c for c in case.clocks_with("packets") if not case.has_link(c, "twins")]
    loggers = [*case.clocks_with("samples"), *captures]
    if not (traces and loggers):
        return
    schedules = [schedule for trace in traces for schedule in read_schedules(case, trace)]
    events = {clock: some for clock in loggers if len(some := read_events(case, clock))}
    # Named machines go first, and their richest captures: each success narrows the next search.
    order = sorted(
        events, key=lambda c: (not case.machines.claims(case.machine_of(c)), -len(events[c]))
    )
    waiting = [clock for clock in order if not _place(case, clock, events[clock], schedules, True)]
    for clock in waiting:
        _place(case, clock, events[clock], schedules, may_search=False)
    for clock, trace in product(waiting, traces):
        if _may_be_guest(case, clock, trace):
            case.machines.part_from_trace(case.machine_of(clock), trace.source)


def _place(
    case: Case, clock: Clock, events: Events, schedules: Sequence[Schedule], may_search: bool
) -> bool:
    """Tie a clock to each xentrace of its host, if its events fit one domain in one way."""
    candidates = _candidates(case, clock, schedules)
    for slack in _STANDARDS:
        loosened = [replace(s, gaps=s.gaps.shrunk(slack)) for s in candidates]
        tried = ((s, _try(case, clock, s.in_lanes(events), s, slack, may_search)) for s in loosened)
        verdicts = {schedule: verdict for schedule, verdict in tried if verdict.fit}
        credible = {s: verdict for s, verdict in verdicts.items() if _is_credible(verdict, slack)}
        if not credible:
            continue
        possible = [s for s, v in verdicts.items() if s in credible or (v.fit and not v.fit.misses)]
        possible += _hidden_by_dom0(events, credible, loosened)
        if len({(case.machine_of(s.trace), s.domain) for s in possible}) > 1:
            _doubt_domain(case, clock, possible, is_final=not may_search)
            return False
        for schedule, verdict in credible.items():
            _accept(case, clock, schedule.in_lanes(events), schedule, verdict, slack)
        return any(not verdict.rivals for verdict in credible.values())
    return not candidates


def _hidden_by_dom0(
    events: Events, credible: Mapping[Schedule, Verdict], schedules: Sequence[Schedule]
) -> list[Schedule]:
    """List the guests that a fit with dom0 does not rule out.

    dom0 wakes for a guest's packets and ticks at the same rate, so a guest's events can fit it
    more tellingly than they fit their own domain.
    """
    return [
        guest
        for dom0, verdict in credible.items()
        if dom0.domain == 0 and verdict.fit
        for guest in schedules
        if guest.trace is dom0.trace and guest.domain != 0
        if verdict.is_partial
        or allows(guest.in_lanes(events), guest.gaps, Hint(verdict.fit.line, _RELAY_NS))
    ]


def _candidates(case: Case, clock: Clock, schedules: Sequence[Schedule]) -> list[Schedule]:
    machines, machine = case.machines, case.machine_of(clock)
    known = machines.domain_of(machine)
    if known and known.method == "xentrace" and _is_loose_stranger(case, clock, known.trace):
        return [schedule for schedule in schedules if schedule.trace.source == known.trace]
    if claims := [known] if known else machines.claims(machine):
        wanted = {(machines.of_source[claim.trace], claim.domain) for claim in claims}
        return [s for s in schedules if (case.machine_of(s.trace), s.domain) in wanted]
    return [s for s in schedules if s.domain in machines.unclaimed(s.trace.source)]


def _is_loose_stranger(case: Case, clock: Clock, trace: str) -> bool:
    """Tell whether only lying in one folder says that a capture is from the xentrace's dom0."""
    machines = case.machines
    own, hosts = machines.hostnames[clock.source], machines.hostnames[trace]
    return {clock.source, trace} <= machines.loose and (own is None or own != hosts)


def _may_be_guest(case: Case, clock: Clock, trace: Clock) -> bool:
    """Tell whether a loose capture that was not placed gives reason to doubt that it is dom0's."""
    if case.hint(clock, trace) or not _is_loose_stranger(case, clock, trace.source):
        return False
    name = case.machines.hostnames[clock.source]
    return (clock.name, trace.name) in case.doubts or bool(name and name.lower() not in DOM0_NAMES)


def _try(
    case: Case, clock: Clock, events: Events, schedule: Schedule, slack: float, may_search: bool
) -> Verdict:
    hint = case.hint(clock, schedule.trace)
    if hint and (fit := confirm(events, schedule.gaps, hint, _STANDARDS[slack])):
        return Verdict(fit)
    # What a capture states is out of date if its wall clock has been stepped since.
    may_be_anywhere = not hint or case.has_link(clock, "stated")
    loose_hint = hint if hint and is_loose(hint, events) else None
    if not (may_search and (may_be_anywhere or loose_hint)):
        return Verdict()
    verdict = search(events, schedule.gaps, _STANDARDS[slack])
    if loose_hint and verdict.agrees_with(loose_hint):
        return Verdict(verdict.fit)
    return verdict if may_be_anywhere else Verdict()


def _is_credible(verdict: Verdict, slack: float) -> bool:
    """Many fits, all of them flawed or partial, are what two unrelated periodic schedules give."""
    is_flawed = verdict.fit and (verdict.fit.misses or slack or verdict.is_partial)
    return not (verdict.rivals and is_flawed)


def _accept(
    case: Case, clock: Clock, events: Events, schedule: Schedule, verdict: Verdict, slack: float
) -> None:
    if verdict.rivals:
        _doubt_offset(case, clock, schedule, verdict)
    elif verdict.fit:
        fits = follow(events, schedule.gaps, verdict.fit, _FOLLOWED_RATIO)
        names = schedule.trace.name, clock.name
        link = Link.joined([link_of_fit(*names, schedule.gaps, fit, slack) for fit in fits])
        if not case.tables.has_rows("samples", clock.source):
            # Packets keep clear of the gaps, so a clock can stray either way and still pass.
            link = replace(link, noise=max(link.noise, 2 * unevenness(link.in_order())))
        case.links.append(link)
        case.machines.prove(case.machine_of(clock), schedule.trace.source, schedule.domain)


def _doubt_domain(case: Case, clock: Clock, schedules: list[Schedule], is_final: bool) -> None:
    listed = " or ".join(map(str, sorted({schedule.domain for schedule in schedules})))
    details = {"name": clock.source, "domains": listed, "machine": case.machine_of(clock)}
    if is_final:
        case.log.report(DOMAIN_AMBIGUOUS, 1, clock.source, **details)
    for schedule in schedules:
        case.doubts[clock.name, schedule.trace.name] = DOMAIN_AMBIGUOUS.template.format(**details)


def _doubt_offset(case: Case, clock: Clock, schedule: Schedule, verdict: Verdict) -> None:
    captures = case.clocks_with("packets")
    if clock in captures and any(case.hint(other, schedule.trace) for other in captures):
        # Its host captured packets too, and none of these: the likeness is only a shared period.
        return
    best, *others = (fit.line for fit in (verdict.fit, *verdict.rivals) if fit)
    apart = min(abs(line.at(best.pivot) - best.at(best.pivot)) for line in others)
    case.doubts[clock.name, schedule.trace.name] = (
        f"the events of {clock.source} fit the schedule of domain {schedule.domain} in several "
        f"places, {apart / 1e6:.3g} ms apart; --offset settles it, as would a longer recording, "
        "or packets captured both there and in dom0"
    )
