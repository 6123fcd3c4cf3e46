"""Where traffic is drawn: a group for each service, and in it a row for each connection."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import (
    Array,
    Int64s,
    filtered,
    in_plain_text,
    is_valid,
    nullable,
    to_numpy,
)
from tracekit.columns.groups import (
    IdSet,
    distinct_by_hash,
    distinct_rows,
    find,
    lowest,
    rows_by_key,
)
from tracekit.columns.rows import NO_ROWS, NONE
from tracekit.columns.strings import endpoint_keys, map_to_ids
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.tracks import TOP, Section
from tracekit.model.tables import Tables
from tracekit.text import format_endpoint

GROUP = "Services"
# The others share a group, and in each group a row, so that a scan or a busy server stays legible.
MOST_SERVICES, _MOST_CONNECTIONS = 24, 8
# The rows under a connection's own.
_DETAILS = ("Stalls", "Packets")

# Each capture has a row for a connection. The one that timed its exchanges is drawn.
_AT_ONE_POINT = """
select connection from connections
left join (select distinct connection as timed from exchanges) on timed = connection
qualify source = first_value(source) over (
    partition by src, src_port, dst, dst_port order by timed is null, connection
)
"""
_USE_COLUMNS = ["dst", "dst_port", "spoken", "name", "packets"]
_TROUBLES = ("retransmissions", "zero_windows", "resets")


class ServiceRows:
    """Row `n` holds what has no row of its own in service `n`. Those of connections follow."""

    def __init__(self, canvas: Canvas) -> None:
        tables, self._canvas = canvas.tables, canvas
        self.is_lone_capture = len(canvas.packet_sources) == 1
        self._keys, self._services = _main_services(tables)
        self._service_of = np.full(1, NONE, np.int32)
        for rows in tables.batches("connections", ["connection", "dst", "dst_port"]):
            ids = to_numpy(rows["connection"])
            self._service_of = with_values(self._service_of, ids, self.services_at(rows))
        if not self.is_lone_capture and tables.has_rows("connections"):
            drawn = IdSet(to_numpy(rows[0]) for rows in tables.sql_batches(_AT_ONE_POINT))
            self._service_of[~drawn.contains(np.arange(len(self._service_of)))] = NONE
        self._featured = self._find_featured()
        self._row_of = self._service_of.copy()
        for number, row in enumerate(self._featured):
            self._row_of[row["connection"]] = MOST_SERVICES + 1 + number
        cases = {case.connection for case in canvas.cases}
        # The client's port of each connection in the diagnosis that has a row of its own.
        self.diagnosed: dict[int, int] = {
            row["connection"]: row["src_port"]
            for row in self._featured
            if row["connection"] in cases
        }

    def services_at(self, rows: pa.RecordBatch) -> Array:
        """Return the number of the service at each row's `dst` and `dst_port`."""
        found = find(endpoint_keys(rows, "dst"), self._keys)
        return np.where(found == NONE, MOST_SERVICES, found)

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

    def _find_featured(self) -> list[dict[str, Any]]:
        """Give rows of their own to the cases, then to the most troubled, then to the longest."""
        cases = IdSet([np.array([case.connection or 0 for case in self._canvas.cases], np.int64)])
        columns = ["connection", "src", "src_port", "dur", *_TROUBLES]
        leading: list[pa.RecordBatch] = []
        for batch in self._canvas.tables.batches("connections", columns):
            rows = pa.concat_batches([*leading, in_plain_text(batch)])
            ids = to_numpy(rows["connection"])
            troubles = np.sum([to_numpy(rows[name], 0) for name in _TROUBLES], axis=0)
            order = np.lexsort((ids, -to_numpy(rows["dur"]), -troubles, ~cases.contains(ids)))
            chosen = [
                order[own[:_MOST_CONNECTIONS]]
                for service, own in rows_by_key(self.services_of(ids[order]))
                if 0 <= service < MOST_SERVICES
            ]
            kept = np.concatenate([NO_ROWS, *chosen])
            leading = [rows.take(kept[np.lexsort((ids[kept], ~cases.contains(ids[kept])))])]
        featured = [row for rows in leading for row in rows.to_pylist()]
        return [row | {"service": int(self._service_of[row["connection"]])} for row in featured]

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


def _main_services(tables: Tables) -> tuple[Array, list[dict[str, Any]]]:
    """Return keys and descriptions: by their verdicts' rank, and then the busiest first."""
    keys: Array = np.empty(0, np.uint64)
    packets: Array = np.empty(0)
    for rows in _uses(tables):
        keys = np.append(keys, endpoint_keys(rows, "dst"))
        groups, firsts = distinct_by_hash(keys)
        keys = keys[firsts]
        packets = np.bincount(groups, np.append(packets, to_numpy(rows["packets"])))
    if not len(keys):
        return keys, []
    verdicts = tables.table("verdicts", ["dst", "dst_port", "rank"])
    judged = find(endpoint_keys(verdicts, "dst"), keys)
    ranks = lowest(judged[judged >= 0], to_numpy(verdicts["rank"])[judged >= 0], len(keys))
    keys = keys[np.lexsort((-packets, ranks))[:MOST_SERVICES]]

    services: list[dict[str, Any]] = [{"spoken": None, "name": None} for _ in keys]
    for batch in _uses(tables):
        batch = batch.drop_columns("packets")
        batch = batch.take(distinct_rows(batch)[1])
        numbers = find(endpoint_keys(batch, "dst"), keys)
        for number, row in zip(
            numbers[numbers >= 0], filtered(batch, numbers >= 0).to_pylist(), strict=True
        ):
            own = services[number]
            own |= row | {
                n: min(filter(None, (own[n], row[n])), default=None) for n in ("spoken", "name")
            }
    return keys, services


def _uses(tables: Tables) -> Iterator[pa.RecordBatch]:
    """Stream the connections, and the exchanges that have none, as uses of a service."""
    ends = ["dst", "dst_port"]
    columns = [*ends, "application", "protocol", "server_name", "packets"]
    for rows in map(in_plain_text, tables.batches("connections", columns)):
        spoken = pc.coalesce(rows["application"], rows["protocol"])
        uses = [*rows.select(ends).columns, spoken, rows["server_name"], rows["packets"]]
        yield pa.record_batch(uses, _USE_COLUMNS)
    for batch in tables.batches("exchanges", [*ends, "protocol", "connection"]):
        if count := len(rows := filtered(batch, ~is_valid(batch["connection"]))):
            uses = [*rows.columns[:3], pa.nulls(count, pa.string()), nullable(np.full(count, 2))]
            yield pa.record_batch(uses, _USE_COLUMNS)


def connection_prefix(connection: int) -> str:
    return f"Connection {connection} from "


def with_values(table: Array, ids: Int64s, values: Array) -> Array:
    """Set some ids' values, in a longer table if need be. Its last place stays `NONE`."""
    if (size := int(ids.max(initial=0)) + 2) > len(table):
        table = np.append(table, np.full(size, NONE, np.int32))
    table[ids] = values.astype(np.int32)
    table[NONE] = NONE
    return table


def looked_up(table: Array, ids: Array) -> Array:
    found: Array = table.take(np.minimum(ids, len(table) - 1))
    return found
