"""The debug annotations of track events, as JSON."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, Int64s, Mask, nullable
from tracekit.columns.strings import joined, map_to_text, name_values
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.perfetto.messages import Messages
from tracekit.formats.perfetto.state import Places, State

# Values below this depth read as null. Each level is a pass of its own.
_DEEPEST = 32


def arguments_of(events: Messages, places: Places, state: State) -> pa.Array:
    """Return an object for each event, or null if it has no annotation."""
    return _Annotations(state).object(events, "debug_annotations", places, 0)


class _Annotations:
    def __init__(self, state: State) -> None:
        self._state = state

    def object(self, holders: Messages, field: str, places: Places, depth: int) -> pa.Array:
        owners, entries = holders.messages(field)
        if not len(entries) or depth > _DEEPEST:
            return pa.nulls(len(holders), pa.string())
        places = places[owners]
        interned = self._state.interned(
            "debug_annotation_names", places, entries.number("name_iid")
        )
        keys = _quoted(pc.coalesce(entries.text("name").dictionary_decode(), interned, ""))
        members = joined(keys, ":", self._values(entries, places, depth))
        return joined("{", joined_by_owner(members, owners, len(holders)), "}")

    def _array(self, holders: Messages, places: Places, depth: int) -> pa.Array:
        owners, items = holders.messages("array_values")
        if not len(items) or depth > _DEEPEST:
            return pa.nulls(len(holders), pa.string())
        values = self._values(items, places[owners], depth)
        return joined("[", joined_by_owner(values, owners, len(holders)), "]")

    def _values(self, entries: Messages, places: Places, depth: int) -> pa.Array:
        def spelt(field: str, kind: type) -> pa.Array:
            values = entries.number(field)
            typed = values != 0 if kind is np.bool_ else values.view(kind)
            return nullable(typed, entries.has(field)).cast(pa.string())

        reals, pointers = spelt("double_value", np.float64), entries.number("pointer_value")
        is_finite: Mask = np.isfinite(entries.number("double_value").view(np.float64))
        addresses = name_values(pointers, lambda value: f'"{value % 2**64:#x}"')
        strings = self._state.interned(
            "debug_annotation_string_values", places, entries.number("string_value_iid")
        )
        return pc.coalesce(
            spelt("int_value", np.int64),
            spelt("uint_value", np.uint64),
            spelt("bool_value", np.bool_),
            pc.if_else(nullable(is_finite), reals, joined('"', reals, '"')),
            pc.if_else(nullable(entries.has("pointer_value")), addresses.dictionary_decode(), None),
            _quoted(pc.coalesce(entries.text("string_value").dictionary_decode(), strings)),
            entries.text("legacy_json_value", _checked_json).dictionary_decode(),
            self.object(entries, "dict_entries", places, depth + 1),
            self._array(entries, places, depth + 1),
            "null",
        )


def joined_by_owner(texts: pa.Array, owners: Int64s, count: int) -> pa.Array:
    """Join the texts of each of `count` owners with commas. One that has none gets null."""
    bounds: Array = np.searchsorted(owners, np.arange(count + 1)).astype(np.int32)
    lists = pa.ListArray.from_arrays(nullable(bounds), texts, mask=nullable(np.diff(bounds) == 0))
    return pc.binary_join(lists, ",")


def _quoted(texts: pa.Array) -> pa.Array:
    quoted = map_to_text(lambda text: _dumps(text or ""), texts.dictionary_encode())
    return pc.if_else(texts.is_valid(), quoted.dictionary_decode(), None)


def _checked_json(raw: bytes) -> str:
    """Respell JSON compactly. Text that is none becomes a string."""
    try:
        return _dumps(json.loads(raw, parse_constant=str)).encode().decode()
    except (ValueError, RecursionError):
        return _dumps(decode_name(raw))


_dumps = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode
