"""What `--exchange` and `--connection` keep: their traffic, wherever it was seen."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import filtered, to_numpy
from tracekit.columns.groups import IdSet, rows_by_group
from tracekit.columns.intervals import Window
from tracekit.columns.rows import NEVER
from tracekit.model.queries import find_row, having
from tracekit.model.tables import Tables
from tracekit.store.memory.selected import Traffic, among_frames

Frames = Mapping[str, IdSet]


def of_connection(tables: Tables, connection: int) -> tuple[Traffic, Window]:
    """Each capture has its own row for a connection. Their packets share journeys."""
    find_row(tables, "connection", connection)
    connections = _at_every_point(tables, _ids([connection]))
    frames = frames_in(having(tables, "packets", "connection", connections, ["source", "frame"]))
    exchanges = having(tables, "exchanges", "connection", connections, ["exchange"])
    traffic = Traffic(
        connections, ids_in(exchanges, "exchange"), _journeys_of(tables, frames), frames
    )
    return traffic, _span(having(tables, "connections", "connection", connections, ["ts", "dur"]))


def of_exchange(tables: Tables, exchange: int) -> tuple[Traffic, Window]:
    """Over TCP it also has its connection's ACKs and repeats, until it is answered or that ends."""
    row, exchanges = find_row(tables, "exchange", exchange), _ids([exchange])
    journeys = ids_in(having(tables, "journeys", "_exchange", exchanges, ["journey"]), "journey")
    # A segment that carries several requests names only one of them.
    journeys.add(np.array([row["request_journey"] or -1, row["reply_journey"] or -1]))
    for hops in having(tables, "hops", "exchange", exchanges, ["journey"]):
        journeys.add(to_numpy(hops["journey"]))
    connections = _at_every_point(tables, _ids([row["connection"] or -1]))
    if row["protocol"] == "TCP" and row["connection"]:
        end = NEVER if row["dur"] is None else row["ts"] + row["dur"]
        own = having(tables, "packets", "connection", connections, ["source", "frame"])
        around = _journeys_of(tables, frames_in(own))
        for batch in having(tables, "journeys", "journey", around, ["ts", "_exchange"]):
            ts, is_free = to_numpy(batch["ts"]), to_numpy(batch["_exchange"]) < 0
            journeys.add(to_numpy(batch["journey"])[is_free & (row["ts"] <= ts) & (ts <= end)])
    frames = frames_in(having(tables, "sightings", "journey", journeys, ["source", "frame"]))
    span = _span(having(tables, "journeys", "journey", journeys, ["ts", "dur"]))
    return Traffic(connections, exchanges, journeys, frames), span


def _at_every_point(tables: Tables, connections: IdSet) -> IdSet:
    here = frames_in(having(tables, "packets", "connection", connections, ["source", "frame"]))
    journeys = _journeys_of(tables, here)
    anywhere = frames_in(having(tables, "sightings", "journey", journeys, ["source", "frame"]))
    for batch in _at(tables, "packets", anywhere, "connection"):
        connections.add(to_numpy(batch["connection"]))
    return connections


def _journeys_of(tables: Tables, frames: Frames) -> IdSet:
    return ids_in(_at(tables, "sightings", frames, "journey"), "journey")


def _at(tables: Tables, table: str, frames: Frames, column: str) -> Iterator[pa.RecordBatch]:
    for batch in tables.batches(table, ["source", "frame", column]):
        yield filtered(batch, among_frames(batch, frames))


def frames_in(batches: Iterable[pa.RecordBatch]) -> Frames:
    frames: dict[str, IdSet] = defaultdict(IdSet)
    for batch in batches:
        for (source,), rows in rows_by_group(batch, ["source"]):
            frames[source].add(to_numpy(batch["frame"])[rows])
    return dict(frames)


def _ids(ids: Sequence[int]) -> IdSet:
    return IdSet([np.array(ids)])


def ids_in(batches: Iterator[pa.RecordBatch], name: str) -> IdSet:
    return IdSet(to_numpy(batch[name]) for batch in batches)


def _span(batches: Iterator[pa.RecordBatch]) -> Window:
    first, last = NEVER, -NEVER
    for batch in batches:
        ts = to_numpy(batch["ts"])
        first = min(first, int(ts.min()))
        last = max(last, int((ts + to_numpy(batch["dur"], 0)).max()))
    return first, last
