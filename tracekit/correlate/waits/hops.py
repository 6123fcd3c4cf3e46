"""The table `hops` as columns of numbers."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, Mask, is_in, is_valid, to_numpy
from tracekit.columns.rows import Rows
from tracekit.columns.strings import Names, map_to_ids
from tracekit.correlate.scheduling import spans_of
from tracekit.model.tables import Tables
from tracekit.model.topology import Topology


class Layer(IntEnum):
    """The layers of `points` that say something about who has a packet."""

    OTHER = 0
    SOCKET = 1
    LOOPBACK = 2


@dataclass(frozen=True)
class End(Rows):
    """One end of a hop. `guest` is the machine behind the point, if that is a backend."""

    ts: Int64s
    point: Int64s
    machine: Int64s
    cpu: Int64s
    tid: Int64s
    layer: Int64s
    guest: Int64s


@dataclass(frozen=True)
class Hops(Rows):
    """A hop `is_sending` if it ends when a program sends: a turn, or part of a long message."""

    first: End
    last: End
    exchange: Int64s
    number: Int64s
    is_sending: Mask
    is_turn: Mask
    is_bounded: Mask
    handover: Int64s
    # The same for all hops between the same two points.
    step: Int64s


def read_hops(rows: pa.RecordBatch, tables: Tables, topology: Topology) -> Hops:
    points = tables.rows("points")
    names = Names(row["point"] for row in points)
    layers = np.array([Layer.__members__.get(row["layer"].upper(), 0) for row in points])
    guests = np.array(
        [topology.guest_behind(p["machine"], p["_device"] or p["interface"]) for p in points]
    )

    def read_end(end: str, times: Int64s) -> End:
        point = names.encode(rows[f"{end}_point"])
        machine = map_to_ids(topology.number, rows[f"_{end}_machine"])
        cpu, tid = (to_numpy(rows[f"_{end}_{name}"]) for name in ("cpu", "tid"))
        columns = point, machine, cpu, tid, layers[point], guests[point]
        return End(times, *(column.astype(np.int64) for column in columns))

    first, last = map(read_end, ("from", "to"), spans_of(rows))
    return Hops(
        first,
        last,
        to_numpy(rows["exchange"]),
        to_numpy(rows["hop"]),
        is_in(rows["kind"], "turn", "request_rest", "reply_rest"),
        is_in(rows["kind"], "turn"),
        is_valid(rows["error_ns"]),
        to_numpy(rows["_handover_ts"]),
        first.point * len(points) + last.point,
    )
