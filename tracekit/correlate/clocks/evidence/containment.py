"""A domain can log an event only while one of its vCPUs runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

from tracekit.correlate.clocks.evidence.schedules import (
    Schedule,
    read_events,
    read_interrupts,
    read_schedules,
)
from tracekit.correlate.clocks.links import Link
from tracekit.correlate.clocks.search import candidates
from tracekit.correlate.clocks.search.candidates import Acceptance, SearchResult
from tracekit.correlate.clocks.search.gaps import Events
from tracekit.correlate.clocks.search.grid import follow
from tracekit.correlate.clocks.solver.breakpoints import hidden_wander
from tracekit.correlate.clocks.state import Clock, Estimate, SyncState
from tracekit.model.diagnostics import Problem

DOMAIN_AMBIGUOUS = Problem(
    "domain_ambiguous",
    "warning",
    "the events of {name} could be those of domain {domains}; say which with "
    "--domain {machine}=ID, or save the output of `xl list` (KVM: `ps`) beside the host's trace",
)

# Xen steers the time that it gives guests on each physical CPU, so that it strays from the TSC: by
# 189 µs in the tcp-http recording. Events that fit nowhere exactly are tried with ever more ns of
# slack at each edge of a gap, which calls for a clearer win. The limits are chosen. At 100 µs
# almost no event may miss, or a larger clock error would pass for a small one.
_LIMITS_BY_SLACK = {
    0.0: Acceptance(0.02, lead=4),
    100e3: Acceptance(0.001, lead=4, clearance=0.01),
    250e3: Acceptance(0.02, lead=4, clearance=0.05),
    500e3: Acceptance(0.02, lead=4, clearance=0.05),
}
# A clock may also stray further, for a time. Then its events fit exactly in another stretch, which
# is believed only with no miss and no rival. These are tried last, as shares of the events.
_WHOLE, _STRETCHES = (0.0, 1.0), ((0.5, 1.0), (0.0, 0.5), (0.75, 1.0), (0.0, 0.25))
# Chosen. A fit that is believed already carries on through windows with this miss ratio.
_FOLLOWED_RATIO = 0.1
# Chosen. dom0 handles a guest's packet within this time of the guest.
_RELAY_NS = 500e3


def tie_to_vcpus(state: SyncState) -> None:
    """Link each capture to the traces of its host, and learn which domain its machine is."""
    traces = [c for c in state.clocks_with("vcpu_states") if c.stated.rate_error_ppm is not None]
    # Packets that match tracepoints say nothing that those do not.
    captures = [c for c in state.clocks_with("packets") if c.name not in state.tracers]
    machines, kvm_hosts = state.machines, state.machines.kvm_hosts()
    loggers = [
        c
        for c in (*state.clocks_with("samples"), *captures)
        if state.machine_of(c) not in kvm_hosts
    ]
    if not (traces and loggers):
        return
    schedules = [schedule for trace in traces for schedule in read_schedules(state, trace)]
    events = {clock: some for clock in loggers if len(some := read_events(state, clock))}
    # Named machines go first, and their richest captures: each success narrows the next search.
    order = sorted(
        events, key=lambda c: (not machines.claims(state.machine_of(c)), -len(events[c]))
    )
    waiting = [c for c in order if not (schedules and _place(state, c, events[c], schedules, True))]
    # A guest that has its CPU to itself leaves it too briefly to search by. Its samples still come
    # just after injected interrupts, and from there its exits can narrow the fit.
    interrupts = [s for trace in traces if waiting for s in read_interrupts(state, trace)]
    for clock in waiting:
        if interrupts and len(sampled := read_events(state, clock, only_interrupts=True)):
            _place(state, clock, sampled, interrupts, may_search=True)
        _place(state, clock, events[clock], schedules, may_search=False)
    for clock, trace in product(waiting, traces):
        if not state.estimate(clock, trace):
            is_ambiguous = (clock.name, trace.name) in state.ambiguities
            machines.doubt_dom0(clock.source, trace.source, is_ambiguous)


def _place(
    state: SyncState, clock: Clock, events: Events, schedules: Sequence[Schedule], may_search: bool
) -> bool:
    """Tie a clock to each trace of its host, if its events fit one domain in one way."""
    allowed = [s for s in schedules if state.machines.may_be(clock.source, s.domain)]
    for slack, shares in [*product(_LIMITS_BY_SLACK, [_WHOLE]), *product([0.0], _STRETCHES)]:
        stretch = events[slice(*(round(share * len(events)) for share in shares))]
        loosened = [s.with_slack(slack) for s in allowed if s.may_stray or not slack]
        tried = ((s, _try(state, clock, s.keyed(stretch), s, may_search)) for s in loosened)
        results = {schedule: result for schedule, result in tried if result.fit}
        credible = {
            s: result for s, result in results.items() if _is_credible(result, slack, shares)
        }
        if not credible:
            continue
        possible = [s for s, r in results.items() if s in credible or (r.fit and not r.fit.misses)]
        possible += _hidden_by_dom0(stretch, credible, loosened)
        if len({(state.machine_of(s.trace), s.domain.number) for s in possible}) > 1:
            _doubt_domain(state, clock, possible, is_final=not may_search)
            return False
        for schedule, result in credible.items():
            _accept(state, clock, schedule.keyed(events), schedule, result, shares != _WHOLE)
        return any(result.sole_fit for result in credible.values())
    return not allowed


def _hidden_by_dom0(
    events: Events, credible: Mapping[Schedule, SearchResult], schedules: Sequence[Schedule]
) -> list[Schedule]:
    """List the guests that a fit with dom0 does not rule out.

    dom0 wakes for a guest's packets and ticks at the same rate, so a guest's events can fit it
    more tellingly than they fit their own domain.
    """
    return [
        guest
        for (dom0, result), guest in product(credible.items(), schedules)
        if result.fit and dom0.domain.is_dom0 and guest.trace is dom0.trace and guest is not dom0
        if result.is_partial
        or candidates.allows(guest.keyed(events), guest.gaps, Estimate(result.fit.line, _RELAY_NS))
    ]


def _try(
    state: SyncState, clock: Clock, events: Events, schedule: Schedule, may_search: bool
) -> SearchResult:
    """Fit the events where the links so far put them; failing that, search."""
    estimate, limits = state.estimate(clock, schedule.trace), _LIMITS_BY_SLACK[schedule.slack]
    if estimate and (fit := candidates.confirm(events, schedule.gaps, estimate, limits)):
        return SearchResult(fit)
    may_be_anywhere = not estimate or clock.name in state.as_stated
    vague = estimate if estimate and candidates.is_vague(estimate, events) else None
    if not (may_search and (may_be_anywhere or vague)):
        return SearchResult()
    result = candidates.search(events, schedule.gaps, limits)
    if vague and result.agrees_with(vague):
        return SearchResult(result.fit)
    return result if may_be_anywhere else SearchResult()


def _is_credible(result: SearchResult, slack: float, shares: tuple[float, float]) -> bool:
    """Reject what two unrelated periodic schedules give: many fits, all flawed or partial."""
    is_flawed = bool(result.fit and result.fit.misses) or slack > 0 or result.is_partial
    flaws = is_flawed, bool(result.rivals)
    return not (all(flaws) if shares == _WHOLE else any(flaws))


def _accept(
    state: SyncState,
    clock: Clock,
    events: Events,
    schedule: Schedule,
    result: SearchResult,
    strays: bool,
) -> None:
    if not result.sole_fit:
        return _doubt_offset(state, clock, schedule, result)
    fits = follow(events, schedule.gaps, result.sole_fit, _FOLLOWED_RATIO)
    links = [schedule.link(clock, fit) for fit in fits]
    link = Link.joined(links + (schedule.strayed(clock, events, result.sole_fit) if strays else []))
    if not state.tables.has_rows("samples", clock.source):
        # Packets keep clear of the gaps, so a clock can stray either way and still pass.
        link = replace(link, noise=max(link.noise, 2 * hidden_wander(link.in_order())))
    state.links.append(link)
    return state.machines.prove(state.machine_of(clock), schedule.domain)


def _doubt_domain(state: SyncState, clock: Clock, fitting: list[Schedule], is_final: bool) -> None:
    listed = " or ".join(map(str, sorted({schedule.domain.number for schedule in fitting})))
    details = {"name": clock.source, "domains": listed, "machine": state.machine_of(clock)}
    if is_final:
        state.log.report(DOMAIN_AMBIGUOUS, 1, clock.source, **details)
    why = DOMAIN_AMBIGUOUS.template.format(**details)
    state.ambiguities |= {(clock.name, schedule.trace.name): why for schedule in fitting}


def _doubt_offset(state: SyncState, clock: Clock, schedule: Schedule, result: SearchResult) -> None:
    captures = state.clocks_with("packets")
    if clock in captures and any(state.estimate(other, schedule.trace) for other in captures):
        # Its host captured packets too, and none of these: the likeness is only a shared period.
        return
    best, *others = (fit.line for fit in (result.fit, *result.rivals) if fit)
    apart = min(abs(line.at(best.pivot) - best.at(best.pivot)) for line in others)
    state.ambiguities[clock.name, schedule.trace.name] = (
        f"the events of {clock.source} fit the schedule of domain {schedule.domain.number} in "
        f"several places, {apart / 1e6:.3g} ms apart; --offset settles it, as would a longer "
        "recording, or packets captured both there and on its host"
    )
