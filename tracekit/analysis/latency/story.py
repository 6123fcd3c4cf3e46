"""One exchange, from its request to its reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.code import code_of_exchange
from tracekit.analysis.latency.findings import (
    Finding,
    all_findings,
    delay_by_finding,
    explaining_finding,
)
from tracekit.analysis.latency.steps import STEP_KEY, StepNames
from tracekit.analysis.latency.waits import (
    WaitTotal,
    described,
    total_waits,
    with_holders_joined,
    without_lone_machine,
)
from tracekit.analysis.latency.wording import to_settle
from tracekit.columns.arrow import plain_schema
from tracekit.columns.groups import IdSet
from tracekit.model.queries import find_row, rows_of, rows_with
from tracekit.model.schema import is_public
from tracekit.model.tables import Tables
from tracekit.text import format_endpoint, format_latency, format_percent

# A cause after the first is named only with this share of the time.
_NOTABLE_SHARE = 0.2


@dataclass(frozen=True)
class Moment:
    """A row of `waits`, and the hop that it lies in."""

    ts: int
    hop: int
    step: str
    cause: WaitTotal


@dataclass(frozen=True)
class Story:
    ts: int
    diagnosis: list[str]
    moments: list[Moment]
    # Where each journey was seen, with the frame to look up in Wireshark.
    frames: list[str]
    findings: list[Finding]
    # The public columns of its `waits`, and each one's `from_point` and `to_point`.
    rows: pa.Table


def tell_exchange(tables: Tables, exchange: int) -> Story:
    facts = find_row(tables, "exchange", exchange)
    ids = np.array([exchange])
    hops = {row["hop"]: row for row in _rows(tables, "hops", exchange).to_pylist()}
    waits, names = _rows(tables, "waits", exchange), StepNames(tables)
    told = [without_lone_machine(batch, tables) for batch in waits.to_batches()]
    moments = [
        Moment(
            row["ts"], row["hop"], names.name(*map(hops[row["hop"]].get, STEP_KEY)), described(row)
        )
        for batch in told
        for row in batch.to_pylist()
    ]
    causes = total_waits(told)
    delays = delay_by_finding(tables, IdSet([ids]))
    findings = [finding for finding in all_findings(tables) if finding.id in delays]
    why = explaining_finding(findings, delays, causes)
    is_unexplained = causes and causes[0].kind == "unexplained"
    lines = [
        _headline(tables, facts),
        _outcome(tables, facts, causes),
        f"Why: {why.cause}" if why else to_settle(causes[0], tables) if is_unexplained else None,
        *(place.sentence("It") for place in code_of_exchange(tables, facts)),
    ]
    rows = waits.select(list(filter(is_public, waits.column_names)))
    for end in ("from_point", "to_point"):
        points = [hops[moment.hop][end] for moment in moments]
        rows = rows.append_column(end, pa.array(points, pa.string()))
    return Story(
        facts["ts"],
        list(filter(None, lines)),
        moments,
        [*frames_of(tables, facts), wireshark_filter(facts)],
        findings,
        rows.cast(plain_schema(rows.schema)),
    )


def _rows(tables: Tables, table: str, exchange: int) -> pa.Table:
    columns = [name for name in tables.schema(table).names if name != "exchange"]
    schema = pa.schema(map(tables.schema(table).field, ["exchange", *columns]))
    parts = rows_of(IdSet([np.array([exchange])]), tables, table, columns)
    return pa.Table.from_batches(parts, schema)


def _headline(tables: Tables, facts: dict[str, Any]) -> str:
    client, server = (format_endpoint(facts[end], facts[f"{end}_port"]) for end in ("src", "dst"))
    spoken = facts["protocol"]
    for row in rows_with(tables, "connections", "connection", [facts["connection"]]):
        spoken = (row["application"] or spoken).removesuffix("/1")
    asked = f", {facts['_endpoint']}" if facts["_endpoint"] else ""
    return f"Exchange {facts['exchange']}: {spoken} {client} → {server}{asked}"


def _outcome(tables: Tables, facts: dict[str, Any], causes: list[WaitTotal]) -> str:
    if facts["dur"] is not None:
        place = f" at {facts['_point']}" if len(tables.rows("points")) > 1 else ""
        opening = f"It took {format_latency(facts['dur'])}{place}"
        if facts["first_byte_dur"] not in (None, facts["dur"]):
            opening += f", {format_latency(facts['first_byte_dur'])} to the first byte"
        return " ".join([f"{opening}.", *_shares(causes)])
    message = "reply" if facts["reply_journey"] else "request"
    followed = facts[f"{message}_journey"] if len(tables.rows("points")) > 1 else None
    for journey in rows_with(tables, "journeys", "journey", [followed]):
        fate = "dropped after" if journey["outcome"] == "dropped" else "last seen at"
        return f"It was not answered. The {message} was {fate} {journey['_last_point']}."
    return "It was not answered."


def frames_of(tables: Tables, facts: dict[str, Any]) -> list[str]:
    lines = []
    for message in ("request", "reply"):
        firsts: dict[str, int] = {}
        for row in rows_with(tables, "sightings", "journey", [facts[f"{message}_journey"]]):
            if row["frame"] is not None:
                firsts.setdefault(row["source"], row["frame"])
        if firsts:
            listed = ", ".join(f"{frame} in {source}" for source, frame in firsts.items())
            lines.append(f"The {message} is frame {listed}.")
    return lines


def _shares(causes: Sequence[WaitTotal]) -> list[str]:
    """Say what the largest causes were. If nothing at all is explained, say nothing."""
    whole = sum(cause.total for cause in causes)
    sentences: list[str] = []
    if all(cause.kind == "unexplained" for cause in causes):
        return sentences
    for cause in with_holders_joined(causes):
        if sentences and cause.total < _NOTABLE_SHARE * whole:
            break
        share = format_percent(cause.total, whole) + ("" if sentences else " of that time")
        is_known = cause.kind != "unexplained"
        sentences.append(
            f"For {share} {cause.clause}." if is_known else f"{share} is {cause.clause}."
        )
    return sentences


def wireshark_filter(row: dict[str, Any]) -> str:
    """Spell the display filter for the connection of a row of `exchanges` or `connections`."""
    family = "ipv6" if ":" in row["dst"] else "ip"
    terms = [f"{family}.addr=={row[end]}" for end in ("src", "dst")]
    if row["protocol"] == "ICMP":
        terms.append("icmpv6" if family == "ipv6" else "icmp")
    else:
        transport = "tcp" if row["protocol"] == "TCP" else "udp"
        terms += [f"{transport}.port=={row[f'{end}_port']}" for end in ("src", "dst")]
    return f"Wireshark: `{' && '.join(terms)}`"
