"""The whole answer to "why was it slow?", for the screen and for the report."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.distribution import Bin, histogram
from tracekit.analysis.latency.caveats import caveats, left_out
from tracekit.analysis.latency.culprits import Culprits, Endpoint
from tracekit.analysis.latency.evidence import Traffic, gather
from tracekit.analysis.latency.exchanges import ids_of
from tracekit.analysis.latency.findings import Finding, all_findings, delay_by_finding
from tracekit.analysis.latency.services import MOST_SERVICES, Service, exchanges_of
from tracekit.analysis.latency.steps import Step, exchange_steps, one_way_steps
from tracekit.analysis.latency.story import frames_of, wireshark_filter
from tracekit.analysis.latency.verdicts import Verdict, judge
from tracekit.analysis.latency.waits import WAIT_COLUMNS, WaitTotal, total_waits
from tracekit.analysis.latency.wording import word
from tracekit.columns.arrow import filtered, to_numpy
from tracekit.columns.groups import IdSet, find
from tracekit.columns.rows import NEVER, NONE, unique
from tracekit.columns.spool import SpooledRows
from tracekit.model.diagnostics import Problem
from tracekit.model.queries import find_row, rows_of
from tracekit.model.tables import DerivedSink, Tables
from tracekit.text import counted

if TYPE_CHECKING:
    from tracekit.analysis.latency.traced import TracedServices

MANY_SERVICES = Problem(
    "services_left_out",
    "info",
    f"{{count}} services have no verdict, as only the {MOST_SERVICES:,} busiest are judged",
)

# Each costs a pass over the samples. This is as many as the screen lists.
_VERDICTS_WITH_CODE = 5
_VERDICT_FIELDS = (
    "slow",
    "unanswered",
    "cause",
    "culprit",
    "delay_ns",
    "share",
    "exchange",
    "advice",
)
_TIMES = pa.schema(dict.fromkeys(("exchange", "ts", "dur"), pa.int64()))


@dataclass(frozen=True)
class SlowExchange:
    """`parts` add up to `dur`, largest first."""

    exchange: int
    ts: int
    dur: int
    parts: list[WaitTotal]


@dataclass(frozen=True)
class Latency:
    """Unless it says otherwise, a field is about the first of `verdicts`."""

    # By rank. Of very many services, only the busiest are judged.
    verdicts: list[Verdict]
    service_count: int
    # Without any verdict, this says why.
    no_verdict: str | None
    # Of all services. Drops, and those that delayed the first one's slow exchanges, come first.
    findings: list[Finding]
    caveats: list[str]
    # Without any answered exchange, these are the steps of packets that go one way.
    steps: list[Step]
    # Where to find the worst case in Wireshark.
    worst_case: list[str] = field(default_factory=list)
    # `exchange`, `ts` and `dur` of the answered exchanges.
    round_trips: SpooledRows | None = None
    histogram: list[Bin] = field(default_factory=list)
    slowest: list[SlowExchange] = field(default_factory=list)
    endpoints: list[Endpoint] = field(default_factory=list)

    @property
    def services(self) -> list[Service]:
        return [verdict.evidence.service for verdict in self.verdicts]


def explain(
    tables: Tables, whole: Tables, where: str | None
) -> tuple[list[Verdict], Traffic, Culprits]:
    """Judge the services of the exchanges in `tables` that meet the SQL condition `where`.

    If `tables` is a selection, `whole` is the trace from before it, so that an exchange at the
    edge of a time window keeps all of its parts.
    """
    traffic = gather(tables, whole, where)
    verdicts, culprits = judge(traffic.evidence), Culprits(whole, traffic.exchanges)
    findings = {finding.id: finding for finding in all_findings(whole)}
    for verdict in verdicts:
        word(verdict, findings, culprits)
    for verdict in verdicts[:_VERDICTS_WITH_CODE]:
        culprits.name_code(verdict)
    # A connection that was slow to open has its first exchange as the worst case.
    worst = [verdict.worst for verdict in verdicts]
    wanted = np.array([c if e is None and c is not None else NONE for e, c in worst], np.int64)
    firsts = np.full(len(wanted), NEVER)
    for batch in traffic.exchanges if (wanted != NONE).any() else ():
        rows = find(to_numpy(batch["connection"], NEVER), wanted)
        np.minimum.at(firsts, rows[rows != NONE], to_numpy(batch["exchange"])[rows != NONE])
    for verdict, (exchange, connection), first in zip(
        verdicts, worst, firsts.tolist(), strict=True
    ):
        verdict.exchange, verdict.connection = exchange if first == NEVER else first, connection
    return verdicts, traffic, culprits


def _explain_spans(tables: Tables, whole: Tables) -> "TracedServices | None":
    if not tables.has_rows("spans"):
        return None
    from tracekit.analysis.latency import traced, traced_wording

    services = traced.judge_spans(tables, whole)
    for verdict in services.verdicts:
        traced_wording.word(verdict)
    return services if services.verdicts else None


def derive_verdicts(tables: Tables, sink: DerivedSink) -> None:
    verdicts, traffic, _ = explain(tables, tables, None)
    count = traffic.service_count
    if not verdicts and (traced := _explain_spans(tables, tables)):
        verdicts, count = traced.verdicts, traced.count
    sink.report(MANY_SERVICES, max(count - MOST_SERVICES, 0))
    rows = [verdict_row(verdict) | {"rank": rank} for rank, verdict in enumerate(verdicts, start=1)]
    table = pa.RecordBatch.from_pylist(rows, tables.schema("verdicts"))
    sink.emit("verdicts", dict(zip(table.schema.names, table.columns, strict=True)))


def verdict_row(verdict: Verdict) -> dict[str, Any]:
    """Return its row of `verdicts`, but for the rank."""
    service = verdict.evidence.service
    return {
        "protocol": service.protocol or None,
        "dst": service.dst,
        "dst_port": service.dst_port,
        "exchanges": service.count,
        **{name: getattr(verdict, name) for name in _VERDICT_FIELDS},
        "message": f"{verdict.headline} {verdict.details}".strip(),
        "_connection": verdict.connection,
        "_trace_id": verdict.trace_id,
    }


def summarise_latency(
    tables: Tables, whole: Tables | None = None, where: str | None = None, slowest: int = 3
) -> Latency:
    """Add to what `explain` says the figures that support its first verdict."""
    whole = whole or tables
    verdicts, traffic, culprits = explain(tables, whole, where)
    if not verdicts and where is None and (traced := _explain_spans(tables, whole)):
        return _latency_of_spans(traced, whole)
    findings = _findings(tables, whole, None if where is None else ids_of(traffic.exchanges))
    count = max(len(verdicts), traffic.service_count * (traffic.service_count > MOST_SERVICES))
    worst_case = _worst_case(whole, verdicts[0], traffic) if verdicts and verdicts[0].lost else []
    if not verdicts or not (service := verdicts[0].evidence.service).answered:
        steps = one_way_steps(tables) if where is None else []
        why = None if verdicts else _why_no_verdict(tables, whole, where is not None)
        notes = caveats(whole, steps) if verdicts or steps else left_out(whole)
        return Latency(verdicts, count, why, findings, notes, steps, worst_case)

    own = exchanges_of(service, traffic.exchanges)
    round_trips = SpooledRows(_TIMES, (batch.select(_TIMES.names).drop_null() for batch in own))
    slow = ids_of(filtered(rows, to_numpy(rows["dur"]) > service.slow_ns) for rows in round_trips)
    steps = exchange_steps(whole, service, ids_of(round_trips), slow)
    delays = {number for group in verdicts[0].groups for number in group.findings}
    findings.sort(key=lambda finding: finding.code != "drops" and finding.id not in delays)
    return Latency(
        verdicts,
        count,
        None,
        findings,
        caveats(whole, steps),
        steps,
        worst_case,
        round_trips,
        histogram(service.times),
        _slowest(whole, round_trips, slowest),
        culprits.endpoints(service),
    )


def _latency_of_spans(traced: "TracedServices", tables: Tables) -> Latency:
    first, service = traced.verdicts[0], traced.verdicts[0].evidence.service
    untimed = sum(batch["ts"].null_count for batch in tables.batches("spans", ["ts"]))
    notes = [f"Left out: {counted(untimed, 'span')} without a start."] if untimed else []
    return Latency(
        traced.verdicts,
        traced.count,
        no_verdict=None,
        findings=[],
        caveats=[*notes, *left_out(tables)],
        steps=[],
        worst_case=[f"The worst case is `--trace-id {first.trace_id}`."] if first.lost else [],
        round_trips=SpooledRows(_TIMES, traced.round_trips(service)) if service.answered else None,
        histogram=histogram(service.times) if service.answered else [],
    )


def _worst_case(tables: Tables, verdict: Verdict, traffic: Traffic) -> list[str]:
    if verdict.exchange is not None:
        facts = find_row(tables, "exchange", verdict.exchange)
        named = f"The worst case is `--exchange {verdict.exchange}`."
        return [" ".join([named, *frames_of(tables, facts)[:1]]), wireshark_filter(facts)]
    for batch in traffic.connections:
        for row in filtered(batch, to_numpy(batch[0]) == verdict.connection).to_pylist():
            return [f"The worst case is `--connection {row['connection']}`.", wireshark_filter(row)]
    return []


def _why_no_verdict(tables: Tables, whole: Tables, is_filtered: bool) -> str:
    if is_filtered and tables.has_rows("exchanges"):
        return "No exchange meets the condition. `--format csv` without it shows their columns."
    if whole.has_rows("exchanges"):
        return "No exchange is left in the selected part of the trace."
    if any(row["requests"] for row in whole.rows("_unpaired")):
        return (
            "No reply could be tied to its request, as several were in flight at once, with "
            "nothing in them that tracekit can match."
        )
    if whole.has_rows("journeys"):
        return "These packets hold no request with a reply, so there is no latency to explain."
    if whole.has_rows("spans"):
        return "No span here is a request: none with a start is a root, a server's or a consumer's."
    if whole.has_rows("packets"):
        return "No packet could be followed: none is IP with a time, or --no-correlate is set."
    return (
        "There are no packets here, so there is no latency to explain. Add a capture of the "
        "traffic: `tracekit record-script` prints a script that makes one."
    )


def _findings(tables: Tables, whole: Tables, exchanges: IdSet | None) -> list[Finding]:
    """List those with a case in the selected time, and in `exchanges` if any are given."""
    findings = all_findings(whole)
    if exchanges is not None:
        kept = set(delay_by_finding(whole, exchanges))
    elif tables is not whole:
        kept = set(unique(to_numpy(tables.table("_finding_cases", ["finding"])[0])).tolist())
    else:
        return findings
    return [
        replace(finding, message=f"{finding.message} These figures are for the whole trace.")
        for finding in findings
        if finding.id in kept
    ]


def slowest_of(round_trips: SpooledRows, count: int) -> pa.Table:
    """Return the `count` slowest, slowest first. Of equals, the earlier row comes first."""
    kept = round_trips.schema.empty_table()
    for batch in round_trips:
        kept = pa.concat_tables([kept, pa.table(batch)])
        kept = kept.take(np.argsort(-to_numpy(kept["dur"]), kind="stable")[:count])
    return kept


def _slowest(tables: Tables, round_trips: SpooledRows, count: int) -> list[SlowExchange]:
    chosen = slowest_of(round_trips, count)
    waits = list(rows_of(ids_of(chosen.to_batches()), tables, "waits", WAIT_COLUMNS))
    return [
        SlowExchange(**row, parts=total_waits(_own(waits, row["exchange"])))
        for row in chosen.to_pylist()
    ]


def _own(waits: Sequence[pa.RecordBatch], exchange: int) -> Iterator[pa.RecordBatch]:
    return (filtered(batch, to_numpy(batch["exchange"]) == exchange) for batch in waits)
