"""Exchanges by the service that they were sent to. Percentiles across services mean little."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.distribution import Distribution, Percentiles, slow_threshold
from tracekit.columns.arrow import filtered, is_in, to_numpy
from tracekit.columns.groups import distinct_values
from tracekit.columns.spool import SpooledRows
from tracekit.model.tables import Tables
from tracekit.text import format_endpoint

COLUMNS = ("ts", "dur", "protocol", "src", "dst", "dst_port", "_point", "_server_point")
# A port scan has a service for each packet. Only the busiest are described.
_MOST_SERVICES = 100
# Points in the machine that answers. Behind any other, the server can be anywhere.
SERVER_LAYERS = ("frontend", "socket")

Key = tuple[Any, ...]
_KEY = ("protocol", "dst", "dst_port")
_BUSIEST = f"""
select protocol, dst, dst_port, count(*) as count, count(*) over () as services,
       count(distinct src) as clients, min(src) as client,
       min(ts) as first_ts, max(ts + coalesce(dur, 0)) as last_ts
from chosen group by protocol, dst, dst_port order by count desc, min(exchange)
limit {_MOST_SERVICES}
"""


@dataclass(frozen=True)
class Service:
    """`name` is like `web:9000`, `where` is the SQL that picks it, and `point` times it."""

    key: Key
    name: str
    where: str
    protocol: str
    clients: str
    point: str
    count: int
    answered: int
    first_ts: int
    last_ts: int
    times: Distribution
    # None if no request was answered.
    round_trip: Percentiles | None
    slow_ns: int | None
    slow: int


def find_services(exchanges: SpooledRows, tables: Tables) -> tuple[list[Service], int]:
    """Return the busiest services, those with most slow exchanges first; and the number of all."""
    busiest = tables.sql(_BUSIEST, chosen=exchanges).to_pylist()
    times = {tuple(row[name] for name in _KEY): Distribution() for row in busiest}
    routes: dict[Key, Counter[Key]] = defaultdict(Counter)
    for batch in exchanges:
        groups, keys = distinct_values(batch, _KEY)
        for group, key in enumerate(keys):
            if key in times:
                own = filtered(batch, groups == group)
                times[key].add(to_numpy(own["dur"].drop_null()))
                taken, points = distinct_values(own, ["_point", "_server_point"])
                routes[key].update(dict(zip(points, np.bincount(taken).tolist(), strict=True)))
    machines = {
        row["point"]: row["machine"]
        for row in tables.rows("points")
        if row["layer"] in SERVER_LAYERS
    }
    found = [
        _describe(key, row, own, routes[key].most_common(1)[0][0], machines)
        for row, (key, own) in zip(busiest, times.items(), strict=True)
    ]
    found.sort(key=lambda service: (not service.answered, -service.slow, -service.count))
    return found, busiest[0]["services"] if busiest else 0


def exchanges_of(service: Service, exchanges: SpooledRows) -> Iterator[pa.RecordBatch]:
    protocol, dst, port = service.key
    for batch in exchanges:
        own = is_in(batch["protocol"], protocol) & is_in(batch["dst"], dst)
        yield filtered(batch, own & (to_numpy(batch["dst_port"]) == (-1 if port is None else port)))


def _describe(
    key: Key, row: dict[str, Any], times: Distribution, route: Key, machines: dict[str, str]
) -> Service:
    (protocol, dst, port), (point, server_point) = key, route
    slow_ns = slow_threshold(times) if times.count else None
    # Seen in one machine only, the requests may as well be leaving it.
    is_inside = server_point in machines and machines.get(point) != machines[server_point]
    return Service(
        key,
        format_endpoint(machines[server_point] if is_inside else dst, port),
        f"protocol = '{protocol}' and dst = '{dst}'"
        + ("" if port is None else f" and dst_port = {port}"),
        protocol,
        row["client"] if row["clients"] == 1 else f"{row['clients']:,} clients",
        point,
        row["count"],
        times.count,
        row["first_ts"],
        row["last_ts"],
        times,
        times.percentiles() if times.count else None,
        slow_ns,
        0 if slow_ns is None else times.count_above(slow_ns),
    )
