"""Summing a profile's sites by some keys, both where they were sampled and along their stacks."""

from collections.abc import Sequence
from dataclasses import asdict
from difflib import get_close_matches

import pyarrow as pa

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.events import ratios_among
from tracekit.analysis.profile.sites import FUNCTION, KEYS, same
from tracekit.model.errors import UsageError

_AMOUNTS = ("samples", "period", "cpu_ns")
_RATIOS = pa.schema([("numerator", pa.string()), ("denominator", pa.string())])


def parse_keys(texts: Sequence[str]) -> list[str]:
    """Split lists such as `machine,symbol`. A symbol is only itself together with its module."""
    keys: list[str] = []
    for key in (key.strip() for text in texts for key in text.split(",")):
        if key not in KEYS:
            advice = "".join(f"did you mean {close}? " for close in get_close_matches(key, KEYS, 1))
            raise UsageError(f"--by has no key {key!r}; {advice}choose from {', '.join(KEYS)}")
        keys += FUNCTION if key == "symbol" else [key]
    return list(dict.fromkeys(keys))


def breakdown(profile: Profile, sites: pa.Table, keys: Sequence[str]) -> pa.Table:
    """Return one row for each combination of keys and event among `sites`, the costliest first.

    `total_samples`, `total_period` and `total_cpu_ns` also count the samples that have the row's
    module, symbol or layer anywhere on their stack, each sample once.
    """
    listed = ", ".join(keys)
    own = ", ".join(f"try_cast(sum({name} * is_own::int) as bigint) as {name}" for name in _AMOUNTS)
    total = ", ".join(f"try_cast(sum({name}) as bigint) as total_{name}" for name in _AMOUNTS)
    query = f"""
    with {_shares(keys)}, summed as (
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
        sites=sites,
        functions=profile.functions,
        ratios=pa.Table.from_pylist([asdict(ratio) for ratio in ratios], _RATIOS),
    )
    return _with_build_ids(profile, rows, keys) if "module" in keys else rows


def _shares(keys: Sequence[str]) -> str:
    """Define `shares`: each site under its own keys, and again under those of each caller."""
    # Beside a module or symbol, the layer is that of the sample.
    of_frames = [key for key in keys if key in FUNCTION] or [key for key in keys if key == "layer"]
    if not of_frames:
        return "shares as (select *, true as is_own from sites)"
    of_samples = [key for key in (*keys, "event", "label", *_AMOUNTS) if key not in of_frames]
    frames, is_counted = "stacks", "true"
    if of_frames == ["layer"]:
        frames = f"stacks join functions on {same('stacks', 'functions', FUNCTION)}"
        is_counted = "'idle' not in (callers.layer, merged.layer)"
    return f"""
    merged as (
        select {", ".join(keys)}, event, label, stack,
            {", ".join(f"sum({name}) as {name}" for name in _AMOUNTS)}
        from sites group by all
    ), callers as (
        select distinct stack, {", ".join(f"{_owner(key)}.{key}" for key in of_frames)}
        from {frames}
    ), shares as (
        select * exclude (stack), true as is_own from merged
        union all by name
        select {", ".join(of_samples)}, callers.* exclude (stack), false as is_own
        from merged join callers using (stack)
        where {is_counted} and not ({same("merged", "callers", of_frames)})
    )"""


def _owner(key: str) -> str:
    return "stacks" if key in FUNCTION else "functions"


def _with_build_ids(profile: Profile, rows: pa.Table, keys: Sequence[str]) -> pa.Table:
    """A row that joins several builds of one module lists them all."""
    by = [key for key in ("machine", "module") if key in keys]
    query = f"""
    with builds as (
        select {", ".join(by)}, string_agg(distinct _build_id, ' ' order by _build_id) as build_id
        from (select distinct machine, module, _build_id from stacks) group by all
    )
    select build_id from numbered left join builds on {same("numbered", "builds", by)}
    order by position
    """
    numbered = rows.select(by).append_column("position", pa.arange(0, len(rows)))
    build_ids = profile.tables.sql(query, numbered=numbered)["build_id"]
    return rows.add_column(len(keys), "build_id", build_ids)
