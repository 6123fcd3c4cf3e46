"""The column encoder must write exactly what the protobuf library writes."""

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from hypothesis import given
from hypothesis import strategies as st

from tracekit.converters.protobuf.columns import Repeated, When, encode

Field = descriptor_pb2.FieldDescriptorProto


def integers(bits, signed):
    low = -(1 << bits - 1) if signed else 0
    return st.integers(low, low + (1 << bits) - 1)


SCALARS = {
    "int32": (pa.int32(), integers(32, True)),
    "int64": (pa.int64(), integers(64, True)),
    "uint32": (pa.uint32(), integers(32, False)),
    "uint64": (pa.uint64(), integers(64, False)),
    "sint32": (pa.int32(), integers(32, True)),
    "sint64": (pa.int64(), integers(64, True)),
    "fixed32": (pa.uint32(), integers(32, False)),
    "fixed64": (pa.uint64(), integers(64, False)),
    "sfixed32": (pa.int32(), integers(32, True)),
    "sfixed64": (pa.int64(), integers(64, True)),
    "bool": (pa.bool_(), st.booleans()),
    "float": (pa.float32(), st.floats(width=32, allow_nan=False)),
    "double": (pa.float64(), st.floats(allow_nan=False)),
    "string": (pa.string(), st.text()),
    # Long enough for lengths of two and three bytes.
    "bytes": (pa.binary(), st.binary() | st.sampled_from([120, 127, 128, 16384]).map(bytes)),
}


def message_class():
    """Make a message with each type as a single, a repeated and a packed field, and itself."""
    file = descriptor_pb2.FileDescriptorProto(name="test.proto")
    fields = file.message_type.add(name="Row").field

    def add(name, kind, label, **options):
        number = 1 + len(fields) ** 3
        fields.add(name=name, number=number, type=f"TYPE_{kind.upper()}", label=label, **options)

    add("child", "message", Field.LABEL_OPTIONAL, type_name=".Row")
    add("children", "message", Field.LABEL_REPEATED, type_name=".Row")
    for kind in SCALARS:
        add(f"one_{kind}", kind, Field.LABEL_OPTIONAL)
        add(f"many_{kind}", kind, Field.LABEL_REPEATED)
        if kind not in ("string", "bytes"):
            add(f"packed_{kind}", kind, Field.LABEL_REPEATED, options={"packed": True})
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Row"))


Row = message_class()


def draw_fields(draw, rows, depth):
    """Return some fields as columns, and the same as one dict for each row."""
    names = [f.name for f in Row.DESCRIPTOR.fields if f.message_type is None]
    chosen = draw(st.sets(st.sampled_from(names), max_size=3))
    if depth:
        chosen |= draw(st.sets(st.sampled_from(["child", "children"])))
    columns, expected = {}, [{} for _ in range(rows)]
    for field in Row.DESCRIPTOR.fields:
        if field.name in chosen:
            columns[field.name], values = draw_field(draw, field, rows, depth)
            for row, value in zip(expected, values, strict=True):
                row[field.name] = value
    return columns, expected


def draw_field(draw, field, rows, depth):
    def one_each(strategy):
        return draw(st.lists(strategy, min_size=rows, max_size=rows))

    if field.is_repeated:
        bounds = np.cumsum([0, *one_each(st.integers(0, 3))])
        items, values = draw_items(draw, field, int(bounds[-1]), depth, nulls=False)
        column = Repeated(bounds, items)
        values = [values[bounds[row] : bounds[row + 1]] for row in range(rows)]
    else:
        column, values = draw_items(draw, field, rows, depth, nulls=True)
    if draw(st.booleans()):
        present = one_each(st.booleans())
        column = When(np.array(present, bool), column)
        values = [value if kept else None for value, kept in zip(values, present, strict=True)]
    return column, values


def draw_items(draw, field, rows, depth, nulls):
    if field.message_type is not None:
        return draw_fields(draw, rows, depth - 1)
    kind, values = SCALARS[field.name.split("_")[1]]
    if not field.is_packed and draw(st.booleans()):
        constant = draw(values)
        return constant, [constant] * rows
    drawn = draw(st.lists(values | st.none() if nulls else values, min_size=rows, max_size=rows))
    return pa.array([None, *drawn], kind).slice(1), drawn


@pytest.mark.parametrize("rows", [0, 1, 2, 5])
@pytest.mark.parametrize("depth", [0, 1, 3])
@given(data=st.data())
def test_bytes_equal_the_protobuf_librarys(rows, depth, data):
    columns, expected = draw_fields(data.draw, rows, depth)
    assert encode(Row, columns, rows) == b"".join(Row(**r).SerializeToString() for r in expected)


@pytest.mark.parametrize("size", [*range(118, 130), *range(16370, 16386), 1 << 21])
def test_nested_lengths_at_each_width(size):
    fields = {"child": {"child": {"one_bytes": pa.array([bytes(size), b"x"])}}}
    rows = [Row(child={"child": {"one_bytes": data}}) for data in (bytes(size), b"x")]
    assert encode(Row, fields, 2) == b"".join(row.SerializeToString() for row in rows)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.uint16, ">i4", ">i8", bool])
def test_any_integer_column_fits_a_varint(dtype):
    values = np.array([0, 1, 100, -1, 5, 6]).astype(dtype)[::-1]
    expected = b"".join(Row(one_int64=int(value)).SerializeToString() for value in values)
    assert encode(Row, {"one_int64": values}, len(values)) == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"one_int64": np.arange(2)},
        {"one_string": pa.array(["a", "b"])},
        {"one_int64": When(np.array([True, False]), np.arange(3))},
        {"many_int64": Repeated(np.array([0, 2, 1, 3]), np.arange(3))},
    ],
)
def test_columns_that_do_not_cover_the_rows_are_refused(fields):
    with pytest.raises(ValueError, match=r"shorter|ascend"):
        encode(Row, fields, 3)
