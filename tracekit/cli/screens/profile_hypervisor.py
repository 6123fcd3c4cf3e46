"""The tables of `tracekit profile` that come from a hypervisor's trace alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from tracekit.cli.screens.profile import Section, Work, duration, per_unit, per_unit_heading
from tracekit.text import format_count, format_share

Rows = Sequence[Mapping[str, Any]]

_WAKES = ("p50", "p90", "p99", "max")


def vcpus(rows: Rows, work: Work | None) -> Section:
    header = ["machine", "vCPU", "running", per_unit_heading(work), "runnable", "blocked"]
    header += ["polling", "offline", "lost", "preempted", "woken", "wake p50", *_WAKES[1:]]
    cells = [
        [
            row["machine"],
            f"d{row['domain']}v{row['vcpu']}",
            duration(row["running_ns"]),
            per_unit(row["running_ns"], work),
            *(duration(row[f"{state}_ns"]) for state in ("runnable", "blocked")),
            *(duration(row.get(f"{state}_ns") or None) for state in ("polling", "offline", "lost")),
            *(format_count(row[name]) for name in ("preemptions", "wakes")),
            *(duration(row[f"wake_{name}_ns"]) for name in _WAKES),
        ]
        for row in rows
    ]
    return Section("vCPUs", header, cells)


def exits(rows: Rows, work: Work | None) -> Section:
    totals = _by_machine(rows, "reason", ("cpu_ns", "elapsed_ns", "count"))
    cells = [
        [
            *key,
            format_count(own["count"]),
            duration(own.get("cpu_ns")),
            duration(own["cpu_ns"] / own["count"] if "cpu_ns" in own else None),
            per_unit(own.get("cpu_ns"), work),
            duration(own["elapsed_ns"]),
        ]
        for key, own in totals
    ]
    header = ["machine", "reason", "exits", "CPU time", "each", per_unit_heading(work), "elapsed"]
    return Section("VM exits", header, cells)


def hypercalls(rows: Rows, work: Work | None) -> Section:
    whole = sum(row["count"] for row in rows)
    cells = [
        [
            *key,
            format_count(own["count"]),
            format_share(own["count"], whole),
            per_unit(own["count"], work, is_time=False),
            format_count(own["in_multicall"]) if own["in_multicall"] else None,
        ]
        for key, own in _by_machine(rows, "hypercall", ("count", "in_multicall"))
    ]
    header = ["machine", "hypercall", "calls", "share", per_unit_heading(work), "in a multicall"]
    return Section("Hypercalls", header, cells)


def _by_machine(
    rows: Rows, name: str, figures: Sequence[str]
) -> list[tuple[tuple[str, str], Counter[str]]]:
    """Add up each machine's vCPUs, and put the largest `figures` first."""
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for row in rows:
        known = {figure: row[figure] for figure in figures if row[figure] is not None}
        totals[row["machine"] or "[unknown]", row[name]].update(known)
    return sorted(totals.items(), key=lambda item: [-item[1][figure] for figure in figures])
