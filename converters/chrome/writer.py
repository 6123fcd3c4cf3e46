"""Write the timeline as Chrome JSON."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from tracekit.columns.parallel import ordered_map
from tracekit.converters.chrome.json_text import concatenated, dumps
from tracekit.converters.chrome.threads import as_slices
from tracekit.converters.chrome.trace_events import counter_events, metadata_events, slice_events
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.drawing import arranged, draw
from tracekit.converters.timeline.shapes import Counters, Shape, Slices
from tracekit.model.catalog import TABLES
from tracekit.model.schema import is_public
from tracekit.model.tables import Tables
from tracekit.model.writing import Output, WriteOptions

# JSON is bulky and is copied as it is joined, so a whole batch would take too much memory.
_PART_ROWS = 1 << 15
# For 26 days, microseconds in a double are exact to the nanosecond.
_EXACT_NS = 1 << 51


def write(tables: Tables, output: Output, options: WriteOptions) -> None:
    canvas = Canvas(tables, output, options)
    write_shapes(canvas, draw(canvas), output)


def write_shapes(canvas: Canvas, shapes: Iterable[Shape], output: Output) -> None:
    """Times count from `canvas.start`, since readers hold them as doubles."""
    used: set[int] = set()

    def batches() -> Iterator[Slices | Counters]:
        for shape in arranged(canvas.tracks, as_slices(canvas, shapes)):
            if isinstance(shape, Slices | Counters):
                used.update(np.flatnonzero(np.bincount(shape.track)).tolist())
            if isinstance(shape, Slices):
                yield from _in_parts(_without_inexact_steps(shape, canvas.start))
            elif isinstance(shape, Counters):
                yield shape

    def encode(shape: Slices | Counters) -> pa.Array:
        if isinstance(shape, Slices):
            return slice_events(shape, canvas.tracks, canvas.start)
        return counter_events(shape, canvas.tracks, canvas.start)

    # This comes first, so that the start of the file tells that it is ours.
    about = {"generator": "tracekit", "origin_ns": str(canvas.start), "id": _id(canvas)}
    about_text = dumps(about | {"origin_is_unix_time": canvas.is_unix_time})
    output.write(f'{{"otherData":{about_text},"traceEvents":['.encode())
    first_byte = len(",")
    for events in ordered_map(encode, batches()):
        output.write(concatenated(events)[first_byte:])
        first_byte = 0
    output.write(
        metadata_events([canvas.tracks[n] for n in sorted(used)], canvas.tracks)[first_byte:]
    )
    output.write(b"\n]}\n")


def _id(canvas: Canvas) -> str:
    """Sum up what will be drawn, as Perfetto caches a JSON trace under a hash of its start."""
    tables = canvas.tables
    names = [name for name in TABLES if is_public(name) and name not in ("events", "diagnostics")]
    counts = [sum(map(len, tables.batches(name, tables.schema(name).names[-1:]))) for name in names]
    facts = canvas.options, canvas.first_ts, canvas.machine_of, tables.rows("clocks"), counts
    return f"{zlib.crc32(ascii(facts).encode()):08x}"


def _without_inexact_steps(slices: Slices, origin: int) -> Slices:
    """The steps of a slowest request end together with it, and would overlap if rounded."""
    if (
        isinstance(slices.category, str)
        and slices.category == "slowest"
        and slices.ts[0] - origin > _EXACT_NS
    ):
        return replace(slices, parent=None).take(np.zeros(1, np.int64))
    return slices


def _in_parts(slices: Slices) -> Iterator[Slices]:
    rows = len(slices.ts)
    if rows <= _PART_ROWS:
        yield slices
        return
    in_lanes = replace(slices, parent=None)
    for start in range(0, rows, _PART_ROWS):
        yield in_lanes.take(np.arange(start, min(start + _PART_ROWS, rows)))
