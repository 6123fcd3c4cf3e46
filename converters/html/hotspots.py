"""A profile in brief, which leads the page where there is no request to judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import PurePosixPath

from tracekit.analysis.profile.accounting import UNATTRIBUTED, Profile
from tracekit.analysis.profile.breakdown import Ranking, rank
from tracekit.analysis.profile.measures import CPU_TIME, choose_measures
from tracekit.model.frames import fitted
from tracekit.text import format_count, format_latency, format_percent

_MOST_LISTED = 10
_UNRESOLVED = "[unresolved]"


@dataclass(frozen=True)
class Hotspot:
    """`total` adds its callees' cost to its `own`."""

    name: str
    place: str | None
    own: int
    total: int


@dataclass(frozen=True)
class Hotspots:
    headline: str
    details: str
    is_time: bool
    whole: int
    # By the noun of what is ranked.
    lists: dict[str, list[Hotspot]]


def hotspots(profile: Profile) -> Hotspots | None:
    measure = choose_measures(profile)[0] if profile.events else CPU_TIME
    machines = rank(profile, ["machine"], [measure]) if len(profile.sites) else None
    if not machines or not (whole := machines.whole.own[measure.name]):
        return None
    lists = {"machine": _listed(machines)} if len(machines.entries) > 1 else {}
    if profile.events:
        lists["process"] = _listed(rank(profile, ["process"], [measure]))
        lists["function"] = _listed(rank(profile, ["symbol", "module"], [measure]))
    lists = lists or {"machine": _listed(machines)}
    amount = f"{format_latency(whole)} of" if measure.is_time else format_count(whole)
    shares = [
        f"{format_percent(top.own, whole)} went to {_phrase(noun, top)}"
        for noun, listed in lists.items()
        for top in [each for each in listed if each.name != UNATTRIBUTED][:1]
    ]
    headline = f"Of {amount} {measure.name}, {', and '.join(shares[-2:]) or 'none was sampled'}."
    sentences = [f"The profile lasts {format_latency(measure.duration(profile))}."]
    if profile.events:
        layers = _listed(rank(profile, ["layer"], [measure]))[:3]
        named = ", ".join(f"{format_percent(each.own, whole)} {each.name}" for each in layers)
        sentences.append(f"By layer: {named}.")
    waiter = max(profile.machines, key=lambda each: each.steal_ns or 0)
    if waiter.steal_ns:
        waited = format_latency(waiter.steal_ns)
        sentences.append(f"{waiter.machine} waited longest for a physical CPU: {waited}.")
    return Hotspots(headline, " ".join(sentences), measure.is_time, whole, lists)


def _phrase(noun: str, top: Hotspot) -> str:
    if top.name == _UNRESOLVED:
        return f"code in {top.place} that has no symbols"
    return f"the {noun} {top.name}{f' in {top.place}' if top.place else ''}"


def _listed(ranking: Ranking) -> list[Hotspot]:
    measure = ranking.measures[0].name
    return [
        Hotspot(*_names(key), entry.own[measure], entry.total)
        for key, entry in islice(ranking.entries.items(), _MOST_LISTED)
        if entry.own[measure]
    ]


def _names(key: Sequence[str | None]) -> tuple[str, str | None]:
    name, *modules = key
    if modules and modules[0] and modules[0] != UNATTRIBUTED:
        return fitted(name or _UNRESOLVED), PurePosixPath(modules[0]).name
    return name or "[unknown]", None
