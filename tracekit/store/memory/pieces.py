"""The two views of a rotated capture: one source to correlate, and a source for each file to read.

A stream has the name of its first piece, and its frame numbers run on from piece to piece.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import (
    codes_and_names,
    filtered,
    is_in,
    labels,
    narrowed,
    null_if_negative,
    nullable,
    to_numpy,
    with_columns,
)
from tracekit.model.catalog.network import CONNECTION_COLUMNS
from tracekit.model.schema import TEXT
from tracekit.store.memory.columns import conform
from tracekit.store.memory.layer import Layer, literal_batches


def as_streams(files: Layer) -> Layer:
    """Show the pieces among decoded tables as one source."""
    return _Joined(files) if stream_files(files) else files


def as_files(streams: Layer, files: Layer) -> Layer:
    """Undo `as_streams(files)` on the tables that were derived from it."""
    return _Parted(streams, files) if stream_files(files) else streams


def stream_files(files: Layer) -> dict[str, dict[str, int]]:
    """Return each stream's pieces, with how many frames come before each."""
    streams: dict[str, dict[str, int]] = defaultdict(dict)
    counts: dict[str, int] = defaultdict(int)
    for row in files.rows("sources"):
        if stream := row["stream"]:
            streams[stream][row["source"]] = counts[stream]
            counts[stream] += row["records"] or 0
    return dict(streams)


class _View(Layer):
    def __init__(self, files: Layer) -> None:
        self._files = files
        self._sources = files.rows("sources")
        self._streams = stream_files(files)

    def event_tables(self) -> list[str]:
        return self._files.event_tables()

    def event_schema(self, name: str) -> pa.Schema:
        return self._files.event_schema(name)


class _Joined(_View):
    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        rows = [row for row in self._sources if row["stream"] in (None, row["source"])]
        if name == "sources":
            return literal_batches(rows, schema, source)
        if name != "packets":
            return self._files.scan(name, schema, source)
        wanted = [row["source"] for row in rows if source in (None, row["source"])]
        return (batch for stream in wanted for batch in self._packets(stream, schema))

    def _packets(self, stream: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for piece, before in self._streams.get(stream, {stream: 0}).items():
            for batch in self._files.scan("packets", schema, piece):
                columns = {"source": conform(stream, TEXT, len(batch))}
                if before and "frame" in schema.names:
                    columns["frame"] = nullable(to_numpy(batch["frame"]) + before)
                yield with_columns(batch, **columns)


class _Parted(_View):
    def __init__(self, joined: Layer, files: Layer) -> None:
        super().__init__(files)
        self._joined = joined

    def scan(self, name: str, schema: pa.Schema, source: str | None) -> Iterator[pa.RecordBatch]:
        if name == "packets" and not set(CONNECTION_COLUMNS).isdisjoint(schema.names):
            return self._packets_with_connections(schema, source)
        if name in ("sources", "packets"):
            return self._files.scan(name, schema, source)
        if name == "diagnostics":
            machines = {row["source"]: row["machine"] for row in self._sources}
            rows = [r | {"machine": machines.get(r["source"])} for r in self._joined.rows(name)]
            return literal_batches(rows, schema, source)
        if name == "sightings" and (source or {"source", "frame"} & set(schema.names)):
            wanted = narrowed(self.schema(name), [*schema.names, "source", "frame"])
            batches = map(self._by_piece, self._joined.scan(name, wanted, None))
            chosen = (filtered(b, is_in(b["source"], source)) if source else b for b in batches)
            return (batch.select(schema.names) for batch in chosen if len(batch))
        return self._joined.scan(name, schema, source)

    def _packets_with_connections(
        self, schema: pa.Schema, source: str | None
    ) -> Iterator[pa.RecordBatch]:
        """A stream has the same batches as its pieces, one after another."""
        late = narrowed(self.schema("packets"), CONNECTION_COLUMNS)
        streams = {
            row["source"]: self._joined.scan("packets", late, row["source"])
            for row in self._sources
            if row["stream"] in (None, row["source"])
        }

        def batches() -> Iterator[pa.RecordBatch]:
            for row in self._sources:
                piece, stream = row["source"], row["stream"] or row["source"]
                if source in (None, piece) or source in self._streams.get(stream, ()):
                    is_wanted = source in (None, piece)
                    own = schema if is_wanted else narrowed(self.schema("packets"), ["source"])
                    for batch in self._files.scan("packets", own, piece):
                        found = next(streams[stream])
                        if is_wanted:
                            yield with_columns(batch, **{n: found[n] for n in late.names})

        return batches()

    def _by_piece(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        given, names = codes_and_names(batch["source"])
        codes, frames = given.copy(), to_numpy(batch["frame"]).copy()
        for code, stream in enumerate(list(names)):
            if pieces := self._streams.get(stream):
                rows, before = (given == code) & (frames >= 0), np.array(list(pieces.values()))
                piece = np.searchsorted(before, frames[rows]) - 1
                codes[rows] = np.where(piece > 0, len(names) + piece - 1, code)
                frames[rows] -= before[piece]
                names += list(pieces)[1:]
        return with_columns(batch, source=labels(codes, names), frame=null_if_negative(frames))
