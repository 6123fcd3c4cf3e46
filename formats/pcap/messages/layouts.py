"""The binary headers inside streams, and a quick way to read one at a time."""

import struct

import construct as c

from tracekit.formats.binary.layout import fields_of, size_of

FIRST_BYTES = c.Struct("bytes" / c.Array(8, c.Int8ub))

DNS_OVER_TCP = c.Struct("length" / c.Int16ub)
DNS_HEADER = c.Struct(
    "id" / c.Int16ub,
    "flags" / c.Int16ub,
    "questions" / c.Int16ub,
    "answers" / c.Int16ub,
    c.Padding(4),
)
# These two follow a name.
DNS_QUESTION = c.Struct("type" / c.Int16ub, "class" / c.Int16ub)
DNS_RECORD = c.Struct("type" / c.Int16ub, c.Padding(6), "length" / c.Int16ub)

HTTP2_FRAME = c.Struct(
    "length" / c.Bytes(3),
    "kind" / c.Int8ub,
    "flags" / c.Int8ub,
    "stream" / c.Int32ub,
)
# The part after the length, whose three bytes only `Framing` reads as a number.
HTTP2_FRAME_FIELDS = c.Struct(c.Padding(3), *HTTP2_FRAME.subcons[1:])
GRPC_MESSAGE = c.Struct("compressed" / c.Int8ub, "length" / c.Int32ub)

TLS_RECORD = c.Struct("kind" / c.Int8ub, "version" / c.Int16ub, "length" / c.Int16ub)

# The length counts itself. A client's first message has no kind.
POSTGRESQL_MESSAGE = c.Struct("kind" / c.Int8ub, "length" / c.Int32ub)
POSTGRESQL_STARTUP = c.Struct("length" / c.Int32ub, "major" / c.Int16ub, "minor" / c.Int16ub)

# The length is little-endian.
MYSQL_PACKET = c.Struct("length" / c.Bytes(3), "number" / c.Int8ul, "kind" / c.Int8ul)


def unpacker(layout: c.Struct) -> struct.Struct:
    """Turn a layout of big-endian integers into its `struct` form, which gives them in order."""
    codes, end = ">", 0
    for field in fields_of(layout).values():
        codes += "x" * (field.offset - end) + field.dtype.char
        end = field.offset + field.size
    return struct.Struct(codes + "x" * (size_of(layout) - end))
