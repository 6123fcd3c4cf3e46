"""Where traffic is drawn: a group for each service, and in it a row for each connection."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, nullable, to_numpy
from tracekit.columns.rows import NONE
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import map_to_ids
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.tracks import TOP, Section
from tracekit.text import format_endpoint

GROUP = "Services"
# The others share a group, and in each group a row, so that a scan or a busy server stays legible.
MOST_SERVICES, _MOST_CONNECTIONS = 24, 8
# The rows under a connection's own.
_DETAILS = ("Stalls", "Packets")

_SERVICES = f"""
with used as (
    select dst, dst_port, min(coalesce(application, protocol)) as spoken,
           min(server_name) as name, sum(packets) as packets
    from connections group by all
    union all select dst, dst_port, min(protocol), null, 2 * count(*)
    from exchanges where connection is null group by all
), ranked as (
    select dst, dst_port, min(spoken) as spoken, min(name) as name, sum(packets) as packets
    from used group by all
)
select r.dst, r.dst_port, spoken, name from ranked r left join (
    select dst, dst_port, min(rank) as rank from verdicts group by all
) v on r.dst = v.dst and r.dst_port is not distinct from v.dst_port
order by rank, packets desc, r.dst, r.dst_port limit {MOST_SERVICES}
"""
# Joins a table `own` to the number of each row's service.
WITH_SERVICE = """
left join services on own.dst = services.address and own.dst_port is not distinct from services.port
"""
_CONNECTIONS = f"""
select own.*, coalesce(service, {MOST_SERVICES}) as service from connections own {WITH_SERVICE}
"""
# Each capture has a row for a connection. The one that timed its exchanges is drawn.
_AT_ONE_POINT = """
left join (select distinct connection as timed from exchanges) on timed = connection
qualify source = first_value(source) over (
    partition by src, src_port, own.dst, own.dst_port order by timed is null, connection
)
"""
_FEATURED = f"""
select connection, service, src, src_port from drawn
where service < {MOST_SERVICES}
qualify row_number() over (
    partition by service order by connection not in (from cases),
    coalesce(retransmissions + zero_windows + resets, 0) desc, dur desc, connection
) <= {_MOST_CONNECTIONS}
order by connection not in (from cases), connection
"""


class ServiceRows:
    """Row `n` holds what has no row of its own in service `n`. Those of connections follow.

    `connections` are the rows of that table to draw, with the number of their `service`.
    """

    def __init__(self, canvas: Canvas) -> None:
        tables, self._canvas = canvas.tables, canvas
        self.is_lone_capture = len(canvas.packet_sources) == 1
        self._services: list[dict[str, Any]] = []
        self._featured: list[dict[str, Any]] = []
        self.connections = SpooledRows(pa.schema([]))
        if tables.has_rows("connections") or tables.has_rows("exchanges"):
            self._services = tables.sql(_SERVICES).to_pylist()
        self.services = pa.table(
            {
                "address": pa.array([row["dst"] for row in self._services], pa.string()),
                "port": pa.array([row["dst_port"] for row in self._services], pa.int32()),
                "service": np.arange(len(self._services)),
            }
        )
        if tables.has_rows("connections"):
            query = _CONNECTIONS + ("" if self.is_lone_capture else _AT_ONE_POINT)
            drawn = tables.sql_batches(query, services=self.services)
            self.connections = SpooledRows(drawn.schema, drawn)
            cases = pa.table({"id": [case.connection or 0 for case in canvas.cases] + [0]})
            self._featured = tables.sql(_FEATURED, drawn=self.connections, cases=cases).to_pylist()
        self._service_of = values_by_id(self.connections, "connection", "service")
        self._row_of = self._service_of.copy()
        for number, row in enumerate(self._featured):
            self._row_of[row["connection"]] = MOST_SERVICES + 1 + number

    def services_of(self, connections: Int64s) -> Array:
        """Return the number of each connection's service, or `NONE` if it is not drawn."""
        return looked_up(self._service_of, connections)

    def rows_of(self, connections: Int64s) -> Array:
        return looked_up(self._row_of, connections)

    def tracks(self, rows: Array, detail: str | None = None) -> Array:
        """Return each row's own track, or else one of those under it."""

        def track(row: int) -> int:
            own = self._track(row)
            if detail is None:
                return own
            return self._canvas.tracks.get(own, detail, Section.NETWORK, _DETAILS.index(detail))

        return map_to_ids(track, nullable(rows))

    def counter(self, service: int, name: str) -> int:
        return self._canvas.tracks.get(self._group(service), name, Section.CPUS, is_counter=True)

    def _track(self, row: int) -> int:
        tracks = self._canvas.tracks
        if row > MOST_SERVICES:
            own = self._featured[row - MOST_SERVICES - 1]
            client = format_endpoint(own["src"], own["src_port"])
            name = connection_prefix(own["connection"]) + client
            return tracks.get(self._group(own["service"]), name, Section.REQUESTS, row)
        has_own_rows = any(own["service"] == row for own in self._featured)
        name = "Other connections" if has_own_rows else "Requests"
        return tracks.get(self._group(row), name, Section.NETWORK)

    def _group(self, service: int) -> int:
        name = "Other services"
        if service < MOST_SERVICES:
            own = self._services[service]
            name = f"{own['spoken']} {format_endpoint(own['dst'], own['dst_port'])}"
            name += f" ({own['name']})" if own["name"] else ""
        top = self._canvas.tracks.get(TOP, GROUP, Section.REQUESTS)
        return self._canvas.tracks.get(top, name, Section.NETWORK, service)


def connection_prefix(connection: int) -> str:
    return f"Connection {connection} from "


def values_by_id(batches: Iterable[pa.RecordBatch], key: str, value: str) -> Array:
    """Make a table for `looked_up` from two columns of small numbers."""
    table = np.full(1, NONE, np.int32)
    for batch in batches:
        table = with_values(table, to_numpy(batch[key]), to_numpy(batch[value]))
    return table


def with_values(table: Array, ids: Int64s, values: Array) -> Array:
    """Set some ids' values, in a longer table if need be. Its last place stays `NONE`."""
    if (size := int(ids.max(initial=0)) + 2) > len(table):
        table = np.append(table, np.full(size, NONE, np.int32))
    table[ids[ids >= 0]] = values[ids >= 0]
    return table


def looked_up(table: Array, ids: Array) -> Array:
    found: Array = table[np.minimum(ids, len(table) - 1)]
    return found
