"""Who is behind a verdict's cause, where its waits do not say so themselves."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.code import code_of_service
from tracekit.analysis.latency.exchanges import ids_of
from tracekit.analysis.latency.root_cause import RootCause
from tracekit.analysis.latency.services import Service, exchanges_of
from tracekit.analysis.latency.setbacks import places_of_drops
from tracekit.analysis.latency.verdicts import Scope, Verdict
from tracekit.analysis.latency.waits import WaitTotal
from tracekit.columns.arrow import filtered, is_in, is_valid, to_numpy
from tracekit.columns.groups import rows_by_group
from tracekit.columns.intervals import Coverage, union
from tracekit.columns.spool import SpooledRows
from tracekit.model.catalog.waits import KINDS
from tracekit.model.tables import Tables
from tracekit.text import format_percent

_SEE_OFF_CPU = "See where it slept with `tracekit profile --off-cpu --slowest 10`."
# An endpoint stands out if it has most of the slow time, and this many times its share of requests.
_DISPROPORTION = 1.5
# A function is worth working on from this share of the server's time on, and its culprit from half.
_LEAST_CODE_SHARE = 0.2
# An endpoint holds up the others if this share of its requests are slow, at least so many, and this
# share of all the slow requests' time falls in theirs.
_ALWAYS, _FEWEST_BLOCKING, _BEHIND_SHARE = 0.9, 3, 0.8


@dataclass
class Endpoint:
    """A service's parsed requests of one name, with `{id}` for each id in a path."""

    name: str
    count: int = 0
    errors: int = 0
    slow: int = 0
    slow_total: int = 0
    total: int = 0
    longest: int = 0


class Culprits:
    def __init__(self, tables: Tables, exchanges: SpooledRows) -> None:
        self.tables, self._exchanges = tables, exchanges
        self._endpoints: dict[int, list[Endpoint]] = {}

    def of(self, verdict: Verdict, main: WaitTotal) -> tuple[str | None, str]:
        """Return the culprit, and a sentence about it if the wait's own clause lacks it."""
        service = verdict.evidence.service
        exchanges = ids_of(exchanges_of(service, self._exchanges))
        root = RootCause(self.tables, service, exchanges, main)
        because = " ".join(filter(None, root.sentences()))
        if verdict.cause == "loss":
            exchanges.add(np.array(root.calls, np.int64))
            if places := Counter(places_of_drops(self.tables, exchanges).values()):
                return places.most_common(1)[0][0], because
        if verdict.cause == "server" and (endpoints := self.endpoints(service)):
            is_tail = verdict.scope == Scope.TAIL
            spent = [each.slow_total if is_tail else each.total for each in endpoints]
            top, count = endpoints[int(np.argmax(spent))], sum(each.count for each in endpoints)
            share = max(spent) / max(sum(spent), 1)
            if share > max(0.5, _DISPROPORTION * top.count / count):
                return top.name, (
                    f"{top.name} has {format_percent(share, 1)} of that time, in "
                    f"{format_percent(top.count, count)} of the requests."
                )
            if is_tail and (name := self._blocking_endpoint(service)):
                return name, (
                    f"{name} is nearly always slow, and most of that time was in it or behind it, "
                    "to judge by when the other slow requests came."
                )
        return root.culprit, because

    def _blocking_endpoint(self, service: Service) -> str | None:
        """Find the one slow endpoint that holds up the others, as it can in an event loop."""
        always = [
            each.name
            for each in self.endpoints(service)
            if each.slow >= max(_ALWAYS * each.count, _FEWEST_BLOCKING)
        ]
        if len(always) != 1:
            return None
        parts = []
        for rows in exchanges_of(service, self._exchanges):
            slow = filtered(rows, to_numpy(rows["dur"], 0) > service.slow_ns)
            parts.append(
                (to_numpy(slow["ts"]), to_numpy(slow["dur"]), is_in(slow["_endpoint"], *always))
            )
        starts, durations, is_own = map(np.concatenate, zip(*parts, strict=True))
        ends = starts + durations
        blocked = Coverage.of(
            union(zip(starts[is_own].tolist(), ends[is_own].tolist(), strict=True))
        )
        is_behind = blocked.within(starts, ends).sum() > _BEHIND_SHARE * durations.sum()
        return always[0] if is_behind else None

    def name_code(self, verdict: Verdict) -> None:
        """Add to a worded verdict the code that its slow requests ran or slept in."""
        if verdict.scope not in (Scope.TAIL, Scope.ALL) or verdict.setback:
            return
        service = verdict.evidence.service
        slow_ns = service.slow_ns if verdict.scope == Scope.TAIL else None
        places = code_of_service(self.tables, exchanges_of(service, self._exchanges), slow_ns)
        verdict.details = " ".join([verdict.details, *(place.sentence() for place in places)])
        if verdict.cause != "server":
            return
        if places and places[0].total_ns > _LEAST_CODE_SHARE * verdict.lost["server"]:
            verdict.advice = places[0].advice
            is_endpoint = any(each.name == verdict.culprit for each in self.endpoints(service))
            if not is_endpoint and 2 * places[0].total_ns > verdict.lost["server"]:
                verdict.culprit = places[0].function or verdict.culprit
        elif verdict.advice == KINDS["thread_blocked"].advice:
            from tracekit.analysis.profile.off_cpu import has_switch_stacks

            if has_switch_stacks(self.tables):
                verdict.advice = _SEE_OFF_CPU

    def endpoints(self, service: Service) -> list[Endpoint]:
        """List a service's endpoints, the one with the most time first."""
        if id(service) not in self._endpoints:
            found: dict[str, Endpoint] = {}
            for rows in exchanges_of(service, self._exchanges):
                _add_requests(found, filtered(rows, is_valid(rows["_endpoint"])), service.slow_ns)
            self._endpoints[id(service)] = sorted(found.values(), key=lambda each: -each.total)
        return self._endpoints[id(service)]


def _add_requests(found: dict[str, Endpoint], requests: pa.RecordBatch, slow_ns: int) -> None:
    durations, errors = to_numpy(requests["dur"], 0), to_numpy(requests["_error"], 0)
    for (name,), rows in rows_by_group(requests, ["_endpoint"]):
        endpoint, own = found.setdefault(name, Endpoint(name)), durations[rows]
        endpoint.count += len(rows)
        endpoint.errors += int(errors[rows].sum())
        endpoint.slow += int((own > slow_ns).sum())
        endpoint.slow_total += int(own[own > slow_ns].sum())
        endpoint.total += int(own.sum())
        endpoint.longest = max(endpoint.longest, int(own.max()))
