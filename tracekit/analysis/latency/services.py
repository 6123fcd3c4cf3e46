"""Exchanges by the service that they were sent to. Percentiles across services mean little."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.distribution import Percentiles, slow_threshold
from tracekit.analysis.latency.grouping import number_groups
from tracekit.model.arrays import Int64s, numbers
from tracekit.model.tables import Tables
from tracekit.model.wording import endpoint

COLUMNS = ("ts", "dur", "protocol", "src", "dst", "dst_port", "_point", "_server_point")
# A port scan has a service for each packet. Only the busiest are described.
_MOST_SERVICES = 100
# Points in the machine that answers. Behind any other, the server can be anywhere.
SERVER_LAYERS = ("frontend", "socket")


@dataclass(frozen=True)
class Service:
    """`name` is like `web:9000`, `where` is the SQL that picks it, and `point` times it."""

    name: str
    where: str
    protocol: str
    clients: str
    point: str
    count: int
    answered: int
    first_ts: int
    last_ts: int
    # None if no request was answered.
    round_trip: Percentiles | None
    slow_ns: int | None
    slow: int


def find_services(
    exchanges: pa.RecordBatch, tables: Tables
) -> tuple[list[tuple[Service, Int64s]], int]:
    """Return services with their rows, the one with most slow exchanges first; and their number."""
    groups, keys = number_groups(exchanges, ("protocol", "dst", "dst_port"))
    busiest = np.argsort(-np.bincount(groups), kind="stable")[:_MOST_SERVICES]
    machines = {
        row["point"]: row["machine"]
        for row in tables.rows("points")
        if row["layer"] in SERVER_LAYERS
    }
    found = []
    for group in busiest.tolist():
        rows = np.flatnonzero(groups == group)
        own = exchanges if len(keys) == 1 else exchanges.take(rows)
        found.append((_describe(own, machines, *keys[group]), rows))
    found.sort(key=lambda pair: (not pair[0].answered, -pair[0].slow, -pair[0].count))
    return found, len(keys)


def _describe(
    exchanges: pa.RecordBatch, machines: dict[str, str], protocol: str, dst: str, port: int | None
) -> Service:
    starts, times = numbers(exchanges["ts"]), numbers(exchanges["dur"].drop_null())
    spread = Percentiles.of(times) if len(times) else None
    slow_ns = slow_threshold(times, spread) if spread else None
    _, clients = number_groups(exchanges, ["src"])
    routes, points = number_groups(exchanges, ["_point", "_server_point"])
    point, server_point = points[np.bincount(routes).argmax()]
    # Seen in one machine only, the requests may as well be leaving it.
    is_inside = server_point in machines and machines.get(point) != machines[server_point]
    return Service(
        endpoint(machines[server_point] if is_inside else dst, port),
        f"protocol = '{protocol}' and dst = '{dst}'"
        + ("" if port is None else f" and dst_port = {port}"),
        protocol,
        clients[0][0] if len(clients) == 1 else f"{len(clients):,} clients",
        point,
        len(exchanges),
        len(times),
        int(starts.min()),
        int((starts + numbers(exchanges["dur"], 0)).max()),
        spread,
        slow_ns,
        0 if slow_ns is None else int(np.count_nonzero(times > slow_ns)),
    )
