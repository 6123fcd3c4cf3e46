"""The framing round OTLP's protobuf messages."""

import construct as c

# The collector's file exporter writes this before each `TracesData`.
LIST_LENGTH = c.Int32ub

# Field 1 of `TracesData`: a `ResourceSpans` of this length follows.
RESOURCE_HEADER = c.Struct("tag" / c.Const(b"\x0a"), "length" / c.VarInt)
