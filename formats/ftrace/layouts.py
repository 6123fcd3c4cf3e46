"""The structures of trace.dat, little-endian. `in_byte_order` gives the other order.

They follow trace-cmd.dat.v6(5) and trace-cmd.dat.v7(5). What trace.dat shares with perf.data is in
`formats/linux/layouts.py`.
"""

from enum import IntEnum

import construct as c

from tracekit.formats.linux.layouts import C_STRING, OPENING, TRACING_DATA

U16, U32, U64, S64 = c.Int16ul, c.Int32ul, c.Int64ul, c.Int64sl


class Option(IntEnum):
    """The options that are read. From `RING_HEADERS` on, each is the offset of a section."""

    DONE = 0
    DATE = 1
    BUFFER = 3
    TRACE_CLOCK = 4
    UNAME = 5
    OFFSET = 7
    TIME_SHIFT = 12
    TSC_TO_NS = 14
    RING_HEADERS = 16
    FTRACE_FORMATS = 17
    SYSTEMS = 18
    KALLSYMS = 19
    PRINTK = 20
    COMMAND_NAMES = 21
    TEXT_BUFFER = 22


TEXT_32, TEXT_64 = c.Prefixed(U32, c.GreedyBytes), c.Prefixed(U64, c.GreedyBytes)
OPTION_ID = U16
OFFSET = U64

# Version 6 has its parts in a fixed order. A marker then says which part is next.
V6_HEADER = c.Struct(
    *TRACING_DATA.subcons,
    "kallsyms" / TEXT_32,
    "printk" / TEXT_32,
    "command_names" / TEXT_64,
    "cpus" / U32,
)
V6_MARKER = c.Bytes(10)
V6_OPTIONS, V6_PAGES, V6_TEXT = b"options  \0", b"flyrecord\0", b"latency  \0"
V6_CPU = c.Struct("offset" / U64, "size" / U64)
V6_BUFFER = c.Struct("offset" / U64, "name" / C_STRING)

# Version 7 has sections, which a chain of option sections points to.
V7_HEADER = c.Struct(*OPENING.subcons, "compression" / C_STRING, C_STRING, "options" / U64)
SECTION = c.Struct("id" / U16, "flags" / U16, c.Padding(4), "size" / U64)
SECTION_COMPRESSED = 1
V7_BUFFER = c.Struct(
    *V6_BUFFER.subcons,
    "clock" / C_STRING,
    "page_size" / U32,
    "count" / U32,
    "cpus" / c.Array(c.this.count, c.Struct("cpu" / U32, *V6_CPU.subcons)),
)
# A compressed section is one chunk. A CPU's compressed pages are a count, and that many chunks.
CHUNK_COUNT = U32
CHUNK = c.Struct("packed_size" / U32, "size" / U32)

TSC_TO_NS = c.Struct("multiplier" / U32, "shift" / U32)
# What a guest's times were measured to differ from its host's, CPU by CPU.
_READINGS = c.Struct(
    "count" / U32,
    "times" / c.Array(c.this.count, S64),
    "offsets" / c.Array(c.this.count, S64),
    "scales" / c.Array(c.this.count, S64),
)
TIME_SHIFT = c.Struct(
    c.Padding(8),
    "flags" / U32,
    "count" / U32,
    "cpus" / c.Array(c.this.count, _READINGS),
    # Later versions add the number of fraction bits of every scale.
    "fractions" / c.GreedyRange(S64),
)
TIME_SHIFT_INTERPOLATES = 1

# The kernel's ring buffer. `commit` is a `long`: the bytes in use, and two flags.
PAGE_HEADERS = {
    4: c.Struct("time" / U64, "commit" / U32),
    8: c.Struct("time" / U64, "commit" / U64),
}
# These are C bit fields, so the order of the two depends on the byte order.
_KIND, _DELTA = "kind" / c.BitsInteger(5), "delta" / c.BitsInteger(27)
EVENT_HEADERS = {
    False: c.Struct(c.ByteSwapped(c.BitStruct(_DELTA, _KIND))),
    True: c.Struct(c.BitStruct(_KIND, _DELTA)),
}
