"""Encode one message for each row of some columns.

Fields are named as in the generated class, whose descriptor gives their numbers and types:

    encode(Trace, {"packet": {"timestamp": times, "track_event": {"name": "tick"}}}, len(times))

Protobuf merges messages that follow one another, so that example is one `Trace` of many packets.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from google.protobuf.descriptor import FieldDescriptor as Field
from google.protobuf.message_factory import GetMessageClass

from tracekit.columns.arrow import Array, Int64s, Mask, is_valid, to_numpy
from tracekit.converters.protobuf import steps
from tracekit.converters.protobuf._wire import Action, run
from tracekit.converters.protobuf.steps import Step

# A NumPy or Arrow column (nulls are left out); a constant; `Fields` for a nested message; a list
# of values for a field repeated that many times; `When`; `Repeated`; or None to leave it out.
Value: TypeAlias = Any
Fields: TypeAlias = Mapping[str, Value]


@dataclass(frozen=True)
class When:
    """A field that only some rows have. `value` still has an entry for every row."""

    present: Mask
    value: Value


@dataclass(frozen=True)
class Repeated:
    """Row `i` holds `items[bounds[i]:bounds[i + 1]]`, packed if the schema says so."""

    bounds: Array
    items: Value

    @classmethod
    def in_one_row(cls, count: int, items: Value) -> "Repeated":
        return cls(np.array([0, count]), items)


_VARINT, _EIGHT_BYTES, _DELIMITED, _FOUR_BYTES = 0, 1, 2, 5
_FIXED_TYPES: dict[int, np.dtype[Any]] = {
    Field.TYPE_DOUBLE: np.dtype("<f8"),
    Field.TYPE_FIXED64: np.dtype("<u8"),
    Field.TYPE_SFIXED64: np.dtype("<i8"),
    Field.TYPE_FLOAT: np.dtype("<f4"),
    Field.TYPE_FIXED32: np.dtype("<u4"),
    Field.TYPE_SFIXED32: np.dtype("<i4"),
}


def encode(message_class: Any, fields: Fields, rows: int = 1) -> memoryview:
    """Return `rows` messages, back to back, with their fields in the order given."""
    return run(steps.folded(_body(message_class.DESCRIPTOR, fields)), rows).data


def _body(descriptor: Any, fields: Fields) -> list[Step]:
    by_name = descriptor.fields_by_name
    return [step for name, value in fields.items() for step in _field(by_name[name], value)]


def _field(field: Any, value: Value, present: Mask | None = None) -> list[Step]:
    if value is None:
        return []
    if isinstance(value, np.ndarray):
        return [_number(field, value, present)]
    if isinstance(value, dict):
        return steps.message(_tag(field, _DELIMITED), _body(field.message_type, value), present)
    if isinstance(value, list):
        return [step for item in value for step in _field(field, item, present)]
    if isinstance(value, When):
        return _conditional(field, value, present)
    if isinstance(value, Repeated):
        return [_repeated(field, value, present)]
    if isinstance(value, pa.Array):
        return _arrow_column(field, value, present)
    return steps.constant(_constant(field, value), present)


def _conditional(field: Any, value: When, outer: Mask | None) -> list[Step]:
    present = np.ascontiguousarray(value.present if outer is None else value.present & outer)
    count = np.count_nonzero(present)
    return _field(field, value.value, None if count == len(present) else present) if count else []


def _arrow_column(field: Any, column: pa.Array, present: Mask | None) -> list[Step]:
    if column.null_count:
        valid = is_valid(column)
        present = valid if present is None else present & valid
    if field.type not in (Field.TYPE_STRING, Field.TYPE_BYTES):
        return [_number(field, to_numpy(column, 0), present)]
    column = column.cast(pa.large_binary())
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64)[column.offset :]
    values = np.frombuffer(data or b"", np.uint8)
    return [Step(Action.SIZED, _tag(field, _DELIMITED), values, bounds, present)]


def _number(field: Any, values: Array, present: Mask | None) -> Step:
    if (dtype := _FIXED_TYPES.get(field.type)) is not None:
        wide = dtype.itemsize == 8
        action, wire = (Action.FIXED64, _EIGHT_BYTES) if wide else (Action.FIXED32, _FOUR_BYTES)
        return Step(action, _tag(field, wire), np.ascontiguousarray(values, dtype), None, present)
    if field.type in (Field.TYPE_SINT32, Field.TYPE_SINT64):
        values = values.astype(np.int64)
        values = (values << 1) ^ (values >> 63)
    if np.can_cast(values.dtype, np.int32):
        action, values = Action.VARINT32, np.ascontiguousarray(values, np.int32)
    else:
        kind = np.uint64 if values.dtype == np.uint64 else np.int64
        action, values = Action.VARINT64, np.ascontiguousarray(values, kind)
    return Step(action, _tag(field, _VARINT), values, None, present)


def _repeated(field: Any, value: Repeated, present: Mask | None) -> Step:
    """Encode the items as rows of their own; each outer row then copies its share."""
    program = _field(field, value.items)
    if field.is_packed:
        for step in program:
            step.prefix = b""
    count = int(value.bounds[-1])
    item_bounds: Int64s = np.empty(count + 1, np.int64)
    data = run(steps.folded(program), count, item_bounds)
    bounds = item_bounds[value.bounds]
    if not field.is_packed:
        return Step(Action.VERBATIM, b"", data, bounds, present)
    filled = bounds[1:] > bounds[:-1]
    present = filled if present is None else present & filled
    return Step(Action.SIZED, _tag(field, _DELIMITED), data, bounds, present)


def _constant(field: Any, value: object) -> bytes:
    holder = GetMessageClass(field.containing_type)
    encoded: bytes = holder(
        **{field.name: [value] if field.is_repeated else value}
    ).SerializePartialToString()
    return encoded


@cache
def _tag(field: Any, wire_type: int) -> bytes:
    key, tag = field.number << 3 | wire_type, b""
    while key > 0x7F:
        tag += bytes([key & 0x7F | 0x80])
        key >>= 7
    return tag + bytes([key])
