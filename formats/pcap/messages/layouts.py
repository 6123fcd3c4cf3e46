"""The binary headers inside streams, and a quick way to read one at a time."""

import struct

import construct as c

from tracekit.formats.binary.layout import fields_of, size_of

DNS_LENGTH = c.Struct("length" / c.Int16ub)
DNS_HEADER = c.Struct("id" / c.Int16ub, "flags" / c.Int16ub, "questions" / c.Int16ub, c.Padding(6))
# This follows the question's name.
DNS_QUESTION = c.Struct("type" / c.Int16ub, "class" / c.Int16ub)

HTTP2_FRAME = c.Struct(
    "length_high" / c.Int8ub,
    "length_low" / c.Int16ub,
    "type" / c.Int8ub,
    "flags" / c.Int8ub,
    "stream" / c.Int32ub,
)

TLS_RECORD = c.Struct(
    "type" / c.Int8ub,
    "major" / c.Int8ub,
    "minor" / c.Int8ub,
    "length" / c.Int16ub,
)
TLS_HANDSHAKE = c.Struct("record" / TLS_RECORD, "message" / c.Int8ub)

# Enough of a payload to tell HTTP by.
FIRST_LETTERS = c.Struct("letters" / c.Int32ul)


def unpacker(layout: c.Struct) -> struct.Struct:
    """Turn a layout of big-endian integers into its `struct` form, which gives them in order."""
    codes, end = ">", 0
    for field in fields_of(layout).values():
        codes += "x" * (field.offset - end) + field.dtype.char
        end = field.offset + field.size
    return struct.Struct(codes + "x" * (size_of(layout) - end))
