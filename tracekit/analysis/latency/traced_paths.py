"""Dividing a request's time among the spans on its critical path."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import pyarrow as pa

from tracekit.analysis.requests.critical_path import Node, forest, own_times, usual_cause
from tracekit.analysis.requests.tree import parent_rows
from tracekit.model.catalog.spans import PATH_ID
from tracekit.model.tables import Tables

# A span lies on the path of every request above it. So many visits take about a second.
_MOST_VISITS = 500_000

# Whom a client's span called, by OpenTelemetry's attributes of today and of earlier versions.
NAME_OF_PEER = "coalesce({})".format(
    ", ".join(
        f"""(attributes ->> '$."{name}"')"""
        + (f""" || coalesce(':' || (attributes ->> '$."{port}"'), '')""" if port else "")
        for name, port in (
            ("peer.service", None),
            ("server.address", "server.port"),
            ("net.peer.name", "net.peer.port"),
            ("network.peer.address", "network.peer.port"),
            ("db.system.name", None),
            ("db.system", None),
        )
    )
)
_SPANS = f"""
select trace_id, span_id, parent_id, ts, dur, service, name, kind, status, exchange,
       case when kind = 'client' then {NAME_OF_PEER} end as peer
from spans semi join wanted using (trace_id) order by ts, span_id, kind, dur, service, name
"""


class Site(NamedTuple):
    """Where time went: a kind of wait, the service that took it or was called, and the span."""

    kind: str
    service: str | None = None
    name: str | None = None
    # The service has no span of its own, so `name` is that of its caller's.
    is_untraced: bool = False


TOO_LARGE, UNALIGNED = Site("unexplained", name="too large"), Site("unexplained", name="unaligned")
UNFINISHED = Site("unexplained", name="unfinished")


class Paths:
    """The trees of some traces."""

    def __init__(self, tables: Tables, trace_ids: Sequence[str]) -> None:
        self._trace_ids, self._visits = set(trace_ids), 0
        self._nodes: dict[tuple[str, str, int], Node] = {}
        wanted = pa.table({"trace_id": pa.array(trace_ids, pa.string())})
        for spans in tables.sql(_SPANS, wanted=wanted).combine_chunks().to_batches():
            unvisited = forest(spans.to_pylist(), parent_rows(spans).tolist())
            while unvisited:
                node = unvisited.pop()
                self._nodes[node.span["trace_id"], node.span["span_id"], node.start] = node
                unvisited += node.children

    def divide(
        self, request: Mapping[str, Any], chains: dict[Site, list[str]]
    ) -> Counter[Site] | None:
        """Return a request's time by site, and add how each is reached. None is past a limit."""
        if request["trace_id"] not in self._trace_ids or self._visits > _MOST_VISITS:
            return None
        entry = self._nodes.get((request["trace_id"], request["span_id"], request["ts"]))
        if entry is None:
            return Counter({UNFINISHED: request["dur"]})
        is_timed_by_caller = entry.above and entry.above.span["kind"] == "client"
        root = entry.above if entry.above and is_timed_by_caller else entry
        root = root if root.end - root.start >= entry.end - entry.start else entry
        own: Counter[Node] = Counter()
        for node, start, end in own_times(root):
            own[node] += end - start
        self._visits += sum(1 + len(node.children) for node in own)
        sites: Counter[Site] = Counter()
        for node, ns in (+own).items():
            for site, part in _sites(node, ns, entry.span["service"]):
                sites[site] += part
                if site not in chains and site.kind != "running":
                    chains[site] = self._chain(entry, node) if node is not root else []
        return +sites or Counter({UNFINISHED: request["dur"]})

    def _chain(self, entry: Node, node: Node) -> list[str]:
        services = [node.span["service"]]
        while node is not entry and node.above:
            node = node.above
            services.append(node.span["service"])
        self._visits += len(services)
        return [name for name, _ in groupby(reversed(services)) if name]


def _sites(node: Node, ns: int, service: str | None) -> Iterator[tuple[Site, int]]:
    span, cause = node.span, usual_cause(node)
    name = span["name"]
    for _ in range(2 if name else 0):
        name = re.sub(PATH_ID, r"/{id}\2", name)
    if cause == "untraced":
        yield Site("backend", span["peer"], name, is_untraced=True), ns
    elif cause == "work":
        kind = "running" if span["service"] == service else "backend"
        yield Site(kind, span["service"], name), ns
    else:
        # Lengths need no common clock. Any more than their difference comes from one that is off.
        server = max(node.children, key=lambda child: child.end - child.start)
        gap = max(node.end - node.start - (server.end - server.start), 0)
        yield Site("network", server.span["service"], name), min(ns, gap)
        yield UNALIGNED, ns - min(ns, gap)
