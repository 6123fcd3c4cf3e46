"""Findings about packets that were dropped, or had to be sent again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import (
    Int64s,
    Mask,
    codes_and_names,
    filtered,
    is_in,
    is_valid,
    to_numpy,
)
from tracekit.columns.groups import find
from tracekit.columns.rows import NEVER, NONE, changes
from tracekit.correlate.findings.cases import SHORTEST_DELAY_NS, Cases, Finding, commonest, split_by
from tracekit.model.catalog.connections import SYN_ADVICE
from tracekit.model.queries import exchanges_by_id
from tracekit.model.tables import Tables
from tracekit.text import counted, format_endpoint, format_latency

_DROP_ADVICE = {
    "NETFILTER_DROP": "Look for the firewall rule whose counter rises (`nft list ruleset`).",
    "QDISC_DROP": "A queue was full or is set to drop: see `tc -s qdisc`.",
    "CPU_BACKLOG": "The receive backlog was full: raise net.core.netdev_max_backlog.",
    "FULL_RING": "The device's ring was full: enlarge it, or give its reader more CPU.",
    "SOCKET_RCVBUFF": "The program read too slowly: enlarge its receive buffer.",
    "NO_SOCKET": "Nothing listened on the port: see `ss -lntu`.",
}
_COUNTERS = "Compare the counters at both points (`ip -s link`, `tc -s qdisc`)"
_CASE_COLUMNS = ("ts", "_exchange", "journey")


@dataclass(frozen=True)
class _Packets(Cases):
    """`row` is the packet's row among those that were read."""

    row: Int64s


def drops(tables: Tables) -> Iterator[Finding]:
    """One for each place and reason."""
    places = ("_last_point", "_missed_point", "drop_reason")
    rows = _journeys(tables, "outcome", [*_CASE_COLUMNS, *places])
    machines = _machines_of_points(tables)
    for cases in map(
        _cases(rows).take, split_by(*(codes_and_names(rows[name])[0] for name in places))
    ):
        seen, missed, reason = (rows[name][cases.row[0]].as_py() for name in places)
        where = f"between {seen} and {missed}" if missed else f"after {seen}"
        because = f"; the kernel says {reason}" if reason else ""
        exchanges, _ = cases.victims()
        evidence = f"{counted(len(cases), 'packet')} never arrived"
        evidence += f", in {counted(exchanges, 'exchange')}." if exchanges else "."
        unknown = f"{_COUNTERS}." if reason else f"{_COUNTERS}, and record skb:kfree_skb."
        yield Finding(
            "drops",
            machines.get(missed or seen),
            cases,
            f"Packets were dropped {where}{because}.",
            evidence,
            _DROP_ADVICE.get(reason, unknown),
        )


def retransmissions(tables: Tables) -> Iterator[Finding]:
    """One for each point where they first show.

    A segment that is repeated after its exchange has ended, or as it starts, delayed nothing.
    The delay runs from the exchange's start, or its previous retransmission.
    """
    rows = _journeys(tables, "retransmission", [*_CASE_COLUMNS, "_first_point"])
    repeats = _cases(rows)
    repeats = repeats[repeats.exchange != NONE]
    if not len(repeats):
        return
    repeats = repeats[np.lexsort((repeats.ts, repeats.exchange))]
    exchanges = exchanges_by_id(tables, repeats.exchange, ["ts", "dur", "dst", "dst_port"])
    starts, durations = to_numpy(exchanges["ts"]), to_numpy(exchanges["dur"])
    since = np.where(changes(repeats.exchange), starts, np.roll(repeats.ts, 1))
    is_pending = (durations == NONE) | (repeats.ts <= starts + durations)
    delays = _Packets(since, repeats.ts - since, repeats.exchange, repeats.journey, repeats.row)
    delays = delays[is_pending & (repeats.ts - starts >= SHORTEST_DELAY_NS)]
    points, names = codes_and_names(rows["_first_point"])
    machines = _machines_of_points(tables)
    for cases in map(delays.take, split_by(points[delays.row])):
        point = names[points[cases.row[0]]]
        place = f", first seen at {point}" if len(machines) > 1 else ""
        worst = np.searchsorted(repeats.exchange, commonest(cases.exchange))
        (server,) = exchanges.slice(worst, 1).to_pylist()
        yield Finding(
            "retransmissions",
            machines.get(point),
            cases,
            f"TCP segments were sent again{place}.",
            f"{counted(cases.victims()[0], 'exchange')} waited for "
            f"{counted(len(cases), 'retransmission')}, for up to "
            f"{format_latency(cases.dur.max())} each; the most were on a connection to "
            f"{format_endpoint(server['dst'], server['dst_port'])}.",
            "Capture at more points to find where the first copies are lost. If none is, the "
            "acknowledgements came late: look at the waits of those exchanges.",
        )


def repeated_handshakes(tables: Tables) -> Iterator[Finding]:
    """One for all connections that opened only after a SYN or its answer was sent again."""
    columns = ["connection", "ts", "connect_dur", "rtt_ns", "_is_syn_repeated", "machine"]
    parts = [
        filtered(batch, to_numpy(batch["_is_syn_repeated"], 0) & is_valid(batch["connect_dur"]))
        for batch in tables.batches("connections", columns)
    ]
    if not sum(map(len, parts)):
        return
    rows = pa.concat_batches(parts)
    ids, firsts = to_numpy(rows["connection"]), np.full(len(rows), NEVER)
    for batch in tables.batches("exchanges", ["connection", "exchange"]):
        own = find(to_numpy(batch[0]), ids)
        np.minimum.at(firsts, own[own != NONE], to_numpy(batch[1])[own != NONE])
    delays = to_numpy(rows["connect_dur"]) - to_numpy(rows["rtt_ns"], 0)
    # A connection is in each capture that it passes, but its exchanges are in one.
    cases = Cases(to_numpy(rows["ts"]), delays, firsts, np.full(len(rows), NONE))[firsts != NEVER]
    if len(cases):
        yield Finding(
            "handshake_repeated",
            rows["machine"][0].as_py(),
            cases,
            "TCP handshakes had to be repeated.",
            cases.toll(),
            SYN_ADVICE,
        )


def _journeys(tables: Tables, flag: str, columns: Sequence[str]) -> pa.Table:
    """Read the journeys that were dropped, or are retransmissions. Most traces have none."""

    def chosen(batch: pa.RecordBatch) -> Mask:
        return is_in(batch[flag], "dropped") if flag == "outcome" else to_numpy(batch[flag], 0)

    schema = pa.schema(map(tables.schema("journeys").field, [*columns, flag]))
    if not any(chosen(batch).any() for batch in tables.batches("journeys", [flag])):
        return schema.empty_table()
    batches = tables.batches("journeys", schema.names)
    return pa.Table.from_batches((filtered(batch, chosen(batch)) for batch in batches), schema)


def _cases(rows: pa.Table) -> _Packets:
    ts, exchange, journey = (to_numpy(rows[name]) for name in _CASE_COLUMNS)
    return _Packets(ts, np.full(len(rows), NONE), exchange, journey, np.arange(len(rows)))


def _machines_of_points(tables: Tables) -> dict[str, str]:
    return {row["point"]: row["machine"] for row in tables.rows("points")}
