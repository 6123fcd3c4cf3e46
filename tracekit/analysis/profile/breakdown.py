"""Summing a profile's sites by some keys, in self and in total cost, and ranking the sums."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from difflib import get_close_matches

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.events import Ratio, ratios_among
from tracekit.analysis.profile.layers import IDLE
from tracekit.analysis.profile.measures import CPU_TIME, Measure, matching_events
from tracekit.analysis.profile.sites import KEYS, same
from tracekit.analysis.profile.stacks import FUNCTION
from tracekit.analysis.profile.tally import Key
from tracekit.columns.arrow import Int64s, is_in, is_valid, nullable, to_numpy
from tracekit.columns.groups import distinct_rows
from tracekit.errors import UsageError

DEFAULT_KEYS = ("machine", "module", "symbol")
_AMOUNTS = ("samples", "period", "cpu_ns")
_WITH_CONTEXT = {"symbol": FUNCTION, "tid": ("machine", "tid", "thread")}
_RATIOS = pa.schema([("numerator", pa.string()), ("denominator", pa.string())])


def parse_keys(texts: Sequence[str]) -> list[str]:
    """Split lists such as `machine,symbol`. A symbol brings its module, and a tid its thread."""
    keys: list[str] = []
    for key in (key.strip() for text in texts for key in text.split(",")):
        if key not in (known := (*KEYS, "tid")):
            advice = "".join(
                f"did you mean {close}? " for close in get_close_matches(key, known, 1)
            )
            raise UsageError(f"--by has no key {key!r}; {advice}choose from {', '.join(known)}")
        keys += _WITH_CONTEXT.get(key, [key])
    return list(dict.fromkeys(keys))


def profile_rows(
    profile: Profile, keys: Sequence[str], events: Sequence[str], by_total: bool
) -> pa.Table:
    """Return the `breakdown` that users get. `events` are globs, and none means all."""
    sites = profile.sites
    if events:
        chosen = [each.event for each in matching_events(profile, events)]
        sites = sites.filter(is_in(sites["event"], *chosen))
    rows = breakdown(profile, sites, keys or DEFAULT_KEYS).drop_columns("label")
    if by_total:
        return rows.sort_by([("total_cpu_ns", "descending"), ("total_period", "descending")])
    return rows


def breakdown(profile: Profile, sites: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Return one row for each combination of keys and event among `sites`, the costliest first.

    `total_samples`, `total_period` and `total_cpu_ns` also count the samples that have the row's
    module, symbol or layer anywhere on their stack, each sample once.
    """
    listed = ", ".join(keys)
    own = ", ".join(f"try_cast(sum({name} * is_own::int) as bigint) as {name}" for name in _AMOUNTS)
    total = ", ".join(f"try_cast(sum({name}) as bigint) as total_{name}" for name in _AMOUNTS)
    query = f"""
    with summed as (
        select {listed}, event, label, {own}, {total} from shares group by all
    ), labelled as (
        select {listed}, label, sum(period) as period from summed group by all
    )
    select {", ".join(f"summed.{key}" for key in keys)}, event, summed.label,
        {", ".join(f"summed.{name}, total_{name}" for name in _AMOUNTS)},
        above.period / nullif(below.period, 0) as ratio, denominator as ratio_to
    from summed left join ratios on numerator = summed.label
        left join labelled above on {same("above", "summed", [*keys, "label"])}
        left join labelled below on {same("below", "summed", keys)} and below.label = denominator
    order by summed.cpu_ns desc, event, summed.period desc, total_period desc,
        {", ".join(f"summed.{key}" for key in keys)}
    """
    ratios = ratios_among({each.label for each in profile.events})
    rows = profile.tables.sql(
        query,
        shares=_shares(profile, sites.combine_chunks(), keys),
        ratios=pa.Table.from_pylist([asdict(ratio) for ratio in ratios], _RATIOS),
    )
    return _with_build_ids(profile, rows, keys) if "module" in keys else rows


def _shares(profile: Profile, sites: pa.Table, keys: Sequence[str]) -> pa.Table:
    """List each site under its own keys, and again under those of each of its callers."""
    names = [*keys, "event", "label"]
    numbering, firsts = distinct_rows(sites.select(names))
    own = _summed(sites, np.arange(len(sites)), numbering)
    parts = [_named(own, sites.select(names).take(firsts[to_numpy(own["key"])]), is_own=True)]
    # Beside a module or symbol, the layer is that of the sample.
    of_frames = [key for key in keys if key in FUNCTION] or [key for key in keys if key == "layer"]
    if of_frames and len(profile.functions):
        parts += _callers(profile, sites, [key for key in names if key not in of_frames], of_frames)
    return pa.concat_tables(part.select(parts[0].column_names) for part in parts)


def _callers(
    profile: Profile, sites: pa.Table, of_samples: Sequence[str], of_frames: Sequence[str]
) -> list[pa.Table]:
    """Sum the sites by the keys `of_samples`, and by the keys `of_frames` of each caller."""
    functions, counted = profile.functions, np.ones(len(profile.functions), np.bool_)
    if of_frames == ["layer"]:
        sites = sites.filter(~is_in(sites["layer"], IDLE))
        counted = is_valid(functions["layer"]) & ~is_in(functions["layer"], IDLE)
    own = sites.select(of_frames)
    places = pa.concat_tables([functions.select(of_frames).cast(own.schema), own]).combine_chunks()
    numbering, firsts = distinct_rows(places)
    of_function, of_site = np.split(numbering, [len(functions)])
    count = len(firsts)
    groups, group_firsts = distinct_rows(sites.select(of_samples))
    sums = []
    for frames in profile.stacks.frames_of(to_numpy(sites["stack"])):
        rows, reached = frames.owners + frames.part.start, of_function[frames.functions]
        is_caller = counted[frames.functions] & (reached != of_site[rows])
        pairs = np.sort((rows * count + reached)[is_caller])
        # A sample counts once for a function that recurs.
        rows, reached = np.divmod(pairs[np.diff(pairs, prepend=-1) != 0], count)
        sums.append(_summed(sites, rows, groups[rows] * count + reached))
    if not sums:
        return []
    parts = pa.concat_tables(sums)
    summed = _summed(parts, np.arange(len(parts)), to_numpy(parts["key"]))
    group, place = np.divmod(to_numpy(summed["key"]), count)
    names = sites.select(of_samples).take(group_firsts[group]), places.take(firsts[place])
    return [_named(summed, *names, is_own=False)]


def _summed(amounts: pa.Table, rows: Int64s, keys: Int64s) -> pa.Table:
    keyed = amounts.select(_AMOUNTS).take(rows).append_column("key", nullable(keys))
    summed = keyed.group_by("key", use_threads=False).aggregate([(n, "sum") for n in _AMOUNTS])
    return summed.rename_columns({f"{name}_sum": name for name in _AMOUNTS})


def _named(summed: pa.Table, *names: pa.Table, is_own: bool) -> pa.Table:
    columns = {name: table[name] for table in (summed, *names) for name in table.column_names}
    return pa.table(columns | {"is_own": pa.repeat(is_own, len(summed))})


def _with_build_ids(profile: Profile, rows: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Add `build_id`. A row that joins several machines' builds of a module lists them all."""
    builds = defaultdict(set)
    for (machine, module), build_id in profile.build_ids.items():
        builds[(machine, module) if "machine" in keys else (module,)].add(build_id)
    places = rows.select([key for key in ("machine", "module") if key in keys])
    numbering, firsts = distinct_rows(places)
    listed = [
        " ".join(sorted(builds[tuple(place.values())])) or None
        for place in places.take(firsts).to_pylist()
    ]
    return rows.add_column(len(keys), "build_id", pa.array(listed, pa.string()).take(numbering))


@dataclass
class Entry:
    """A row of a ranking: its self cost by measure, and `total` and `samples` of the first."""

    own: Counter[str] = field(default_factory=Counter)
    total: int = 0
    samples: int = 0
    build_id: str | None = None

    def ratio(self, ratio: Ratio) -> float | None:
        below = self.own[ratio.denominator]
        return ratio.factor * self.own[ratio.numerator] / below if below else None


@dataclass(frozen=True)
class Ranking:
    """A profile by some keys, with its measures side by side. Idle time is left out."""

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
