"""A verdict from spans in words."""

from collections import Counter
from collections.abc import Callable, Iterator
from math import sqrt

from tracekit.analysis.latency import wording
from tracekit.analysis.latency.setbacks import Setback
from tracekit.analysis.latency.traced import TracedEvidence
from tracekit.analysis.latency.traced_paths import TOO_LARGE, UNALIGNED, UNFINISHED, Site
from tracekit.analysis.latency.verdicts import Scope, Verdict
from tracekit.analysis.latency.wording import NOTABLE_SHARE
from tracekit.model.catalog.waits import KINDS
from tracekit.text import counted, format_latency, format_percent

_LONGEST_CHAIN = 8

# What a request's call did, and what to try.
_FAILURES = {
    "reset": (
        "was refused or reset",
        "Check that {peer} is up and listens on its port, and look for crashes in its log.",
    ),
    "unanswered": (
        "timed out",
        "Look for these calls in the log of {peer}, or capture there to see whether they arrive.",
    ),
}
# Why time is unexplained, and what would settle it.
_UNEXPLAINED = {
    TOO_LARGE: (
        "in traces too large to walk",
        "See the critical path of the worst case with `tracekit latency --trace-id`.",
    ),
    UNALIGNED: (
        "in calls whose two sides disagree about the time",
        "Keep the services' clocks in step, and give each a host.name in its resource.",
    ),
    UNFINISHED: ("in spans without an end", "Export the spans again once these have ended."),
}
_AT_BOTH_ENDS = (
    "Capture these calls with tcpdump, to tell lookups, handshakes and loss from a wait for a "
    "connection or a worker."
)


def word(verdict: Verdict) -> None:
    """Fill in a verdict's worst case, its culprit and its texts."""
    evidence, setback = verdict.evidence, verdict.setback
    assert isinstance(evidence, TracedEvidence)
    _, verdict.trace_id = evidence.worst.get(setback.kind if setback else None, (0, None))
    if setback:
        verdict.headline = f"{_failed(setback, evidence)}."
        verdict.culprit = setback.culprit
        verdict.advice = _FAILURES[setback.kind][1].format(peer=setback.culprit or "each callee")
        sentences = [f"The longest took {format_latency(setback.longest)}."]
    elif verdict.scope in (Scope.TAIL, Scope.ALL):
        sentences = list(_of_paths(verdict, evidence))
    elif verdict.lost:
        verdict.headline, sentences = (
            f"Calls by {evidence.service.name} failed in several ways.",
            [],
        )
    else:
        verdict.headline, *sentences = wording.healthy(verdict)
    verdict.details = " ".join([*sentences, *_besides(verdict, evidence)])


def _failed(setback: Setback, evidence: TracedEvidence) -> str:
    call = f"a call to {setback.culprit}" if setback.culprit else "a call"
    victims = wording.victims_of(setback, evidence.service)
    return f"{victims} failed, as {call} {_FAILURES[setback.kind][0]}"


def _of_paths(verdict: Verdict, evidence: TracedEvidence) -> Iterator[str]:
    """Set the headline, the culprit and the advice, and yield the evidence."""
    sites, subject = _lost_by_site(verdict, evidence), wording.slow_requests(verdict)
    yield f"{wording.measure(verdict)}."
    own = Counter(
        {site: ns for site, ns in sites.items() if KINDS[site.kind].cause == verdict.cause}
    )
    if verdict.cause == "unknown":
        is_split = 2 * verdict.lost["unknown"] <= verdict.delay_ns or not own
        why = "for no one reason" if is_split else "and the spans do not say why"
        verdict.headline = f"{subject}, {why}."
        verdict.advice = _UNEXPLAINED[TOO_LARGE if is_split else own.most_common(1)[0][0]][1]
    elif own:
        main, share = _main_site(own), format_percent(verdict.share or 0, 1)
        verdict.headline = f"{subject}: {_clause(main, evidence)}."
        verdict.culprit, verdict.advice = _culprit(main), _advice(main, evidence)
        yield f"That cause accounts for {share} of {wording.what_was_lost(verdict)}."
    else:
        verdict.headline = f"{subject}."
    if parts := [
        f"{format_percent(ns, sites.total())} {_place(site)}"
        for site, ns in sites.most_common()
        if ns >= NOTABLE_SHARE * sites.total()
    ]:
        yield f"On the critical path, that time was {', '.join(parts)}."
    if counts := [n for slow, n in evidence.sampled.items() if slow or verdict.scope == Scope.ALL]:
        # Twice the largest standard error of a share.
        error = f"±{100 / sqrt(max(min(counts), 1)):.0f} points"
        yield f"Shares are estimated from {counted(sum(counts), 'request')}, to about {error}."


def _lost_by_site(verdict: Verdict, evidence: TracedEvidence) -> Counter[Site]:
    usual, slow = evidence.sites
    if verdict.scope == Scope.ALL:
        return usual + slow
    ratio = evidence.slow.count / evidence.usual.count
    return slow - Counter({site: int(ns * ratio) for site, ns in usual.items()})


def _main_site(sites: Counter[Site]) -> Site:
    """Return the site with most of the time, less any detail that has no such majority."""
    views: list[Callable[[Site], Site]] = [lambda site: site, lambda site: site._replace(name=None)]
    for view in views:
        totals: Counter[Site] = Counter()
        for site, ns in sites.items():
            totals[view(site)] += ns
        main, ns = totals.most_common(1)[0]
        if 2 * ns > totals.total():
            return main
    return Site(main.kind)


def _culprit(site: Site) -> str | None:
    untraced = site.name if site.is_untraced else None
    return {"running": site.name, "backend": site.service or untraced}.get(site.kind)


def _clause(site: Site, evidence: TracedEvidence) -> str:
    if site.kind == "running":
        return f"the time went to its own work{f', in {site.name}' if site.name else ''}"
    chain = next((way for each, way in evidence.chains.items() if each[:2] == site[:2]), [])
    callers = [name for name in chain[1:] if name != site.service] if site.service else []
    if len(callers) > _LONGEST_CHAIN:
        callers[1:-1] = [counted(len(callers) - 2, "more service")]
    waited = "".join(f"waited for {name}, which " for name in callers)
    if site.kind == "backend":
        return f"it {waited}waited for {_culprit(site) or 'several backends'}"
    way = f"the way to {site.service} and back" if site.service else "the way between services"
    return f"it {waited}lost time on {way}" if chain else f"the time was lost on {way}"


def _place(site: Site) -> str:
    if site in _UNEXPLAINED:
        return _UNEXPLAINED[site][0]
    if site.kind == "network":
        return f"between the call to {site.service} and its span there"
    if site.is_untraced:
        return f"in the call {site.name or ''}{f' to {site.service}' if site.service else ''}"
    return f"in {site.name or 'a span'} of {site.service or 'an unknown service'}"


def _advice(site: Site, evidence: TracedEvidence) -> str:
    if site.kind == "network":
        return _AT_BOTH_ENDS
    if site.is_untraced:
        return (
            f"Nothing traces {_culprit(site) or 'the callee'}, so look at its own log or capture "
            "its traffic; or call it less often."
        )
    if site.service is None and site.kind == "backend":
        return "See each backend's own verdict, and whether the calls can overlap."
    return (
        f"Profile {site.service or evidence.service.name}, or add spans inside "
        f"{site.name or 'its requests'}: a span's own time may be work, sleep or a wait for a CPU."
    )


def _besides(verdict: Verdict, evidence: TracedEvidence) -> Iterator[str]:
    for setback in evidence.setbacks:
        if setback != verdict.setback:
            failed = _failed(setback, evidence)
            yield f"Besides, {failed[0].lower()}{failed[1:]}."
    if evidence.errors:
        yield f"{counted(evidence.errors, 'request')} ended in an error."
    if count := evidence.left_out["cut_off"]:
        yield f"Left out: {counted(count, 'request')} without an end."
