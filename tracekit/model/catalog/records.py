"""Tables that any reader may fill: raw records, intervals, values and gaps."""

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
    Column("domain", INT32, "The Xen domain; 32767 is idle"),
    Column("vcpu", INT32, "The vCPU of that domain"),
    Column("pid", INT32, "The process"),
    Column("tid", INT32, "The thread"),
)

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
            "What kind of work it is",
            {
                "irq": "a hardware interrupt handler",
                "softirq": "a softirq handler",
                "syscall": "a system call",
                "function": "a call of a kernel function",
                "vmexit": "from a VM exit to that vCPU's next entry",
                "hypercall": "a hypercall; Xen records no return",
            },
        ),
        Column("name", TEXT, "The handler, call or exit reason"),
        *CONTEXT,
        *ORIGIN,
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

TABLES = (EVENTS, SLICES, COUNTERS, LOSSES)
