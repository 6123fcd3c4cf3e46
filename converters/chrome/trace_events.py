"""Shapes as trace events. A group of tracks is a process, and each lane is a thread.

Every event starts with a comma, so that batches can follow one another in any number.
"""

from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, nullable
from tracekit.columns.strings import joined, map_to_text
from tracekit.converters.chrome import json_text
from tracekit.converters.chrome.json_text import dumps, integers, microseconds, only
from tracekit.converters.timeline.shapes import ENDLESS, Counters, Slices, list_items
from tracekit.converters.timeline.tracks import TOP, Track, Tracks


def slice_events(slices: Slices, tracks: Tracks, origin: int) -> pa.Array:
    place = joined(_owners(slices.track, tracks), ',"ts":', microseconds(slices.ts - origin))
    phase: pa.Array | str = '"i"'
    if slices.dur is not None:
        phase = only(slices.dur >= 0, joined('"X","dur":', microseconds(slices.dur)))
        phase = only(slices.dur != ENDLESS, phase.fill_null('"i"')).fill_null('"B"')
    category = slices.category
    parts = [
        ',\n{"cat":',
        dumps(category) if isinstance(category, str) else json_text.strings(category),
    ]
    parts += [',"name":', json_text.strings(slices.name), ',"ph":', phase, place]
    if slices.json_arguments is not None:
        parts.append(joined(',"args":', slices.json_arguments.cast(place.type)).fill_null(""))
    if given := {
        k: column for k, column in slices.arguments.items() if column.null_count < len(column)
    }:
        parts += [',"args":{', json_text.members(given), "}"]
    events = [joined(*parts, "}")]
    for ids, end in ((slices.arrow_out, '"s"'), (slices.arrow_in, '"f","bp":"e"')):
        head = f',\n{{"cat":"arrow","name":"arrow","ph":{end},"id":'
        if isinstance(ids, pa.ListArray):
            bounds, items = list_items(ids)
            places = place.take(ids.value_parent_indices())
            arrows = joined(head, items.cast(place.type), places, "}")
            lists = pa.LargeListArray.from_arrays(nullable(bounds), arrows)
            events.append(pc.binary_join(lists, pa.scalar("", place.type)))
        elif ids is not None:
            events.append(joined(head, only(ids != 0, integers(ids)), place, "}").fill_null(""))
    # Each arrow follows its own slice, because it binds to the one opened last.
    return joined(*events) if len(events) > 1 else events[0]


def counter_events(counters: Counters, tracks: Tracks, origin: int) -> pa.Array:
    names = map_to_text(lambda track: tracks[track].name, nullable(counters.track))
    return joined(
        ',\n{"ph":"C","name":',
        json_text.strings(names),
        _owners(counters.track, tracks),
        ',"ts":',
        microseconds(counters.ts - origin),
        ',"args":{"value":',
        json_text.values(nullable(counters.value)),
        "}}",
    )


def _owners(ids: Array, tracks: Tracks) -> pa.Array:
    text = map_to_text(
        lambda track: f',"pid":{_process(tracks[track])},"tid":{track}', nullable(ids)
    )
    return text.dictionary.cast(pa.large_string()).take(text.indices)


def _process(track: Track) -> int:
    return track.id if track.parent == TOP else track.parent


def metadata_events(rows: list[Track], tracks: Tracks) -> bytes:
    """Name and order the processes and threads. The format has no deeper nesting."""
    processes = sorted({_process(row) for row in rows}, key=lambda group: _order(tracks, group))
    events = []
    for index, pid in enumerate(processes):
        title = " / ".join(group.name for group in _path(tracks, pid)[-2:])
        events.append(_metadata("process_name", pid, pid, name=title))
        events.append(_metadata("process_sort_index", pid, pid, sort_index=index))
    threads = sorted(
        (row for row in rows if not row.is_counter), key=lambda t: _order(tracks, t.id)
    )
    for index, row in enumerate(threads):
        name = f"{row.name} (lane {row.lane + 1})" if row.lane else row.name
        events.append(_metadata("thread_name", _process(row), row.id, name=name))
        events.append(_metadata("thread_sort_index", _process(row), row.id, sort_index=index))
    return "".join(events).encode(errors="replace")


def _path(tracks: Tracks, track: int) -> list[Track]:
    return [] if track == TOP else [*_path(tracks, tracks[track].parent), tracks[track]]


def _order(tracks: Tracks, track: int) -> list[tuple[int, str, int]]:
    return [(step.rank, step.name, step.lane) for step in _path(tracks, track)]


def _metadata(kind: str, pid: int, tid: int, **arguments: Any) -> str:
    event = {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": arguments}
    return ",\n" + dumps(event)
