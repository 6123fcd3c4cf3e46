"""The work of a profile by some keys, with its measures side by side. Idle is left out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.breakdown import breakdown
from tracekit.analysis.profile.events import Ratio, ratios_among
from tracekit.analysis.profile.measures import CPU_TIME, Measure
from tracekit.analysis.profile.tally import Key
from tracekit.columns.arrow import is_in, is_valid, to_numpy


@dataclass
class Entry:
    """`own` is by the measure's name. `total` and `samples` are of the first measure."""

    own: Counter[str] = field(default_factory=Counter)
    total: int = 0
    samples: int = 0
    build_id: str | None = None

    def ratio(self, ratio: Ratio) -> float | None:
        below = self.own[ratio.denominator]
        return ratio.factor * self.own[ratio.numerator] / below if below else None


@dataclass(frozen=True)
class Ranking:
    keys: Sequence[str]
    measures: Sequence[Measure]
    ratios: Sequence[Ratio]
    # The costliest first.
    entries: dict[Key, Entry]
    whole: Entry
    # The idle task's part of each event, which `whole` does not include.
    idle: Counter[str]


def rank(
    profile: Profile, keys: Sequence[str], measures: Sequence[Measure], by_total: bool = False
) -> Ranking:
    first, names = measures[0], [measure.name for measure in measures]
    sites = profile.sites
    wanted = is_in(sites["label"], *names)
    if first == CPU_TIME:
        wanted |= is_valid(sites["cpu_ns"])
    is_idle = to_numpy(sites["is_idle"])
    entries: dict[Key, Entry] = defaultdict(Entry)
    whole = Entry()
    for row in breakdown(profile, sites.filter(wanted & ~is_idle), keys).to_pylist():
        entry = entries[tuple(row[key] for key in keys)]
        entry.build_id = row.get("build_id")
        for measure in measures:
            if row[measure.column] is not None and measure.name in (CPU_TIME.name, row["label"]):
                for each in (entry, whole):
                    each.own[measure.name] += row[measure.column]
                    each.samples += row["samples"] * (measure == first)
                entry.total += row[f"total_{measure.column}"] * (measure == first)

    def amounts(key: Key) -> list[int]:
        entry = entries[key]
        return [entry.total * by_total, *(entry.own[name] for name in names), entry.total]

    ranked = sorted(filter(lambda key: any(amounts(key)), entries), key=amounts, reverse=True)
    idle = Counter(
        {
            name: pc.sum(sites["period"].filter(is_idle & is_in(sites["label"], name))).as_py() or 0
            for name in names
        }
    )
    ordered = {key: entries[key] for key in ranked}
    return Ranking(keys, measures, ratios_among(names), ordered, whole, idle)
