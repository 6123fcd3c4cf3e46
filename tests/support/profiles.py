"""Profiling a loaded trace, whole or in part."""

from tracekit.analysis.profile.accounting import build_profile
from tracekit.analysis.profile.breakdown import breakdown
from tracekit.store.memory.selected import SelectedTables, Selection


def profile_of(trace, *windows):
    if not windows:
        return build_profile(trace.tables)
    return build_profile(SelectedTables(trace.tables, Selection(windows=windows)))


def rows_by(profile, *keys):
    return breakdown(profile, profile.sites, keys).to_pylist()


def column_by(profile, column, *keys):
    """Map keys to a column's sum over all events, leaving out zeros."""
    sums = {}
    for row in rows_by(profile, *keys):
        if row[column]:
            key = tuple(row[key] for key in keys) if len(keys) > 1 else row[keys[0]]
            sums[key] = sums.get(key, 0) + row[column]
    return sums


def notes_of(profile):
    return {entry.problem.code.removeprefix("profile_") for entry in profile.log}
