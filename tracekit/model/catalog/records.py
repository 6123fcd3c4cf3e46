"""Tables that any reader may fill: raw records, intervals, values and gaps."""

import pyarrow as pa

from tracekit.model.schema import (
    BOOL,
    FLOAT,
    INSTANT,
    INT32,
    INT64,
    INTERVAL,
    ORIGIN,
    TEXT,
    Column,
    Table,
)

CONTEXT = (
    Column("cpu", INT32, "The CPU: physical in a xentrace, the kernel's own number in perf.data"),
    Column("domain", INT32, "The Xen domain (32767 is idle), or a KVM guest's pid"),
    Column("vcpu", INT32, "The vCPU of that domain"),
    Column("pid", INT32, "The process"),
    Column("tid", INT32, "The thread"),
)

_OWN_TRACK = Column("_track", INT32, "In an application's trace, its row in `_tracks`")

EVENTS = Table(
    "events",
    "a xentrace record or a tracepoint hit, in time order within each source",
    (
        *INSTANT,
        Column("name", TEXT, "The event's name"),
        Column("code", INT64, "The format's event id"),
        *CONTEXT,
        *ORIGIN,
        Column("_order", INT64, "Its rank among the source's events; ascends within each table"),
        Column("_drawn", BOOL, "A state or slice already shows it, so `--all-events` does not"),
    ),
)

SLICES = Table(
    "slices",
    "an interval other than a state. `dur` is null where the capture holds no end",
    (
        *INTERVAL,
        Column("track", TEXT, "The row that it is drawn on, such as `CPU 0 softirq`"),
        Column(
            "category",
            TEXT,
            "What kind of work it is. An application's trace has categories of its own",
            {
                "irq": "a hardware interrupt handler",
                "softirq": "a softirq handler",
                "syscall": "a system call",
                "function": "a call of a kernel function",
                "vmexit": "from a VM exit to that vCPU's next entry",
                "hypercall": "a hypercall; Xen records no return",
            },
        ),
        Column("name", TEXT, "The handler, call or exit reason, or what an application called it"),
        *CONTEXT,
        *ORIGIN,
        Column("arguments", pa.string(), "What an application recorded with it, as a JSON object"),
        _OWN_TRACK,
        Column("_stack", INT64, "Slices nest only in others that have the same value here"),
        Column("_slice", INT64, "Its number in its source, in the order of the file"),
    ),
    clipped=True,
)

COUNTERS = Table(
    "counters",
    "a value that holds until the next one on its track",
    (
        *INSTANT,
        Column("track", TEXT, "What is counted, and its unit"),
        Column("value", FLOAT, "The value"),
        *ORIGIN,
        _OWN_TRACK,
    ),
)

TRACKS = Table(
    "_tracks",
    "a track of an application's trace. It is a thread's own if it has no `name`",
    (
        Column("track", INT32, "Its number in its source, from 0"),
        Column("pid", INT32, "The process"),
        Column("tid", INT32, "The thread"),
        Column("process", TEXT, "The name of the process"),
        Column("thread", TEXT, "The name of the thread"),
        Column("name", TEXT, "What it shows"),
        *ORIGIN,
    ),
)

FLOWS = Table(
    "_flows",
    "an arrow between two slices of an application's trace",
    (
        Column("origin", INT64, "The `_slice` that it leaves"),
        Column("target", INT64, "The `_slice` that it reaches"),
        Column("is_forward", BOOL, "The origin starts before the target does"),
        *ORIGIN,
    ),
)

LOSSES = Table(
    "losses",
    "a gap in a capture",
    (
        *INTERVAL,
        Column("cpu", INT32, "The CPU whose records are missing"),
        Column("count", INT64, "How many records or packets are missing"),
        Column("_cause", TEXT, "A few words to draw, such as `lost records` or `throttled`"),
        *ORIGIN,
    ),
    clipped=True,
)

TABLES = (EVENTS, SLICES, COUNTERS, TRACKS, FLOWS, LOSSES)
