"""Who is behind a verdict's cause, where its waits do not say so themselves."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.causes import Cause
from tracekit.analysis.latency.code import code_of_service
from tracekit.analysis.latency.exchanges import ids_of
from tracekit.analysis.latency.root_cause import RootCause
from tracekit.analysis.latency.services import Service, exchanges_of
from tracekit.analysis.latency.setbacks import places_of_drops
from tracekit.analysis.latency.verdicts import Scope, Verdict
from tracekit.analysis.profile.off_cpu import has_switch_stacks
from tracekit.columns.arrow import filtered, is_valid, to_numpy
from tracekit.columns.groups import rows_by_group
from tracekit.columns.spool import SpooledRows
from tracekit.model.catalog.waits import KINDS
from tracekit.model.tables import Tables
from tracekit.text import format_percent

# An endpoint stands out if it has most of the slow time, and this many times its share of requests.
_DISPROPORTION = 1.5
# A function is worth working on from this share of the server's time on, and its culprit from half.
_LEAST_CODE_SHARE = 0.2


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

    def of(self, verdict: Verdict, main: Cause) -> tuple[str | None, str]:
        """Return the culprit, and a sentence about it if the wait's own clause lacks it."""
        service = verdict.evidence.service
        exchanges = ids_of(exchanges_of(service, self._exchanges))
        root = RootCause(self.tables, service, exchanges, main)
        because = " ".join(filter(None, root.sentences()))
        if verdict.cause == "loss":
            exchanges.add(np.array(root.calls, np.int64))
            for place, _ in Counter(places_of_drops(self.tables, exchanges).values()).most_common(
                1
            ):
                return place, f"{because} Packets were dropped {place}.".lstrip()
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
        return root.culprit, because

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
        elif verdict.advice == KINDS["thread_blocked"].advice and has_switch_stacks(self.tables):
            verdict.advice = "See where it slept with `tracekit profile --off-cpu --slowest 10`."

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
