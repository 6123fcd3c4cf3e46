"""The whole answer to "why was it slow?", for the screen and for the report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency import sentences
from tracekit.analysis.latency.causes import WAIT_COLUMNS, Cause, total_causes
from tracekit.analysis.latency.caveats import caveats
from tracekit.analysis.latency.distribution import Bin, histogram
from tracekit.analysis.latency.exchanges import ids_of, read_exchanges
from tracekit.analysis.latency.findings import Finding, all_findings, delay_by_finding
from tracekit.analysis.latency.services import COLUMNS, Service, exchanges_of, find_services
from tracekit.analysis.latency.steps import Step, exchange_steps, one_way_steps
from tracekit.columns.arrow import filtered, is_valid, to_numpy
from tracekit.columns.groups import IdSet
from tracekit.columns.spool import SpooledRows
from tracekit.model.queries import rows_of
from tracekit.model.tables import Tables

# Steady round trips below this are no reason to record more.
_QUICK_NS = 1_000_000
_TIMES = pa.schema(dict.fromkeys(("exchange", "ts", "dur"), pa.int64()))


@dataclass(frozen=True)
class SlowExchange:
    """`parts` add up to `dur`, largest first."""

    exchange: int
    ts: int
    dur: int
    parts: list[Cause]


@dataclass(frozen=True)
class Latency:
    """Unless it says otherwise, a field is about the first of `services`."""

    # A few sentences, which are enough by themselves.
    diagnosis: list[str]
    # Of all services. Drops, and those that delayed the first one's slow exchanges, come first.
    findings: list[Finding]
    caveats: list[str]
    # Without any answered exchange, these are the steps of packets that go one way.
    steps: list[Step]
    # The one with most slow exchanges comes first. Of very many, only the busiest are listed.
    services: list[Service] = field(default_factory=list)
    service_count: int = 0
    # `exchange`, `ts` and `dur` of the answered exchanges.
    round_trips: SpooledRows | None = None
    histogram: list[Bin] = field(default_factory=list)
    # Of the slow exchanges, or of all if none is slow; largest first.
    causes: list[Cause] = field(default_factory=list)
    slowest: list[SlowExchange] = field(default_factory=list)


def summarise_latency(
    tables: Tables, whole: Tables | None = None, where: str | None = None, slowest: int = 3
) -> Latency:
    """Explain the exchanges in `tables` that meet the SQL condition `where`.

    If `tables` is a selection, give the trace from before it as `whole`, so that an exchange at
    the edge of a time window keeps all of its parts.
    """
    whole = whole or tables
    exchanges = read_exchanges(tables, COLUMNS, where)
    services, service_count = find_services(exchanges, whole)
    findings = _findings(tables, whole, None if where is None else ids_of(exchanges))
    if not services or services[0].round_trip is None:
        steps = one_way_steps(tables) if where is None else []
        diagnosis = [sentences.traffic_sentence(service) for service in services[:1]]
        diagnosis += _losses(whole, exchanges, findings)
        diagnosis = diagnosis or [sentences.no_exchange_sentence(tables, whole, where is not None)]
        notes = caveats(whole, steps) if services or steps else []
        return Latency(diagnosis, findings, notes, steps, services, service_count)

    service = services[0]
    assert service.round_trip is not None
    own = exchanges_of(service, exchanges)
    round_trips = SpooledRows(_TIMES, (batch.select(_TIMES.names).drop_null() for batch in own))
    answered = ids_of(round_trips)
    slow = ids_of(filtered(rows, to_numpy(rows["dur"]) > service.slow_ns) for rows in round_trips)
    steps = exchange_steps(whole, service, answered, slow)
    explained = slow if service.slow else answered
    causes = total_causes(rows_of(explained, whole, "waits", WAIT_COLUMNS))
    delays = delay_by_finding(whole, explained)
    findings.sort(key=lambda finding: finding.code != "drops" and finding.id not in delays)
    why = sentences.why_sentence(findings, delays, causes)
    is_worth_more = service.slow or service.round_trip.p50 >= _QUICK_NS
    lines = [
        sentences.traffic_sentence(service),
        sentences.round_trip_sentence(service.point, service.round_trip),
        sentences.tail_sentence(service, causes),
        why or sentences.where_sentence(steps),
        *_losses(whole, exchanges_of(service, exchanges), findings),
        sentences.gap_sentence(causes, whole) if is_worth_more and not why else None,
    ]
    return Latency(
        list(filter(None, lines)),
        findings,
        caveats(whole, steps),
        steps,
        services,
        service_count,
        round_trips,
        histogram(service.times),
        causes,
        _slowest(whole, round_trips, slowest),
    )


def _findings(tables: Tables, whole: Tables, exchanges: IdSet | None) -> list[Finding]:
    """List those with a case in the selected time, and in `exchanges` if any are given."""
    findings = all_findings(whole)
    if exchanges is not None:
        kept = set(delay_by_finding(whole, exchanges))
    elif tables is not whole:
        kept = set(np.unique(to_numpy(tables.table("_finding_cases", ["finding"])[0])).tolist())
    else:
        return findings
    return [
        replace(finding, message=f"{finding.message} These figures are for the whole trace.")
        for finding in findings
        if finding.id in kept
    ]


def _losses(
    tables: Tables, exchanges: Iterable[pa.RecordBatch], findings: Sequence[Finding]
) -> list[str]:
    """Name the largest drop that left some of these exchanges unanswered."""
    unanswered = ids_of(filtered(batch, ~is_valid(batch["dur"])) for batch in exchanges)
    touched = delay_by_finding(tables, unanswered)
    return [f"Unanswered: {f.cause}" for f in findings if f.code == "drops" and f.id in touched][:1]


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
        SlowExchange(**row, parts=total_causes(_own(waits, row["exchange"])))
        for row in chosen.to_pylist()
    ]


def _own(waits: Sequence[pa.RecordBatch], exchange: int) -> Iterator[pa.RecordBatch]:
    return (batch.filter(to_numpy(batch["exchange"]) == exchange) for batch in waits)
