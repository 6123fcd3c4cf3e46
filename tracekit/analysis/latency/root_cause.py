"""Where a verdict's cause lies: down which chain of calls, and with which container or request."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.services import Service
from tracekit.analysis.latency.waits import WaitTotal
from tracekit.columns.arrow import filtered, is_in, to_numpy
from tracekit.columns.groups import IdSet, distinct_values
from tracekit.columns.rows import NONE
from tracekit.model.queries import exchanges_by_id, rows_of
from tracekit.model.tables import Tables
from tracekit.model.topology import container_name
from tracekit.text import format_latency, format_percent

_COLUMNS = (
    *("dur", "kind", "reason", "_holder", "_call"),
    *("holder_machine", "holder_domain", "holder_tid", "_holder_exchange"),
)
# The longest waits stand for the rest. It bounds the memory.
_MOST_WAITS = 4096


class RootCause:
    """Looks at the waits of a service's `exchanges` that have the kind and holder of `main`."""

    def __init__(self, tables: Tables, service: Service, exchanges: IdSet, main: WaitTotal) -> None:
        self._tables, self._service, self._exchanges, self._main = tables, service, exchanges, main

    @cached_property
    def calls(self) -> list[int]:
        """The calls to backends in which those waits were spent."""
        if not self._tables.has_rows("_calls"):
            return []
        return [row["_call"] for row in self._waits if row["_call"] is not None]

    @cached_property
    def culprit(self) -> str | None:
        """Add to a holder its container, and to that of a lock the request that it served."""
        main = self._main
        if self._end:
            return f"{main.culprit} {self._end[1]}"
        if main.holder is None or (main.kind != "thread_runnable" and main.cause != "lock"):
            return main.culprit
        name = f"{main.holder} ({self._container})" if self._container else main.holder
        return f"{self._request[0]} in {name}" if self._request else name

    def sentences(self) -> Iterator[str]:
        main = self._main
        if main.kind == "throttled":
            yield self._limit()
        elif main.kind == "thread_runnable" and self._container:
            yield f"{main.holder} runs in {self._container}."
        elif main.cause == "lock" and self._request:
            yield "The holder was serving {} for {} of that time.".format(*self._request)
        if self._chain:
            path = " → ".join([self._service.name, *self._chain])
            yield f"The time was spent in calls: {path}."
        if self._end:
            yield "The {} here is {}.".format(*self._end)
        if main.reason == "inferred" and self.calls and main.kind == "backend":
            yield "That is inferred from which calls coincided with the slow requests."
        elif main.reason == "inferred":
            yield "That is inferred, as the captures do not show it directly."

    @cached_property
    def _waits(self) -> list[dict[str, Any]]:
        """The longest comes first."""
        main, kept = self._main, None
        for batch in rows_of(self._exchanges, self._tables, "waits", _COLUMNS):
            is_main = is_in(batch["kind"], main.kind)
            is_main &= is_in(batch["_holder"], main.holder) if main.holder else True
            rows = pa.table(filtered(batch, is_main))
            rows = rows if kept is None else pa.concat_tables([kept, rows])
            kept = rows.take(np.argsort(-to_numpy(rows["dur"]), kind="stable")[:_MOST_WAITS])
        return [] if kept is None else kept.to_pylist()

    @cached_property
    def _container(self) -> str | None:
        """The container of the thread that held up most. A guest is named already."""
        if self._main.holder is None:
            return None
        held: Counter[tuple[str, int]] = Counter()
        for row in self._waits:
            if row["holder_domain"] is None:
                held[row["holder_machine"], row["holder_tid"]] += row["dur"]
        threads = {(row["machine"], row["tid"]): row for row in self._tables.rows("_threads")}
        cgroup = threads.get(held.most_common(1)[0][0], {}).get("cgroup") if held else None
        return container_name(cgroup) if cgroup not in (None, "/") else None

    @cached_property
    def _request(self) -> tuple[str, str] | None:
        """The endpoint that a lock's holders served for most of the time, and its share."""
        ids = np.array([row["_holder_exchange"] or NONE for row in self._waits], np.int64)
        if not (ids != NONE).any():
            return None
        served: Counter[str | None] = Counter()
        names = exchanges_by_id(self._tables, ids, ["_endpoint"])["_endpoint"].to_pylist()
        for name, row in zip(names, self._waits, strict=True):
            served[name] += row["dur"]
        name, time = served.most_common(1)[0]
        return (
            (name, format_percent(time, served.total()))
            if name and 2 * time > served.total()
            else None
        )

    @cached_property
    def _end(self) -> tuple[str, str] | None:
        """If TCP's culprit is an end of a call to a backend: that end, and its name."""
        *_, client, server = ["", self._service.name, *self._chain]
        for end, name in (("client", client), ("server", server)):
            if self._main.holder is None and (self._main.culprit or "").endswith(end):
                return (end, name) if self._chain else None
        return None

    @cached_property
    def _chain(self) -> list[str]:
        """Name the services down to the call with the longest wait, if most time was in calls."""
        in_calls = sum(row["dur"] for row in self._waits if row["_call"]) if self.calls else 0
        if not in_calls or 2 * in_calls <= sum(row["dur"] for row in self._waits):
            return []
        chain: list[str] = []
        exchange = self.calls[0]
        while not self._exchanges.contains(ids := np.array([exchange]))[0]:
            batches = rows_of(IdSet([ids]), self._tables, "_calls", ["caller", "callee"])
            if not (calls := [row for batch in batches for row in batch.to_pylist()]):
                break
            chain.insert(0, calls[0]["callee"])
            exchange = calls[0]["caller"]
        # The headline has named a backend that was called directly.
        return [] if chain == [self._main.holder] else chain

    def _limit(self) -> str:
        for batch in self._tables.batches(
            "_throttles", ["name", "period_ns", "quota_ns", "domain"]
        ):
            for name, period, quota, guest in distinct_values(batch, batch.schema.names)[1]:
                # A guest's limit has a finding, which says as much.
                if name == self._main.holder and period and guest is None:
                    every = f"every {format_latency(period)}"
                    if not quota:
                        return f"Its waits end {every}, which is the quota's period."
                    used = format_latency(quota)
                    return f"Its waits imply a quota of about {used} of CPU time in {every}."
        return ""
