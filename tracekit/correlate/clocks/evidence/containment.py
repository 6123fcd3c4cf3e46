"""A domain can log an event only while one of its vCPUs runs."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracekit.correlate.clocks.case import Case, Clock
from tracekit.correlate.clocks.evidence.schedules import Schedule, read_events, read_schedules
from tracekit.correlate.clocks.fitting import Fit, follow
from tracekit.correlate.clocks.gaps import Events, Gaps, depths
from tracekit.correlate.clocks.links import Floats, Line, Link
from tracekit.correlate.clocks.searching import Standard, Verdict, confirm, search
from tracekit.model.diagnostics import Problem

DOMAIN_AMBIGUOUS = Problem(
    "domain_ambiguous",
    "warning",
    "the events of {name} fit Xen domains {domains} alike; say which with --domain {machine}=ID, "
    "or put the output of `xl list` beside the xentrace",
)

_FOLLOWED_RATIO = 0.1
# Xen steers the time that it gives guests on each physical CPU, so that it strays from the TSC.
# Events that fit nowhere exactly are tried again with slack at each edge of a gap, which calls
# for a clearer win.
_STRAY_NS = 250e3
_FARTHEST_NS = _STRAY_NS * 0.6
_STANDARDS = {0.0: Standard(0.02, lead=4), _STRAY_NS: Standard(0.02, lead=4, clearance=0.05)}
_WHOLE_OVERLAP = 0.85
_EVENTS_PER_BLOCK = 64
_MOST_BLOCKS = 16


def tie_to_vcpus(case: Case) -> None:
    traces = [c for c in case.clocks_with("vcpu_states") if c.stated.rate_error_ppm is not None]
    # Packets that have twins say nothing that their tracepoints do not.
    captures = [c for c in case.clocks_with("packets") if not _has_link(case, c, "twins")]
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
        # A guest's events can fit dom0 better than its own domain, as dom0 wakes for them too.
        possible = [s for s, v in verdicts.items() if s in credible or (v.fit and not v.fit.misses)]
        if len({(case.machine_of(s.trace), s.domain) for s in possible}) > 1:
            _doubt_domain(case, clock, possible, is_final=not may_search)
            return False
        for schedule, verdict in credible.items():
            _accept(case, clock, schedule.in_lanes(events), schedule, verdict, slack)
        return any(not verdict.rivals for verdict in credible.values())
    return not candidates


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


def _has_link(case: Case, clock: Clock, method: str) -> bool:
    return any((link.method, link.other) == (method, clock.name) for link in case.links)


def _try(
    case: Case, clock: Clock, events: Events, schedule: Schedule, slack: float, may_search: bool
) -> Verdict:
    if hint := case.hint(clock, schedule.trace):
        fit = confirm(events, schedule.gaps, hint, _STANDARDS[slack])
        # What a capture states is out of date if its wall clock has been stepped since.
        if fit or not _has_link(case, clock, "stated"):
            return Verdict(fit)
    return search(events, schedule.gaps, _STANDARDS[slack]) if may_search else Verdict()


def _is_credible(verdict: Verdict, slack: float) -> bool:
    """Many fits, all of them flawed or partial, are what two unrelated periodic schedules give."""
    is_flawed = verdict.fit and (verdict.fit.misses or slack or verdict.overlap < _WHOLE_OVERLAP)
    return not (verdict.rivals and is_flawed)


def _accept(
    case: Case, clock: Clock, events: Events, schedule: Schedule, verdict: Verdict, slack: float
) -> None:
    if verdict.rivals:
        _doubt_offset(case, clock, schedule, verdict)
    elif verdict.fit:
        fits = follow(events, schedule.gaps, verdict.fit, _FOLLOWED_RATIO)
        names = schedule.trace.name, clock.name
        case.links.append(Link.joined([_link(*names, schedule.gaps, fit, slack) for fit in fits]))
        case.machines.prove(case.machine_of(clock), schedule.trace.source, schedule.domain)


def _doubt_domain(case: Case, clock: Clock, schedules: list[Schedule], is_final: bool) -> None:
    listed = " and ".join(dict.fromkeys(str(schedule.domain) for schedule in schedules))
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


def _link(trace: str, clock: str, gaps: Gaps, fit: Fit, slack: float) -> Link:
    """Hold each event between the gaps round it, which have been shrunk by `slack`."""
    placed = fit.line(fit.events.times)
    after, room = gaps.locate(placed, fit.events.lanes)
    missed_by = depths(room)
    # An event may really belong on the other side of a gap that is shorter than our doubt.
    beside = np.array([after - 1, after]).clip(1, len(gaps))
    is_firm = gaps.ends[beside] - gaps.starts[beside] + slack > fit.box.reach
    is_firm &= gaps.covers(placed + room) & (missed_by <= slack / 2)
    if slack:
        outward = np.array([[-slack], [slack]])
        room = np.where(is_firm, room - outward, 2 * outward).clip(-2 * slack, 2 * slack)
        return _straying_link(trace, clock, fit.line, fit.events.times, room)
    # The few events that miss by a little show how exact the rest are.
    near = missed_by[(missed_by > 0) & (missed_by < _STRAY_NS)]
    starts, ends = placed + room
    link = Link.within("containment", trace, clock, starts, ends, fit.events.times)
    return replace(link[is_firm.ravel()], noise=float(np.median(near)) if len(near) else 0.0)


def _straying_link(trace: str, clock: str, line: Line, times: Floats, room: Floats) -> Link:
    """Follow the shift that suits each block of events, given how far each may move either way.

    Neighbours that ran on different physical CPUs disagree, and that is the link's noise.
    """
    count = int(np.clip(len(times) // _EVENTS_PER_BLOCK, 1, _MOST_BLOCKS))
    blocks = np.array_split(np.arange(len(times)), count)
    low = np.array([np.quantile(room[0, block], [0.9, 1]) for block in blocks])
    high = np.array([np.quantile(room[1, block], [0.1, 0]) for block in blocks])
    # Most events of a block decide, but none is left far from when its vCPU ran.
    extremes = (low[:, 1] + high[:, 1]) / 2
    leeway = (_FARTHEST_NS - (low[:, 1] - extremes)).clip(min=0)
    shifts = ((low[:, 0] + high[:, 0]) / 2).clip(extremes - leeway, extremes + leeway)
    noise = float(np.quantile(np.maximum(low[:, 1] - shifts, shifts - high[:, 1]), 0.9).clip(0))
    reach = np.maximum((high[:, 0] - low[:, 0]) / 2, noise / 4)
    # The first and last blocks also speak for the time out to their ends.
    middles = np.r_[times[0], [times[block].mean() for block in blocks], times[-1]]
    placed, reach = line(middles) + np.pad(shifts, 1, "edge"), np.pad(reach, 1, "edge")
    link = Link.within("containment", trace, clock, placed - reach, placed + reach, middles)
    return replace(link, noise=noise)
