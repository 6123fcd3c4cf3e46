"""What grew and what shrank between two profiles, and whether chance explains it."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import pyarrow as pa

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.measures import Measure, count_units
from tracekit.analysis.profile.sites import same
from tracekit.errors import TracekitError

# The chance that noise alone makes any row of a comparison pass for a change: the usual
# 1% level, shared among the rows as Bonferroni's correction does.
_FALSE_ALARMS = 0.01


@dataclass(frozen=True)
class Run:
    """One side of a comparison. Amounts are divided by `exposure`: seconds, or units of work."""

    profile: Profile
    exposure: float


def as_run(profile: Profile, measure: Measure, unit: str | None, name: str) -> Run:
    if not (duration := measure.duration(profile)):
        raise TracekitError(f"{name} has no {measure.name} over a known time to compare")
    return Run(profile, count_units(profile, unit) if unit else duration / 1e9)


def compare(run: Run, baseline: Run, keys: Sequence[str], measure: Measure) -> pa.Table:
    """Return `before`, `after`, `change`, `noise` and `significant` for each combination of keys.

    Real changes come first, the largest growth leading. Samples are taken to arrive at random. The
    variance is the larger of two estimates: from each run's own samples, and from those of both if
    nothing changed, which holds when one run has too few to tell.

    The same five follow with the prefix `total_`, for amounts that are not divided: a run that does
    fixed work in less time changes the rate of every function, and the total of only some.
    """
    listed, column = ", ".join(keys), measure.column
    summed = f"select {listed}, sum({column}) as amount, sum({column}_variance) as variance"
    rates, totals = _change("", run.exposure, baseline.exposure), _change("total_", 1, 1)
    changes = run.profile.tables.sql(
        f"""
        select {", ".join(f"coalesce(a.{key}, b.{key}) as {key}" for key in keys)},
            {rates}, {totals}
        from ({summed} from run group by all) a
            full join ({summed} from baseline group by all) b on {same("a", "b", keys)}
        """,
        run=measure.sites(run.profile),
        baseline=_named_alike(measure.sites(baseline.profile), baseline.profile, run.profile),
    )
    deviations = NormalDist().inv_cdf(1 - _FALSE_ALARMS / 2 / max(len(changes), 1))
    judged = (
        f"""{p}before, {p}after, {p}change, {p}deviation * {deviations} as {p}noise,
        abs({p}change) > {p}noise as {p}significant"""
        for p in ("", "total_")
    )
    return run.profile.tables.sql(
        f"""select {listed}, {", ".join(judged)}
        from changes order by significant desc, change desc, {listed}""",
        changes=changes,
    )


def _change(prefix: str, exposure: float, baseline_exposure: float) -> str:
    """Spell the SQL columns that compare the sums `a` with those of the baseline, `b`."""
    now, then = f"{exposure!r}::double", f"{baseline_exposure!r}::double"
    return f"""
        coalesce(b.amount, 0) / {then} as "{prefix}before",
        coalesce(a.amount, 0) / {now} as "{prefix}after",
        "{prefix}after" - "{prefix}before" as {prefix}change,
        sqrt(greatest(
            coalesce(a.variance, 0) / pow({now}, 2) + coalesce(b.variance, 0) / pow({then}, 2),
            (coalesce(a.variance, 0) + coalesce(b.variance, 0)) / ({now} * {then})
        )) as {prefix}deviation"""


def _named_alike(sites: pa.Table, baseline: Profile, profile: Profile) -> pa.Table:
    """Two profiles of one machine each are compared with each other, whatever the names."""
    if len(baseline.machines) != 1 or len(profile.machines) != 1:
        return sites
    names = pa.repeat(profile.machines[0].machine, len(sites))
    return sites.set_column(sites.schema.get_field_index("machine"), "machine", names)
