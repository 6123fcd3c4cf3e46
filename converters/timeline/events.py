"""For `--all-events`: each raw record that no state or slice shows, with its fields."""

from collections.abc import Iterator
from functools import partial

from tracekit.columns.arrow import filtered, to_numpy
from tracekit.columns.strings import map_to_ids
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Shape, Slices
from tracekit.converters.timeline.tracks import Section
from tracekit.model.schema import is_public

# The event's time, name and track already say these.
_NOT_ARGUMENTS = {"ts", "raw_ts", "name", "code", "cpu", "source", "machine"}


def draw(canvas: Canvas) -> Iterator[Shape]:
    if not canvas.options.all_events:
        return
    for table in canvas.tables.event_tables():
        names = canvas.tables.schema(table).names
        fields = [name for name in names if is_public(name) and name not in _NOT_ARGUMENTS]
        for source, rows in canvas.by_source(table, ["name", "cpu", "_drawn", *fields]):
            drawn = rows["_drawn"].true_count
            if drawn == len(rows):
                continue
            if drawn:
                rows = filtered(rows, ~to_numpy(rows["_drawn"], False))
            track = map_to_ids(partial(_track, canvas, source), rows["cpu"])
            arguments = {name: rows[name] for name in fields}
            yield Slices("event", track, to_numpy(rows["ts"]), None, rows["name"], arguments)


def _track(canvas: Canvas, source: str, cpu: int | None) -> int:
    name = "Events" if cpu is None else f"{canvas.cpu_name(source, cpu)} events"
    return canvas.tracks.get(canvas.source_group(source), name, Section.EVENTS, cpu or 0)
