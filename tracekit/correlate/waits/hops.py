"""The table `hops` as columns of numbers."""

import re
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s, Mask, is_in, is_valid, to_numpy
from tracekit.columns.rows import NONE, Rows
from tracekit.correlate.waits.roster import Roster, lookup, translated
from tracekit.model.tables import Tables

_XEN_BACKEND = re.compile(r"vif(\d+)\.\d+")


class Layer(IntEnum):
    """The layers of `points` that say something about who has a packet."""

    OTHER = 0
    SOCKET = 1
    LOOPBACK = 2


@dataclass(frozen=True)
class End(Rows):
    """One end of a hop. `guest` is the machine behind the point, if that is a Xen backend."""

    ts: Int64s
    machine: Int64s
    cpu: Int64s
    tid: Int64s
    layer: Int64s
    guest: Int64s


@dataclass(frozen=True)
class Hops(Rows):
    """A `stay` is a hop that ends when a program sends: the server's turn, or a long message."""

    first: End
    last: End
    exchange: Int64s
    number: Int64s
    is_stay: Mask
    is_turn: Mask
    is_bounded: Mask
    has_handover: Mask
    handover: Int64s
    # The same for all hops between the same two points.
    step: Int64s


class HopReader:
    def __init__(self, tables: Tables, roster: Roster) -> None:
        points = tables.rows("points")
        self._roster = roster
        self._numbers = {row["point"]: number for number, row in enumerate(points)}
        self._layers = lookup(Layer.__members__.get(row["layer"].upper(), 0) for row in points)
        self._guests = lookup(self._guest(row["machine"], row["interface"]) for row in points)

    def read(self, rows: pa.RecordBatch) -> Hops:
        starts = to_numpy(rows["ts"])
        origins, targets = (
            translated(rows[name], lambda point: self._numbers.get(point, NONE))
            for name in ("from_point", "to_point")
        )
        return Hops(
            self._end(rows, "from", starts, origins),
            self._end(rows, "to", starts + to_numpy(rows["dur"], 0), targets),
            to_numpy(rows["exchange"]),
            to_numpy(rows["hop"]),
            is_in(rows["kind"], "turn", "request_rest", "reply_rest"),
            is_in(rows["kind"], "turn"),
            is_valid(rows["error_ns"]),
            is_valid(rows["_handover_ts"]),
            to_numpy(rows["_handover_ts"]),
            origins * len(self._numbers) + targets,
        )

    def _end(self, rows: pa.RecordBatch, end: str, times: Int64s, points: Int64s) -> End:
        return End(
            times,
            translated(rows[f"_{end}_machine"], self._roster.number),
            to_numpy(rows[f"_{end}_cpu"]).astype(np.int64),
            to_numpy(rows[f"_{end}_tid"]).astype(np.int64),
            self._layers[points],
            self._guests[points],
        )

    def _guest(self, machine: str, interface: str | None) -> int:
        backend = _XEN_BACKEND.fullmatch(interface or "")
        host = int(self._roster.host[self._roster.number(machine)])
        return self._roster.of_domain(host, int(backend[1])) if backend else NONE
