"""Writing the selected packets as pcapng: the tables say which, and the captures give the bytes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, filtered, nullable, to_numpy
from tracekit.columns.groups import rows_by_group
from tracekit.columns.spool import SpooledRows
from tracekit.columns.strings import map_to_ids
from tracekit.converters.comments import PacketComments, file_comments
from tracekit.errors import TracekitError
from tracekit.formats.pcap.writer import Interface, file_header, located, packet_blocks
from tracekit.inputs.reopening import Originals
from tracekit.model.diagnostics import Problem
from tracekit.model.schema import INT32, INT64, TEXT
from tracekit.model.tables import Tables, unselected
from tracekit.model.writing import Output
from tracekit.text import format_duration

UNWRITABLE = Problem(
    "unwritable_packets",
    "warning",
    "{count} packets were left out, as they have no time or one before 1970, which pcapng lacks",
)

_COPIED = {"ts": INT64, "offset": INT64, "cap_len": INT64, "len": INT64, "direction": TEXT}
_ROWS = pa.schema(_COPIED | {"comment": TEXT, "file": INT32, "interface": INT32, "way": INT64})


def write_packets(tables: Tables, originals: Originals, output: Output) -> None:
    sources = [row for row in tables.rows("sources") if tables.has_rows("packets", row["source"])]
    if not sources:
        raise TracekitError("there are no packets to write; `tracekit info` shows what there is")
    with originals.opened([row["source"] for row in sources]) as paths:
        plan = _Plan(tables, sources, output)
        rows = SpooledRows(_ROWS, plan.rows(paths))
        output.write(file_header(file_comments(tables), list(plan.interfaces.values())))
        for batch in tables.sql_batches(
            'from chosen order by ts, way, file, "offset"', chosen=rows
        ):
            for blocks in packet_blocks(list(paths.values()), batch):
                output.write(blocks)


class _Plan:
    """Where each packet lies, and what is written with it. `interfaces` grows with `rows`."""

    def __init__(self, tables: Tables, sources: list[dict[str, Any]], output: Output) -> None:
        whole = unselected(tables)
        self._tables, self._sources, self._output = tables, sources, output
        self._comments = PacketComments(tables)
        self._points = [point for point in whole.rows("points") if point["_captured"]]
        self._clocks = whole.rows("clocks")
        self._ways = _ways(tables, sources)
        self.interfaces: dict[tuple[str, int], Interface] = {}

    def rows(self, paths: Mapping[str, Path]) -> Iterator[pa.RecordBatch]:
        for file, row in enumerate(self._sources):
            source = row["source"]
            for batch in located(source, paths[source], self._timed(source)):
                frames = to_numpy(batch["frame"])
                ways = self._ways[source][frames] if self._ways else np.zeros(len(batch), np.int64)
                columns = {name: batch[name] for name in _COPIED} | {
                    "comment": self._comments.of(source, batch),
                    "file": nullable(np.full(len(batch), file, np.int32)),
                    "interface": nullable(self._interface_numbers(row, batch)),
                    "way": nullable(ways),
                }
                yield pa.record_batch(columns, _ROWS)

    def _timed(self, source: str) -> Iterator[pa.RecordBatch]:
        columns = ["ts", "raw_ts", "cap_len", "len", "direction", "interface"]
        for batch in self._tables.batches("packets", [*columns, *PacketComments.COLUMNS], source):
            timed = filtered(batch, to_numpy(batch["ts"]) >= 0)
            self._output.report(UNWRITABLE, len(batch) - len(timed))
            yield timed

    def _interface_numbers(self, source: dict[str, Any], packets: pa.RecordBatch) -> Array:
        def number(interface: str, link_type: int) -> int:
            point = self._point(source, interface)
            described = Interface(point, link_type, self._description(source))
            self.interfaces.setdefault((point, link_type), described)
            return list(self.interfaces).index((point, link_type))

        return map_to_ids(number, packets["interface"], packets["link_type"])

    def _point(self, source: dict[str, Any], interface: str) -> str:
        """Its name in `points`, or else the one that namesakes on a machine get there."""
        place = source["machine"], interface
        names = [p["point"] for p in self._points if (p["machine"], p["interface"]) == place]
        return names[0] if len(names) == 1 else f"{_stream(source)}:{interface}"

    def _description(self, source: dict[str, Any]) -> str:
        own = [piece for piece in self._clocks if piece["source"] == _stream(source)]
        error = max((piece["error_ns"] or 0 for piece in own), default=0)
        clock = own[0]["status"] + (f" to within {format_duration(error)}" if error else "")
        return f"{_stream(source)}; clock: {clock}"


def _stream(source: dict[str, Any]) -> str:
    return str(source["stream"] or source["source"])


def _ways(tables: Tables, sources: list[dict[str, Any]]) -> dict[str, Array]:
    """Give each frame its row in `sightings`, so that equal times keep a journey's order.

    Stamps in µs often tie from one interface to the next. A lone capture has its own order.
    """
    if len(set(map(_stream, sources))) == 1:
        return {}
    ways = {row["source"]: np.zeros(row["records"] + 1, np.int64) for row in sources}
    before = 0
    for batch in tables.batches("sightings", ["source", "frame"]):
        frames = to_numpy(batch["frame"], 0)
        for (source,), rows in rows_by_group(batch, ["source"]):
            if source in ways:
                ways[source][frames[rows]] = before + rows
        before += len(batch)
    return ways
