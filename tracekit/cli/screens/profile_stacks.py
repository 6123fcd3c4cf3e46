"""The tables of `tracekit profile` that show stacks: where threads waited, and who called."""

from collections import Counter
from pathlib import PurePosixPath

import pyarrow as pa

from tracekit.analysis.profile.accounting import Profile
from tracekit.analysis.profile.measures import Measure
from tracekit.analysis.profile.off_cpu import waits_by_place
from tracekit.cli.screens.profile import Section, Work, amount, per_unit, per_unit_heading
from tracekit.model.frames import fitted
from tracekit.text import format_count, format_duration, format_share

_TITLES = {
    "runnable": "Waiting for a CPU",
    "uninterruptible": "Waiting in the kernel, usually for a disk",
    "sleeping": "Asleep, which includes waiting for work",
}


def off_cpu(profile: Profile, work: Work | None, top: int) -> list[Section]:
    """Give each state a table, since idle threads' sleep would hide all else."""
    places, sections = waits_by_place(profile), []
    header = [
        "time",
        "share",
        per_unit_heading(work),
        "waits",
        "mean",
        "machine",
        "process",
        "stack",
    ]
    for state, title in _TITLES.items():
        own = {place: total for place, total in places.items() if place.state == state}
        whole = sum(own.values(), Counter())["period"]
        rows = [
            [
                format_duration(total["period"]),
                format_share(total["period"], whole),
                per_unit(total["period"], work),
                format_count(total["samples"]),
                format_duration(total["period"] / total["samples"]),
                place.machine if len(profile.machines) > 1 else None,
                place.process or "[unknown]",
                place.stack or None,
            ]
            for place, total in own.items()
        ]
        if rows:
            section = Section(f"{title}: {format_duration(whole)}", header, rows)
            sections.append(section.cut(top, "--top N"))
    return sections or [Section("Off-CPU time", header, [])]


def callers(tree: pa.Table, measure: Measure, work: Work | None) -> Section:
    """Indent a caller only where the tree branches, so that a deep stack stays narrow."""
    listed = tree.to_pylist()
    whole = sum(row["amount"] for row in listed if row["depth"] == 0)
    path: list[tuple[int, int]] = []
    rows = []
    for row in listed:
        del path[row["depth"] :]
        indent, callee_amount = path[-1] if path else (0, row["amount"])
        is_branch = row["depth"] == 1 or row["amount"] < callee_amount
        path.append((indent + is_branch, row["amount"]))
        name = fitted(row["symbol"])
        rows.append(
            [
                amount(row["amount"], measure.is_time),
                format_share(row["amount"], whole),
                per_unit(row["amount"], work, measure.is_time),
                format_count(row["samples"]),
                PurePosixPath(row["module"] or "").name,
                "  " * indent + ("< " if is_branch else "") + name,
            ]
        )
    header = [measure.name, "share", per_unit_heading(work), "samples", "module", "symbol"]
    notes = (
        [] if any(row["depth"] for row in listed) else ["No callers: record with `perf record -g`"]
    )
    return Section("Callers, each below what it called", header, rows, notes)
