"""Working out what `tracekit profile` is asked for, before any of it is printed."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from math import isclose

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.analysis.profile import hypervisor
from tracekit.analysis.profile.accounting import (
    MACHINE_TIMES,
    Profile,
    build_profile,
    require_content,
)
from tracekit.analysis.profile.breakdown import DEFAULT_KEYS, profile_rows, rank
from tracekit.analysis.profile.callers import callers
from tracekit.analysis.profile.comparison import as_run, compare
from tracekit.analysis.profile.hosts import SAVED_PREFIX, SHOWN_PREFIX
from tracekit.analysis.profile.measures import choose_measures, count_units, matching_events
from tracekit.analysis.profile.off_cpu import build_off_cpu_profile
from tracekit.analysis.profile.problems import NO_CGROUPS
from tracekit.cli.flags import RowFormat
from tracekit.cli.screens import profile as screen
from tracekit.cli.screens import profile_hypervisor as hypervisor_screen
from tracekit.cli.screens import profile_stacks as stacks_screen
from tracekit.cli.screens.profile import Section, Work, print_sections
from tracekit.cli.screens.rows import print_rows
from tracekit.columns.arrow import is_in
from tracekit.model.tables import Tables, selected_windows
from tracekit.model.topology import Topology

_SCREEN_ROWS, _ROWS_OF_EACH_STATE, _CALLER_ROWS = 15, 8, 40
_HYPERVISOR_PARTS = {
    "vcpus": (hypervisor.vcpu_summary, hypervisor_screen.vcpus),
    "exits": (hypervisor.exit_summary, hypervisor_screen.exits),
    "hypercalls": (hypervisor.hypercall_summary, hypervisor_screen.hypercalls),
}


@dataclass(frozen=True)
class Question:
    """What the command's flags ask for. `part` is `--show`, and `callee` is `--callers`."""

    keys: Sequence[str]
    events: Sequence[str]
    by_total: bool
    unit: str | None
    part: str | None
    top: int | None
    off_cpu: bool
    callee: str | None


def profile_for(question: Question, tables: Tables, row_format: RowFormat) -> Profile:
    by_tid = "tid" in question.keys
    if question.off_cpu:
        profile = build_off_cpu_profile(tables, by_tid)
        # Its events are all one measure, so choosing a measure would not choose among them.
        states = [each.event for each in matching_events(profile, question.events or ["*"])]
        sites = profile.sites.filter(is_in(profile.sites["event"], *states))
        profile = replace(profile, sites=sites)
    else:
        prefix = SHOWN_PREFIX if row_format is RowFormat.TABLE else SAVED_PREFIX
        profile = build_profile(tables, prefix, by_tid)
    if "container" in question.keys and not Topology(tables).containers:
        profile.log.report(NO_CGROUPS)
    return profile


def answer(
    question: Question, profile: Profile, baseline: Profile | None, row_format: RowFormat
) -> Callable[[], None]:
    """Return the function that prints the answer."""
    # A xentrace without scheduler records can still hold exits and hypercalls.
    is_screen = _is_overview(question) and row_format is RowFormat.TABLE and baseline is None
    if not (profile.has_hypervisor and (is_screen or question.part in _HYPERVISOR_PARTS)):
        require_content(profile)
    if baseline is not None:
        return _comparison(question, profile, baseline, row_format)
    work = Work(question.unit, count_units(profile, question.unit)) if question.unit else None
    if question.callee:
        measure = choose_measures(profile, question.events)[0]
        tree = callers(profile, measure, question.callee)
        if row_format is not RowFormat.TABLE:
            rows = tree.rename_columns({"amount": measure.column}).slice(0, question.top)
            return partial(
                print_rows, _with_costs_per_unit(rows, work) if work else rows, row_format
            )
        section = stacks_screen.callers(tree, measure, work)
        return partial(print_sections, [section.cut(question.top or _CALLER_ROWS, "--top N")])
    if row_format is RowFormat.TABLE:
        return partial(print_sections, _sections(question, profile, work))
    rows = _rows(question, profile)
    rows = _with_costs_per_unit(rows, work) if work else rows
    return partial(print_rows, rows.slice(0, question.top), row_format)


def _is_overview(question: Question) -> bool:
    return not (question.keys or question.events or question.by_total or question.part)


def _sections(question: Question, profile: Profile, work: Work | None) -> list[Section]:
    if question.part == "machines":
        return [screen.machines(profile, work).cut(question.top, "--top N")]
    if question.part:
        return [_hypervisor_section(question.part, profile, work, question.top)]
    if question.off_cpu and not (question.keys or question.by_total):
        return stacks_screen.off_cpu(profile, work, question.top or _ROWS_OF_EACH_STATE)
    top, is_overview = question.top or _SCREEN_ROWS, _is_overview(question)
    sections = [] if question.events or question.off_cpu else [screen.machines(profile, work)]
    if profile.events or not is_overview:
        measures = choose_measures(profile, question.events)
        if is_overview:
            layers = rank(profile, ["layer", "machine"], measures[:1])
            sections.append(screen.layers(layers, work))
        keys = question.keys or DEFAULT_KEYS[len(profile.machines) == 1 :]
        sections.append(screen.ranked(rank(profile, keys, measures, question.by_total), work, top))
    if is_overview and profile.has_hypervisor:
        sections += [_hypervisor_section(part, profile, work, top) for part in _HYPERVISOR_PARTS]
    return [section for section in sections if section.rows] or sections[:1]


def _hypervisor_section(part: str, profile: Profile, work: Work | None, top: int | None) -> Section:
    summarise, lay_out = _HYPERVISOR_PARTS[part]
    rows = summarise(profile.tables, SHOWN_PREFIX).to_pylist()
    return lay_out(rows, work).cut(top, f"--show {part}")


def _rows(question: Question, profile: Profile) -> pa.Table:
    if question.part == "machines":
        return pa.Table.from_pylist(list(map(asdict, profile.machines)), MACHINE_TIMES)
    if question.part:
        return _HYPERVISOR_PARTS[question.part][0](profile.tables)
    return profile_rows(profile, question.keys, question.events, question.by_total)


def _with_costs_per_unit(rows: pa.Table, work: Work) -> pa.Table:
    for name in ("count", "period", "cpu_ns"):
        if name in rows.column_names:
            costs = pc.divide(rows[name].cast(pa.float64(), safe=False), work.count)
            rows = rows.append_column(f"{name}_per_unit", costs)
    return rows.append_column("units", pa.repeat(work.count, len(rows)))


def _comparison(
    question: Question, profile: Profile, baseline: Profile, row_format: RowFormat
) -> Callable[[], None]:
    measure, keys = choose_measures(profile, question.events)[0], question.keys or DEFAULT_KEYS
    run = as_run(profile, measure, question.unit, "this run")
    before = as_run(baseline, measure, question.unit, "the baseline")
    changes = compare(run, before, keys, measure)
    if row_format is not RowFormat.TABLE:
        return partial(print_rows, changes.slice(0, question.top), row_format)
    top = question.top or _SCREEN_ROWS
    # Whole runs may have done the same work. If they are as long, totals add nothing to rates.
    are_whole = all(selected_windows(each.tables) is None for each in (profile, baseline))
    has_totals = are_whole and not (
        question.unit or isclose(run.exposure, before.exposure, rel_tol=0.05)
    )
    sections = screen.changes(changes, keys, measure, question.unit, top, has_totals)
    return partial(print_sections, sections)
