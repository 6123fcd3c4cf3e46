"""The tracing data of perf.data and trace.dat, little-endian. `in_byte_order` gives the other."""

import construct as c

C_STRING = c.NullTerminated(c.GreedyBytes, require=False)
_TEXT = c.Prefixed(c.Int64ul, c.GreedyBytes)
_COUNT = "count" / c.Int32ul

MAGIC = b"\x17\x08\x44tracing"
OPENING = c.Struct(
    c.Const(MAGIC),
    "version" / C_STRING,
    "big_endian" / c.Int8ul,
    "long_size" / c.Int8ul,
    "page_size" / c.Int32ul,
)
RING_HEADERS = c.Struct(
    c.Const(b"header_page\0"), "header_page" / _TEXT, c.Const(b"header_event\0"), _TEXT
)
# The `format` files of one system's tracepoints.
FORMATS = c.Struct(_COUNT, "formats" / c.Array(c.this.count, _TEXT))
SYSTEMS = c.Struct(
    _COUNT, "systems" / c.Array(c.this.count, c.Struct("name" / C_STRING, *FORMATS.subcons))
)
TRACING_DATA = c.Struct(
    *OPENING.subcons, *RING_HEADERS.subcons, "ftrace" / FORMATS, *SYSTEMS.subcons
)

# What every event's raw data begins with.
COMMON_FIELDS = c.Struct("type" / c.Int16ul, "flags" / c.Int8ul, c.Padding(1), "tid" / c.Int32sl)
# Where a tracepoint's field of variable length lies.
DATA_LOCATION = c.Struct(
    c.ByteSwapped(c.BitStruct("length" / c.BitsInteger(16), "offset" / c.BitsInteger(16)))
)
