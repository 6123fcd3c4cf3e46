"""Tracks, slices and counters.

Arrows cannot leave a machine, so all are on the default one, but for those of a process.

Each batch clears the sequence's state and interns its own strings. Batches can therefore be
encoded in parallel, and nothing grows with the length of the trace.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, is_valid
from tracekit.columns.groups import unmasked
from tracekit.columns.strings import used_text
from tracekit.converters.perfetto.packets import STATE_CLEARED, interned_text, packets
from tracekit.converters.protobuf.columns import Fields, Repeated, Value, When
from tracekit.converters.timeline.shapes import (
    ENDLESS,
    ArgumentKind,
    Colour,
    Counters,
    Slices,
    classify,
    list_items,
)
from tracekit.converters.timeline.tracks import TOP, Track

SEQUENCE = 1
# What each packet on the default machine starts with.
HEADER: Fields = {"trusted_packet_sequence_id": SEQUENCE}

# A trace cannot name a colour, but the UI derives one from a hash of `correlation_id`. These ids
# hash to our colours in Perfetto v52. With another hash they would still tell slices apart.
_ID_OF_COLOUR = {
    Colour.BLUE: 4467,
    Colour.ORANGE: 72,
    Colour.PURPLE: 98,
    Colour.TEAL: 28,
    Colour.PINK: 38,
    Colour.BROWN: 16,
    Colour.LILAC: 1,
    Colour.OLIVE: 15820,
    Colour.GREEN: 48,
    Colour.AMBER: 12,
    Colour.MIST: 101,
    Colour.RED: 2341,
    Colour.INDIGO: 1088,
    Colour.SAND: 15136,
    Colour.NAVY: 399,
    Colour.MAGENTA: 900,
    Colour.PLUM: 690,
    Colour.ROSE: 2805,
    Colour.YELLOW: 13006,
    Colour.FOREST: 231,
    Colour.CYAN: 9863,
}
_CORRELATION_IDS = np.array([_ID_OF_COLOUR[colour] for colour in Colour], np.int32)

_NUMBER_FIELDS = {
    ArgumentKind.BOOLEAN: "bool_value",
    ArgumentKind.INTEGER: "int_value",
    ArgumentKind.ADDRESS: "pointer_value",
    ArgumentKind.REAL: "double_value",
}


def encode_tracks(tracks: Sequence[Track], header: Fields) -> list[memoryview]:
    tasks = [_task(track, header) for track in tracks if track.task]
    if not (tracks := [track for track in tracks if not track.task]):
        return tasks

    def column(attribute: str) -> Array:
        return np.array([getattr(track, attribute) for track in tracks])

    descriptor = {
        "uuid": column("id"),
        "parent_uuid": When(column("parent") != TOP, column("parent")),
        "name": pa.array([track.name for track in tracks], pa.string()),
        "sibling_order_rank": column("rank"),
        "child_ordering": When(~column("is_counter"), "EXPLICIT"),
        "counter": When(column("is_counter"), {}),
    }
    return [*tasks, packets(_packet(header, None, track_descriptor=descriptor), len(tracks))]


def _task(track: Track, header: Fields) -> memoryview:
    """Describe a process or a thread. Perfetto joins it with the kernel's of the same id."""
    assert track.task is not None
    pid, tid, name = track.task
    task: Fields = {"thread": {"pid": pid, "tid": tid, "thread_name": name}}
    if tid is None:
        task = {"process": {"pid": pid, "process_name": f"{track.machine}: {name}"}}
    return packets(_packet(header, None, track_descriptor={"uuid": track.id, **task}))


def encode_counters(counters: Counters, origin: int, header: Fields) -> list[memoryview]:
    event = {
        "type": "TYPE_COUNTER",
        "track_uuid": counters.track,
        "double_counter_value": counters.value,
    }
    return [packets(_packet(header, counters.ts - origin, track_event=event), len(counters.ts))]


def encode_slices(slices: Slices, origin: int, header: Fields) -> list[memoryview]:
    ts = slices.ts - origin
    name_codes, names = used_text(slices.name)
    category_ids: Value
    categories: Value
    if isinstance(slices.category, str):
        category_ids, categories = 1, {"iid": 1, "name": slices.category}
    else:
        codes, texts = used_text(slices.category)
        category_ids, categories = (
            When(is_valid(slices.category), codes + 1),
            interned_text("name", texts),
        )
    annotations = _Annotations(slices)
    usual_track = int(slices.track[0])
    track = When(slices.track != usual_track, slices.track)
    begin: dict[str, Any] = {
        "type": "TYPE_INSTANT",
        "category_iids": category_ids,
        "name_iid": name_codes + 1,
        "track_uuid": track,
        "correlation_id": None if slices.colour is None else _CORRELATION_IDS.take(slices.colour),
        "flow_ids": _arrows(slices.arrow_out),
        "terminating_flow_ids": _arrows(slices.arrow_in),
        "debug_annotations": annotations.values,
    }
    row: list[Any] = [_packet(header, ts, track_event=begin)]
    if slices.dur is not None:
        lasts = slices.dur >= 0
        begin["type"] = [When(lasts, "TYPE_SLICE_BEGIN"), When(~lasts, "TYPE_INSTANT")]
        end = {"type": "TYPE_SLICE_END", "track_uuid": track}
        row.append(
            When(lasts & (slices.dur != ENDLESS), _packet(header, ts + slices.dur, track_event=end))
        )
    state = _packet(
        header,
        None,
        sequence_flags=STATE_CLEARED,
        trace_packet_defaults={"track_event_defaults": {"track_uuid": usual_track}},
        interned_data={
            "event_categories": categories,
            "event_names": interned_text("name", names),
            **annotations.interned(),
        },
    )
    return [packets(state), packets(row, len(ts))]


def _packet(header: Fields, ts: Int64s | None, **fields: Any) -> Fields:
    return {"timestamp": ts, **header, **fields}


def _arrows(ids: Int64s | pa.ListArray | None) -> When | Repeated | None:
    if isinstance(ids, pa.ListArray):
        return Repeated(*list_items(ids))
    return None if ids is None else When(ids != 0, ids)


class _Annotations:
    """A batch's arguments, and the keys and strings that they refer to."""

    def __init__(self, slices: Slices) -> None:
        self._keys: list[str] = []
        self._strings: list[pa.Array] = [pa.array([], pa.string())]
        self.values: list[Any] = []
        for key, column in slices.arguments.items():
            if column.null_count < len(column):
                self._keys.append(key)
                value = {"name_iid": len(self._keys), **self._value(column)}
                self.values.append(When(is_valid(column), value) if column.null_count else value)
        if (objects := slices.json_arguments) is not None:
            self._keys.append("args")
            value = {"name_iid": len(self._keys), "legacy_json_value": objects}
            self.values.append(When(is_valid(objects), value))

    def interned(self) -> Fields:
        return {
            "debug_annotation_names": interned_text("name", pa.array(self._keys, pa.string())),
            "debug_annotation_string_values": interned_text("str", pa.concat_arrays(self._strings)),
        }

    def _value(self, column: pa.Array) -> Fields:
        kind, column = classify(column)
        if kind is ArgumentKind.LIST:
            bounds, items = list_items(column)
            return {"array_values": Repeated(bounds, When(is_valid(items), self._value(items)))}
        if kind is ArgumentKind.TEXT:
            codes, strings = used_text(column)
            first_id = 1 + sum(map(len, self._strings))
            self._strings.append(strings)
            return {"string_value_iid": codes + first_id}
        return {_NUMBER_FIELDS[kind]: unmasked(column)}
