"""What a trace holds, in brief."""

from dataclasses import dataclass
from typing import Any

from tracekit.columns.arrow import plain_schema
from tracekit.model.catalog import TABLES, overview
from tracekit.model.schema import is_public
from tracekit.model.tables import Tables


@dataclass(frozen=True)
class SourceSummary:
    """A source, and how its clock was placed.

    `offset_ns` is what placing it added to the wall time that its first record states, if any.
    `drift_ppm` is positive for a clock that runs fast. Both it and `error_ns` speak for the
    whole source: the mean rate between any steps, and the largest error.
    """

    source: str
    machine: str
    format: str
    records: int | None
    first_ts: int | None
    last_ts: int | None
    status: str | None = None
    method: str | None = None
    offset_ns: int | None = None
    drift_ppm: float | None = None
    error_ns: int | None = None
    pieces: int | None = None


_WORST_FIRST = ("unaligned", "ambiguous", "one_sided", "aligned", "reference")


def start_of(tables: Tables) -> int:
    """Return the time of the first record, from which `--start` counts."""
    starts = (row["_first_ts"] for row in tables.rows("sources"))
    return min((ts for ts in starts if ts is not None), default=0)


def summarise_sources(tables: Tables) -> list[SourceSummary]:
    """A source with several clocks is described by the one that is placed worst."""
    pieces, stated = tables.rows("clocks"), {r["clock"]: r for r in tables.rows("_stated_clocks")}
    summaries = []
    for row in tables.rows("sources"):
        own = [piece for piece in pieces if piece["source"] == (row["stream"] or row["source"])]
        placement = {}
        if own:
            worst = min(own, key=lambda piece: _WORST_FIRST.index(piece["status"]))
            clock = [piece for piece in own if piece["clock"] == worst["clock"]]
            placement = _placement(clock, stated[worst["clock"]])
            placement |= {"status": worst["status"], "method": worst["method"]}
        facts = {name: row[name] for name in ("source", "machine", "format", "records")}
        times = {"first_ts": row["_first_ts"], "last_ts": row["_last_ts"]}
        if None not in (row["_last_ts"], row["_piece_last_ts"]):
            times["last_ts"] = max(row["_first_ts"], min(row["_last_ts"], row["_piece_last_ts"]))
        summaries.append(SourceSummary(**facts, **times, **placement))
    return summaries


def _placement(pieces: list[dict[str, Any]], stated: dict[str, Any]) -> dict[str, Any]:
    first = pieces[0]
    errors = [piece["error_ns"] for piece in pieces]
    wall = stated["wall_minus_raw_ns"]
    return {
        "offset_ns": None if wall is None else first["ts_at_from"] - first["raw_from"] - wall,
        "drift_ppm": _drift_ppm(pieces, stated["ns_per_tick"]),
        "error_ns": None if None in errors else max(errors),
        "pieces": len(pieces),
    }


def _drift_ppm(pieces: list[dict[str, Any]], stated_ns_per_tick: float) -> float:
    ticks = taken = 0.0
    for piece in [piece for piece in pieces if not piece["_is_step"]] or pieces:
        length = piece["raw_to"] - piece["raw_from"] + 1
        ticks, taken = ticks + length, taken + length * piece["ns_per_tick"]
    return (ticks * stated_ns_per_tick / taken - 1) * 1e6


def count_rows(tables: Tables) -> dict[str, int]:
    """Count the rows of each public table that has any, apart from those about the trace itself."""
    described = {table.name for table in overview.TABLES}
    declared = [name for name in TABLES if is_public(name) and name not in described]
    counts = {name: 0 if name == "events" else _count(tables, name) for name in declared}
    events = {name: _count(tables, name) for name in tables.event_tables()}
    counts["events"] = sum(events.values())
    return {name: count for name, count in (counts | events).items() if count}


def describe_columns(tables: Tables, name: str) -> list[dict[str, str | None]]:
    """The fields of a raw record are the kernel's or Xen's, so they have no `meaning` of ours."""
    declared = {column.name: column for column in TABLES.get(name, TABLES["events"]).columns}
    return [
        {
            "table": name,
            "column": field.name,
            "type": str(field.type),
            "meaning": column.meaning if column else None,
            "values": ", ".join(column.values if column else ()) or None,
        }
        for field in plain_schema(tables.schema(name))
        if is_public(field.name)
        for column in [declared.get(field.name)]
    ]


def _count(tables: Tables, name: str) -> int:
    names = tables.schema(name).names
    cheapest = "machine" if "machine" in names else names[0]
    return sum(batch.num_rows for batch in tables.batches(name, [cheapest]))
