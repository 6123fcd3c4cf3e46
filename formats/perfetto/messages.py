"""Many protobuf messages of one type, with each field as a column.

Fields are named as in the generated class, whose descriptor gives their numbers and types.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor as Field

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.rows import NO_ROWS, NONE, marked
from tracekit.formats.binary.interning import decode_name, gather_text
from tracekit.formats.perfetto._fields import list_fields

# Any other type is a varint.
_WIRE_TYPES = {Field.TYPE_DOUBLE: 1, Field.TYPE_FIXED64: 1}
_WIRE_TYPES |= dict.fromkeys((Field.TYPE_STRING, Field.TYPE_BYTES, Field.TYPE_MESSAGE), 2)


class Messages:
    """The messages in some ranges of `data`. Of a field that a message repeats, the last counts."""

    def __init__(self, descriptor: Any, data: Array, starts: Int64s, ends: Int64s) -> None:
        self.descriptor, self._data, self.starts, self.ends = descriptor, data, starts, ends
        fields, self.stops = list_fields(data, starts, ends)
        self._owners, self._tags, self._values, self._field_ends = fields
        tags, counts = np.unique(self._tags, return_counts=True)
        self.tag_counts: dict[int, int] = dict(zip(tags.tolist(), counts.tolist(), strict=True))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def is_sound(self) -> Mask:
        sound: Mask = self.stops == self.ends
        return sound

    def take(self, rows: Int64s) -> "Messages":
        return Messages(self.descriptor, self._data, self.starts[rows], self.ends[rows])

    def encoded(self, row: int) -> bytes:
        return self._data[self.starts[row] : self.ends[row]].tobytes()

    def has(self, name: str) -> Mask:
        return marked(len(self), self._owners[self._find(name)])

    def number(self, name: str, default: int | Int64s = 0) -> Int64s:
        """Return a numeric field's 64 bits. View them as what they are, if that is not int64."""
        return self._by_message(self._values, self._find(name), default)

    def text(self, name: str, decode: Callable[[bytes], str] = decode_name) -> pa.DictionaryArray:
        starts, ends = self._ranges(name, NONE)
        return gather_text(self._data, starts, ends - starts, decode, until_nul=False)

    def message(self, name: str) -> "Messages":
        """Return a message for each of these, which is empty where the field is absent."""
        return Messages(self._type_of(name), self._data, *self._ranges(name, 0))

    def numbers(self, name: str) -> tuple[Int64s, Int64s]:
        """Return a repeated field as the message of each item, and the items."""
        fields = self._find(name)
        return self._owners[fields], self._values[fields]

    def messages(self, name: str) -> tuple[Int64s, "Messages"]:
        fields = self._find(name)
        ranges = self._values[fields], self._field_ends[fields]
        return self._owners[fields], Messages(self._type_of(name), self._data, *ranges)

    def texts(self, name: str) -> tuple[Int64s, pa.DictionaryArray]:
        fields = self._find(name)
        starts, ends = self._values[fields], self._field_ends[fields]
        return self._owners[fields], gather_text(self._data, starts, ends - starts, until_nul=False)

    def _type_of(self, name: str) -> Any:
        return self.descriptor.fields_by_name[name].message_type

    def _find(self, name: str) -> Int64s:
        """A field that this version of the `perfetto` package lacks is in no message."""
        field = self.descriptor.fields_by_name.get(name)
        tag = field and field.number << 3 | _WIRE_TYPES.get(field.type, 0)
        return np.flatnonzero(self._tags == tag) if tag in self.tag_counts else NO_ROWS

    def _ranges(self, name: str, default: int) -> tuple[Int64s, Int64s]:
        fields = self._find(name)
        starts = self._by_message(self._values, fields, default)
        return starts, self._by_message(self._field_ends, fields, default)

    def _by_message(self, column: Int64s, fields: Int64s, default: int | Int64s) -> Int64s:
        values = np.full(len(self), default, np.int64)
        values[self._owners[fields]] = column[fields]
        return values
