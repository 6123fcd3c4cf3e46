"""Reading one small header at a time, where each decides where the next one lies."""

import struct

import construct as c

from tracekit.formats.binary.layout import fields_of, size_of


def unpacker(layout: c.Struct) -> struct.Struct:
    """Turn a layout of big-endian integers into its `struct` form, which gives them in order."""
    codes, end = ">", 0
    for field in fields_of(layout).values():
        codes += "x" * (field.offset - end) + field.dtype.char
        end = field.offset + field.size
    return struct.Struct(codes + "x" * (size_of(layout) - end))
