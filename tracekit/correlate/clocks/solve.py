"""Placing sources by what they state about their clocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tracekit.model.clocks import ClockPiece, ClockStatus
from tracekit.model.diagnostics import DiagnosticLog, Problem
from tracekit.model.errors import UsageError
from tracekit.model.options import Options
from tracekit.model.tables import Tables

UNALIGNED = Problem(
    "clock_unaligned",
    "warning",
    "nothing ties its clock to that of {reference}, so it is placed {how}; --offset moves it",
)


@dataclass(frozen=True)
class Machine:
    """A row of `machines`."""

    machine: str
    host: str | None
    domain: int | None
    method: str | None


@dataclass(frozen=True)
class Alignment:
    """The pieces of each clock run from its first raw time to its last."""

    pieces: Sequence[ClockPiece]
    machines: Sequence[Machine]
    machine_of_source: Mapping[str, str]


def solve_clocks(tables: Tables, options: Options, log: DiagnosticLog) -> Alignment:
    """`tables` are the decoded ones, with raw times only."""
    machine_of = {row["source"]: row["machine"] for row in tables.rows("sources")}
    for source in (*options.offset, *filter(None, [options.reference])):
        if source not in machine_of:
            raise UsageError(f"there is no source {source}; choose from {', '.join(machine_of)}")
    clocks = tables.rows("_stated_clocks")
    pieces = []
    reference = min(
        clocks,
        key=lambda row: (row["source"] != options.reference, row["wall_minus_raw_ns"] is None),
        default={},
    )
    for row in clocks:
        on_wall = None not in (row["wall_minus_raw_ns"], reference["wall_minus_raw_ns"])
        start = _stated_start(row if on_wall else reference) + options.offset.get(row["source"], 0)
        status: ClockStatus = "reference" if row is reference else "aligned"
        same_machine = machine_of[row["source"]] == machine_of[reference["source"]]
        if row is not reference and not (on_wall and same_machine):
            status = "unaligned"
            how = "by its own wall clock" if on_wall else "to start with it"
            log.report(UNALIGNED, source=row["source"], reference=reference["source"], how=how)
        error = None if status == "unaligned" else row["wall_error_ns"] or 0
        span = row["raw_first"], row["raw_last"]
        pieces.append(
            ClockPiece(
                row["clock"],
                row["source"],
                *span,
                start,
                row["ns_per_tick"],
                "stated",
                status,
                error,
            )
        )
    return Alignment(pieces, _machines(tables, machine_of, options), machine_of)


def _stated_start(clock: Mapping[str, Any]) -> int:
    if clock["ns_per_tick"] != 1:
        return int(clock["raw_first"] * clock["ns_per_tick"])
    return int(clock["raw_first"] + (clock["wall_minus_raw_ns"] or 0))


def _machines(tables: Tables, machine_of: Mapping[str, str], options: Options) -> list[Machine]:
    domains = tables.rows("_domains")
    hosts = [row["machine"] for row in domains]
    named = {row["name"]: row for row in domains}

    def identify(machine: str) -> Machine:
        if machine in options.domain:
            return Machine(machine, next(iter(hosts), None), options.domain[machine], "flag")
        if machine in hosts:
            return Machine(machine, machine, 0, "xentrace")
        if machine in named:
            return Machine(machine, named[machine]["machine"], named[machine]["domain"], "name")
        return Machine(machine, None, None, None)

    return [identify(machine) for machine in dict.fromkeys(machine_of.values())]
