"""The verdicts of span files: a service is its name, and critical paths divide its requests' time.

Every request is timed and counted. Paths are walked only for services that lost time and, in a
large file, only for a sample, in which a request's chance grows with its time (priority sampling).
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.evidence import Evidence
from tracekit.analysis.latency.services import MOST_SERVICES, Service
from tracekit.analysis.latency.setbacks import Setback
from tracekit.analysis.latency.traced_paths import NAME_OF_PEER, TOO_LARGE, Paths, Site
from tracekit.analysis.latency.verdicts import Verdict, judge
from tracekit.analysis.requests.endpoints import SERVED, TIMED
from tracekit.columns.arrow import filtered, is_in, is_valid, nullable, to_numpy
from tracekit.columns.groups import rows_by_group
from tracekit.columns.spool import SpooledRows
from tracekit.model.queries import by_partition
from tracekit.model.tables import Tables

NAMELESS = "unknown service"
# This many of a service's slow requests, and of its usual ones, give a share to 7 points.
_SAMPLE = 200
# Each is a Python object, and so many take about a second.
_MOST_SPANS, _MOST_CANDIDATES = 100_000, 20_000
# While spans are scarce, a front service gets this many times the sample of a backend.
_FRONT_WEIGHT = 4

# Libraries word these errors as the C library, gRPC or Node.js does.
_FAILURE = """
case when regexp_matches(said, '(?i)connection (was )?(refused|reset)|ECONN(REFUSED|RESET)')
     then 'reset'
     when regexp_matches(said, '(?i)timed? ?out|deadline.?exceeded') then 'unanswered' end
"""
_FAILED_CALLS = f"""
select trace_id, span_id, ts, dur, {_FAILURE} as failure, coalesce({NAME_OF_PEER}, name) as peer
from (
    select trace_id, span_id, ts, dur, name, attributes,
           concat_ws(' ', status_message, attributes ->> '$."error.type"', attributes ->> 'error',
                     events) as said
    from spans where kind = 'client' and status = 'error'
) where failure is not null
"""
# Where the callee has a span that ended, the critical path says more than the error does.
_REQUESTS = f"""
with served as ({SERVED}), failures as (
    select trace_id, arg_max(f, (f.dur, f.ts, f.span_id)) as call from failed f
    anti join timed s on s.trace_id = f.trace_id and s.caller_id = f.span_id
        and s.kind = 'server' and s.dur is not null
    group by all
), fronts as (
    select trace_id, arg_min(service, (ts, -coalesce(dur, 0), service)) as front
    from served group by all
)
select coalesce(service, '{NAMELESS}') as service, s.trace_id, span_id, ts, dur, status,
       (kind = 'server' and service != front)::tinyint as is_called,
       call.failure as failure, call.peer as peer
from served s join fronts using (trace_id)
left join failures f on f.trace_id = s.trace_id and 'error' in (status, caller_status)
    and call.ts <= ts + dur and call.ts + call.dur >= ts
"""
_CANDIDATES = """
with drawn as (
    select number, dur > slow_ns as is_slow, trace_id, span_id, ts, dur,
           dur / ((hash(trace_id) + 1.0) / 2 ** 64) as priority, weight,
           row_number() over (
               partition by number, is_slow order by priority desc, trace_id, span_id, ts
           ) as place
    from requests join suspects using (service) where dur > 0 and failure is null
    qualify place <= {most} + 1
)
select *, place > {most} as is_spare from drawn order by place / weight, number, is_slow
"""
_SIZES = "select trace_id, count(*) from spans semi join wanted using (trace_id) group by all"

Row = dict[str, Any]


@dataclass
class TracedEvidence(Evidence):
    """`sites` divides the time of the usual requests, and that of the slow ones."""

    sites: tuple[Counter[Site], Counter[Site]] = field(
        default_factory=lambda: (Counter(), Counter())
    )
    # How many of each had their paths walked, if that was only a sample.
    sampled: dict[bool, int] = field(default_factory=dict)
    # The services on the way to a site, from this one on.
    chains: dict[Site, list[str]] = field(default_factory=dict)
    # Requests that were answered with an error, and those that another service made.
    errors: int = 0
    calls: int = 0
    # The time and trace of its slowest request, under None, and of each kind of setback.
    worst: dict[str | None, tuple[int, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class TracedServices:
    """`verdicts` are about the busiest of `count` services."""

    verdicts: list[Verdict]
    count: int
    requests: SpooledRows

    def round_trips(self, service: Service) -> Iterator[pa.RecordBatch]:
        """Stream `ts` and `dur` of its answered requests, with `ts` again for want of an id."""
        for batch in self.requests:
            own = _answered(filtered(batch, is_in(batch["service"], service.dst)))
            yield pa.record_batch({"exchange": own["ts"], "ts": own["ts"], "dur": own["dur"]})


def judge_spans(tables: Tables, whole: Tables) -> TracedServices:
    """`tables` may be a selection of `whole`, in which its requests have all of their spans."""
    inputs = {"timed": tables.sql_batches(TIMED), "failed": whole.sql_batches(_FAILED_CALLS)}
    found = by_partition(tables, _REQUESTS, "trace_id", "ts, trace_id, span_id, dur", **inputs)
    requests = SpooledRows(found.schema, found)
    busiest = tables.sql(
        f"select service, count(*) over () from requests group by service "
        f"order by count(*) desc, service limit {MOST_SERVICES}",
        requests=requests,
    )
    names = busiest[0].to_pylist()
    evidence = {
        name: TracedEvidence(Service("", name, None, application="traced")) for name in names
    }
    for add in (_count, _sort):
        for batch in requests:
            for (name,), rows in rows_by_group(batch, ["service"]):
                if name in evidence:
                    add(evidence[name], batch.take(nullable(rows)))
    # Time that is healthy as one cause is healthy however it divides.
    for each in evidence.values():
        each.is_backend = 2 * each.calls > each.service.count
        _charge(
            each, [Counter({Site("running"): group.total}) for group in (each.usual, each.slow)]
        )
    suspects = [evidence[v.evidence.service.dst] for v in judge([*evidence.values()]) if v.lost]
    if suspects:
        _walk_paths(whole, requests, suspects)
    count = busiest[1][0].as_py() if names else 0
    return TracedServices(judge([*evidence.values()]), count, requests)


def _answered(requests: pa.RecordBatch) -> pa.RecordBatch:
    return filtered(requests, is_valid(requests["dur"]) & ~is_valid(requests["failure"]))


def _count(evidence: TracedEvidence, requests: pa.RecordBatch) -> None:
    service, answered = evidence.service, _answered(requests)
    ts, dur = to_numpy(requests["ts"]), to_numpy(requests["dur"], 0)
    service.count += len(requests)
    service.times.add(to_numpy(answered["dur"]))
    service.first_ts = min(service.first_ts, int(ts.min()))
    service.last_ts = max(service.last_ts, int((ts + dur).max()))
    evidence.left_out["cut_off"] += requests["dur"].null_count
    evidence.errors += int(is_in(answered["status"], "error").sum())
    evidence.calls += int(to_numpy(requests["is_called"], 0).sum())
    for (kind, peer), rows in rows_by_group(requests, ["failure", "peer"]):
        worst = int(dur[rows].max()), requests["trace_id"][rows[dur[rows].argmax()]].as_py()
        if kind:
            known = next((each for each in evidence.setbacks if each.kind == kind), None)
            added = Setback(kind, len(rows), int(dur[rows].sum()), worst[0], None, None, peer)
            others = [each for each in evidence.setbacks if each is not known]
            evidence.setbacks = [*others, _joined(known, added) if known else added]
        evidence.worst[kind] = max(evidence.worst.get(kind, worst), worst)


def _joined(one: Setback, other: Setback) -> Setback:
    """Failures at several peers have no one culprit."""
    culprit = one.culprit if one.culprit == other.culprit else None
    count, total = one.count + other.count, one.total + other.total
    return Setback(one.kind, count, total, max(one.longest, other.longest), None, None, culprit)


def _sort(evidence: TracedEvidence, requests: pa.RecordBatch) -> None:
    dur = to_numpy(_answered(requests)["dur"])
    is_slow = dur > evidence.service.slow_ns
    for group, own in ((evidence.usual, dur[~is_slow]), (evidence.slow, dur[is_slow])):
        group.count, group.total = group.count + len(own), group.total + int(own.sum())


def _charge(evidence: TracedEvidence, weights: Sequence[Counter[Site]]) -> None:
    """Share out the time of its usual requests, and of its slow ones, in proportion to weights."""
    groups = evidence.usual, evidence.slow
    for group, sites, own in zip(groups, evidence.sites, weights, strict=True):
        group.waits, whole = type(group.waits)(), own.total()
        sites.clear()
        for site, weight in (+own).items():
            sites[site] = weight * group.total // whole
            group.waits.add((site.kind, None, None, None, None, None), sites[site])


def _walk_paths(tables: Tables, requests: SpooledRows, suspects: Sequence[TracedEvidence]) -> None:
    candidates = _candidates(tables, requests, suspects)
    wanted = pa.table({"trace_id": pa.array([row["trace_id"] for row in candidates], pa.string())})
    sizes = dict(zip(*tables.sql(_SIZES, wanted=wanted).to_pydict().values(), strict=True))
    paths = Paths(tables, _affordable([row["trace_id"] for row in candidates], sizes))
    walked: dict[tuple[int, bool], list[tuple[int, Counter[Site]]]] = defaultdict(list)
    # The priority of the first request that each sample leaves out.
    thresholds: dict[tuple[int, bool], float] = {}
    for row in candidates:
        sample, suspect = (row["number"], row["is_slow"]), suspects[row["number"]]
        if sample in thresholds:
            continue
        if sizes[row["trace_id"]] > _MOST_SPANS:
            walked[sample].append((row["dur"], Counter({TOO_LARGE: row["dur"]})))
        elif not row["is_spare"] and (sites := paths.divide(row, suspect.chains)):
            walked[sample].append((row["dur"], sites))
        else:
            thresholds[sample] = row["priority"]
            suspect.sampled[row["is_slow"]] = len(walked[sample])
    for number, suspect in enumerate(suspects):
        samples = [(number, is_slow) for is_slow in (False, True)]
        _charge(suspect, [_weighed(walked[each], thresholds.get(each, 0)) for each in samples])


def _candidates(
    tables: Tables, requests: SpooledRows, suspects: Sequence[TracedEvidence]
) -> list[Row]:
    """List requests in the order in which they enter the samples."""
    listed = {
        "number": np.arange(len(suspects)),
        "service": [each.service.dst for each in suspects],
        "slow_ns": [each.service.slow_ns for each in suspects],
        "weight": [1 if each.is_backend else _FRONT_WEIGHT for each in suspects],
    }
    query = _CANDIDATES.format(most=min(_SAMPLE, _MOST_CANDIDATES // (2 * len(suspects))))
    rows: list[Row] = tables.sql(query, requests=requests, suspects=pa.table(listed)).to_pylist()
    return rows


def _affordable(trace_ids: Sequence[str], sizes: dict[str, int]) -> list[str]:
    possible = [each for each in dict.fromkeys(trace_ids) if sizes[each] <= _MOST_SPANS]
    return possible[: int((np.cumsum([sizes[each] for each in possible]) <= _MOST_SPANS).sum())]


def _weighed(sample: Sequence[tuple[int, Counter[Site]]], threshold: float) -> Counter[Site]:
    """A request stands for its own time or, if that is less, for the sample's threshold."""
    weights: Counter[Site] = Counter()
    for dur, sites in sample:
        scale = max(dur, threshold) / sites.total()
        weights.update({site: round(ns * scale) for site, ns in sites.items()})
    return weights or Counter({TOO_LARGE: 1})
