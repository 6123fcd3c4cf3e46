"""The readers' rows, given a machine and a place on the timeline as they are read."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from tracekit.columns.arrow import Int64s, is_valid, nullable, to_numpy
from tracekit.model.clocks import ClockPiece, place
from tracekit.model.schema import TEXT, is_event_table
from tracekit.store.memory.buffer import Part, TableBuffer
from tracekit.store.memory.columns import conform
from tracekit.store.memory.layer import Layer, literal_batches
from tracekit.store.memory.pieces import stream_files

Rows = Sequence[Mapping[str, Any]]


class DecodedTables(Layer):
    """`literals` holds the small tables, `sources` among them. Without `pieces`, `ts` is null."""

    def __init__(
        self,
        buffers: Mapping[str, TableBuffer],
        literals: Mapping[str, Rows],
        pieces: Sequence[ClockPiece] = (),
    ) -> None:
        self._buffers = buffers
        self._literals = literals
        self._machines = {row["source"]: row["machine"] for row in literals["sources"]}
        self._pieces: dict[object, list[ClockPiece]] = defaultdict(list)
        for piece in pieces:
            self._pieces[piece.clock].append(piece)
        # The packets of a rotated capture are numbered in each file, and its clock counts through.
        self._frames_before: Counter[object] = Counter()
        for files in stream_files(self).values():
            self._frames_before.update(files)
        # The parts of each table by source, and all of them under None.
        self._parts: dict[tuple[str, object], list[Part]] = defaultdict(list)
        for name, buffer in buffers.items():
            for part in buffer.parts():
                if (origin := part.constants["source"]) in self._machines:
                    self._parts[name, origin].append(part)
                    self._parts[name, None].append(part)
        self._event_tables = sorted(
            name for name, buffer in buffers.items() if is_event_table(name) and buffer.parts()
        )

    def event_tables(self) -> list[str]:
        return self._event_tables

    def event_schema(self, name: str) -> pa.Schema:
        return self._buffers[name].schema

    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        if name in self._literals:
            yield from literal_batches(self._literals[name], schema, source)
            return
        for part in self._parts.get((name, source), ()):
            before = self._frames_before[part.constants["source"]] if name == "packets" else 0
            placed = _PlacedPart(self._buffers[name], part, self._pieces.get(part.clock), before)
            columns = [
                conform(self._machines[part.constants["source"]], TEXT, part.rows)
                if column == "machine"
                else placed.column(column)
                for column in schema.names
            ]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)


class _PlacedPart:
    """Computes `ts` and `dur` from the raw columns, placing each of those at most once."""

    def __init__(
        self, buffer: TableBuffer, part: Part, pieces: list[ClockPiece] | None, frames_before: int
    ) -> None:
        self._buffer = buffer
        self._part = part
        self._pieces = pieces
        self._frames_before = frames_before
        self._placed: dict[str, tuple[Int64s, pa.Array]] = {}

    def column(self, name: str) -> pa.Array:
        if name == "ts" and self._pieces:
            ts, raw = self._place("raw_ts", self._pieces)
            return nullable(ts, is_valid(raw) if raw.null_count else None)
        if name == "dur" and self._pieces:
            ts, raw = self._place("raw_ts", self._pieces)
            end, raw_end = self._place("_raw_end", self._pieces)
            return nullable((end - ts).clip(min=0), is_valid(raw) & is_valid(raw_end))
        return self._buffer.column(self._part, name)

    def _place(self, name: str, pieces: list[ClockPiece]) -> tuple[Int64s, pa.Array]:
        if name not in self._placed:
            raw = self._buffer.column(self._part, name)
            frames, known = None, self._buffer.schema.names
            if pieces[-1]._first_frame and "frame" in known:
                column = "end_frame" if name == "_raw_end" and "end_frame" in known else "frame"
                frames = to_numpy(self._buffer.column(self._part, column)) + self._frames_before
            self._placed[name] = place(to_numpy(raw, 0), pieces, frames), raw
        return self._placed[name]
