"""The structures of perf.data, written little-endian. `in_byte_order` gives the other order.

Times, counts and ids that the kernel declares unsigned are read as signed, which leaves negative
numbers free to mean "not recorded".
"""

import construct as c

from tracekit.formats.linux.layouts import C_STRING

U8, U16, U32, U64 = c.Int8ul, c.Int16ul, c.Int32ul, c.Int64ul
S32, S64 = c.Int32sl, c.Int64sl

# The file

PIPE_HEADER = c.Struct("magic" / c.Bytes(8), "size" / U64)
SECTION = c.Struct("offset" / U64, "size" / U64)
FILE_HEADER = c.Struct(
    *PIPE_HEADER.subcons,
    "attr_size" / U64,
    "attrs_offset" / U64,
    "attrs_size" / U64,
    "data_offset" / U64,
    "data_size" / U64,
    c.Padding(16),
)
# The bitmap of features is an array of the writer's `long`.
FEATURE_BITS_64 = c.Array(4, U64)
FEATURE_BITS_32 = c.Array(8, U32)

# Older attributes are shorter, and read as if padded with zeros. Newer ones have a longer tail.
ATTRIBUTE = c.Struct(
    "type" / U32,
    "size" / U32,
    "config" / U64,
    "sample_period" / S64,
    "sample_type" / U64,
    "read_format" / U64,
    "flags" / U64,
    c.Padding(44),
    "clockid" / S32,
)
SHORTEST_ATTRIBUTE = 64
# Name and width of each bit field of `flags`, in the order of declaration.
ATTRIBUTE_FLAGS = (
    ("disabled", 1),
    ("inherit", 1),
    ("", 2),
    ("exclude_user", 1),
    ("exclude_kernel", 1),
    ("exclude_hv", 1),
    ("", 3),
    ("freq", 1),
    ("", 4),
    ("precise_ip", 2),
    ("", 1),
    ("sample_id_all", 1),
    ("exclude_host", 1),
    ("exclude_guest", 1),
    ("", 4),
    ("use_clockid", 1),
)
EVENT_ID = c.Struct("id" / S64)

# Features

STRING = c.Prefixed(U32, C_STRING)
EVENT_DESCRIPTIONS = c.Struct(
    "count" / U32,
    "attr_size" / U32,
    "events"
    / c.Array(
        c.this.count,
        c.Struct(
            c.Bytes(c.this._.attr_size),
            "id_count" / U32,
            "name" / STRING,
            "ids" / c.Bytes(c.this.id_count * EVENT_ID.sizeof()),
        ),
    ),
)
CLOCK_DATA = c.Struct("version" / U32, "clockid" / U32, "wall_ns" / S64, "clock_ns" / S64)

# simpleperf lists the symbols that were hit, file by file.
SIMPLEPERF_FILES = c.GreedyRange(c.Prefixed(U32, c.GreedyBytes))
SIMPLEPERF_FILE = c.Struct(
    "path" / C_STRING,
    "kind" / U32,
    "lowest_address" / U64,
    "symbols" / c.PrefixedArray(U32, c.Struct("address" / U64, "size" / U32, "name" / C_STRING)),
    "its_file_offset" / c.Optional(U64),
)
# Later versions write the same as protobuf, with only these two types of field.
PROTOBUF_FIELDS = c.GreedyRange(
    c.Struct(
        "tag" / c.VarInt,
        "value" / c.IfThenElse(c.this.tag & 7, c.Prefixed(c.VarInt, c.GreedyBytes), c.VarInt),
    )
)

# Records

RECORD_HEADER = c.Struct("type" / U32, "misc" / U16, "size" / U16)

_TASK = c.Struct("pid" / S32, "tid" / S32)
_IDENTIFIER = (1 << 16, "identifier" / S64)
_TID = (1 << 1, _TASK)
_TIME = (1 << 2, "time" / S64)
_ID = (1 << 6, "id" / S64)
_STREAM_ID = (1 << 9, "stream_id" / S64)
_CPU = (1 << 7, c.Struct("cpu" / S32, c.Padding(4)))

# Each member is present if its bit is in the event's `sample_type`. Counter values, the call chain
# and raw data follow in that order, and then parts that we skip.
SAMPLE_MEMBERS = (
    _IDENTIFIER,
    (1 << 0, "ip" / U64),
    _TID,
    _TIME,
    (1 << 3, "addr" / U64),
    _ID,
    _STREAM_ID,
    _CPU,
    (1 << 8, "period" / S64),
)
# What ends the kernel's other records when `sample_id_all` is set.
TRAILER_MEMBERS = (_TID, _TIME, _ID, _STREAM_ID, _CPU, _IDENTIFIER)

# Each member is present if its bit is in `read_format`; one with no bit always is.
_READ_TIMES = ((1 << 0, "time_enabled" / U64), (1 << 1, "time_running" / U64))
_READ_VALUE = (0, "value" / S64)
_READ_TAIL = ((1 << 2, "id" / S64), (1 << 4, "lost" / U64))
COUNTER_MEMBERS = (_READ_VALUE, *_READ_TIMES, *_READ_TAIL)
GROUP_MEMBERS = ((0, "count" / U64), *_READ_TIMES)
GROUP_COUNTER_MEMBERS = (_READ_VALUE, *_READ_TAIL)

CALLCHAIN = c.Struct("count" / U64)
CALLCHAIN_ENTRY = c.Struct("address" / U64)
RAW_DATA = c.Struct("size" / U32)
# What ends a sample, unless it has AUX data.
TAIL_MEMBERS = (
    (1 << 21, "cgroup" / S64),
    (1 << 22, "data_page" / U64),
    (1 << 23, "code_page" / U64),
)

# A name follows each of these five.
CGROUP = c.Struct(RECORD_HEADER, "id" / S64)
COMM = c.Struct(RECORD_HEADER, _TASK)
MMAP = c.Struct(RECORD_HEADER, _TASK, "start" / U64, "length" / U64, "file_offset" / U64)
MMAP2 = c.Struct(
    MMAP,
    "build_id_size" / U8,
    c.Padding(3),
    "build_id" / c.Bytes(20),
    "protection" / U32,
    "flags" / U32,
)
KSYMBOL = c.Struct(RECORD_HEADER, "start" / U64, "length" / U32, "kind" / U16, "flags" / U16)

FORK_OR_EXIT = c.Struct(
    RECORD_HEADER, "pid" / S32, "parent_pid" / S32, "tid" / S32, "parent_tid" / S32, "time" / S64
)
# That many call chain entries follow.
CALLCHAIN_DEFERRED = c.Struct(RECORD_HEADER, "cookie" / S64, "count" / U64)
LOST = c.Struct(RECORD_HEADER, "id" / S64, "count" / S64)
LOST_SAMPLES = c.Struct(RECORD_HEADER, "count" / S64)
THROTTLE = c.Struct(RECORD_HEADER, "time" / S64, "id" / S64, "stream_id" / S64)

BUILD_ID = c.Struct(
    *RECORD_HEADER.subcons,
    "pid" / S32,
    "build_id" / c.Bytes(20),
    "build_id_size" / U8,
    c.Padding(3),
    "path" / C_STRING,
)
FEATURE = c.Struct(RECORD_HEADER, "feature" / U64, "content" / c.GreedyBytes)
EVENT_UPDATE = c.Struct(RECORD_HEADER, "kind" / U64, "id" / S64, "name" / C_STRING)
TIME_CONV = c.Struct(
    RECORD_HEADER,
    "shift" / U64,
    "multiplier" / U64,
    "zero" / S64,
    "extension" / c.Optional(c.Struct(c.Padding(16), "has_zero" / U8, "wraps" / U8)),
)
COMPRESSED = c.Struct(RECORD_HEADER, "content" / c.GreedyBytes)
COMPRESSED2 = c.Struct(RECORD_HEADER, "content" / c.Prefixed(U64, c.GreedyBytes))

# A payload follows each of these two, and is not counted in the record's size.
TRACING_DATA_RECORD = c.Struct(RECORD_HEADER, "payload_size" / U32)
AUXTRACE = c.Struct(RECORD_HEADER, "payload_size" / U64)
