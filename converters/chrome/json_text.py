"""Columns of JSON text. A null stays null, so that the caller can leave the row's part out."""

import json
import re

import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, Int64s, as_text, is_valid, nullable, to_numpy
from tracekit.columns.strings import byte_ranges, in_hex, joined, map_to_text
from tracekit.converters.timeline.shapes import ArgumentKind, classify, list_items

_TEXT = pa.large_string()
_FINAL_BACKSLASH = re.compile(r'(?<!\\)((?:\\\\)*)\\\\"')


def dumps(value: object) -> str:
    """Write one value. Perfetto misreads a string that ends in the short escape of a backslash."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return _FINAL_BACKSLASH.sub(r'\1\\u005c"', text) if r'\\"' in text else text


def concatenated(column: pa.Array) -> memoryview:
    """Return the bytes of all rows that are not null, without a copy."""
    data, bounds = byte_ranges(column)
    return data[bounds[0] : bounds[-1]].data


def integers(values: Array) -> pa.Array:
    return nullable(values).cast(_TEXT)


def microseconds(ns: Int64s) -> pa.Array:
    """Write three exact decimals, by reading nanoseconds as a fixed-point number."""
    return nullable(ns).view(pa.decimal64(18, 3)).cast(_TEXT)


def strings(column: pa.Array) -> pa.Array:
    """Quote text, with null as an empty string."""
    quoted = map_to_text(lambda text: dumps(text or ""), as_text(column))
    return quoted.dictionary.cast(_TEXT).take(quoted.indices)


def values(column: pa.Array) -> pa.Array:
    """Write a column of arguments."""
    kind, column = classify(column)
    if kind is ArgumentKind.LIST:
        text = _lists(column)
    elif kind is ArgumentKind.TEXT:
        text = strings(column)
    elif kind is ArgumentKind.ADDRESS:
        text = _addresses(column)
    else:
        text = column.cast(_TEXT)
    if kind is ArgumentKind.REAL:
        # JSON has no NaN or infinity, and a bare one makes Perfetto's importer spin.
        text = pc.if_else(pc.is_finite(column), text, joined('"', text, '"'))
    return only(is_valid(column), text)


def members(columns: dict[str, pa.Array]) -> pa.Array:
    """Write the inside of an object, leaving out each row's nulls."""
    parts = [
        joined(f",{dumps(key)}:", values(column)).fill_null("") for key, column in columns.items()
    ]
    return pc.utf8_replace_slice(joined(*parts), 0, 1, "")


def only(wanted: Array, text: pa.Array) -> pa.Array:
    return text if wanted.all() else pc.if_else(nullable(wanted), text, None)


def _addresses(column: pa.Array) -> pa.Array:
    """Write hex strings, because readers of JSON round a number this large."""
    big_endian = pa.py_buffer(to_numpy(column, 0).astype(">u8"))
    digits = in_hex(pa.Array.from_buffers(pa.binary(8), len(column), [None, big_endian]))
    return joined('"0x', pc.ascii_lpad(pc.ascii_ltrim(digits, "0"), 1, "0").cast(_TEXT), '"')


def _lists(column: pa.Array) -> pa.Array:
    bounds, items = list_items(column)
    lists = pa.LargeListArray.from_arrays(nullable(bounds), values(items).fill_null("null"))
    return joined("[", pc.binary_join(lists, pa.scalar(",", _TEXT)), "]")
