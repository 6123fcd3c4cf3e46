"""Tables of what a kernel's threads did."""

from tracekit.model.schema import (
    INSTANT,
    INT32,
    INT64,
    INTERVAL,
    ORIGIN,
    TEXT,
    UINT64,
    Column,
    Table,
)

CPU = Column("cpu", INT32, "The CPU, as the machine's kernel numbers it")
PID = Column("pid", INT32, "The process")
TID = Column("tid", INT32, "The thread")
COMM = Column("comm", TEXT, "The thread's name at that time")
CGROUP = Column(
    "cgroup", TEXT, "The path of the thread's cgroup, given `perf record --all-cgroups`"
)
MODULE = Column("module", TEXT, "The binary, or the kernel or its module, as perf names it")
SYMBOL = Column("symbol", TEXT, "The function, where it could be resolved")

SAMPLES = Table(
    "samples",
    "a perf sample of any event, tracepoints included; each member of a sampled group",
    (
        *INSTANT,
        Column("event", TEXT, "The event, as `perf script` names it"),
        Column("period", INT64, "How many events, or ns, the sample stands for"),
        CPU,
        PID,
        TID,
        COMM,
        Column("ip", UINT64, "The instruction address"),
        Column(
            "mode",
            TEXT,
            "What the CPU was running",
            {
                "kernel": "the machine's kernel",
                "user": "one of its programs",
                "hypervisor": "the hypervisor",
                "guest_kernel": "a guest's kernel",
                "guest_user": "a guest's program",
            },
        ),
        MODULE,
        SYMBOL,
        Column("stack", INT64, "Its call stack in `stacks`; one frame if none was recorded"),
        *ORIGIN,
        CGROUP,
    ),
)

STACKS = Table(
    "stacks",
    "a frame of a distinct call stack",
    (
        Column("stack", INT64, "The stack's id, unique in the trace"),
        Column("depth", INT32, "0 is the leaf"),
        MODULE,
        SYMBOL,
        Column("offset", UINT64, "The offset in the module's file; else the address itself"),
        Column("_build_id", TEXT, "The module's build id, in hex"),
        Column("_file", TEXT, "The source file, where `perf script` printed it"),
        Column("_line", INT32, "The line in that file"),
        *ORIGIN,
    ),
)

SAMPLED_EVENTS = Table(
    "_sampled_events",
    "an event that a capture was set to record",
    (
        Column("event", TEXT, "As in `samples`"),
        Column(
            "kind",
            TEXT,
            "What its samples measure",
            {"clock": "ns of CPU time", "counter": "a count of events", "tracepoint": "hits"},
        ),
        *ORIGIN,
    ),
)

THREAD_STATES = Table(
    "thread_states",
    "a thread, other than the idle task, in one state",
    (
        *INTERVAL,
        PID,
        TID,
        COMM,
        Column("cpu", INT32, "The CPU that it runs on or waits for"),
        Column(
            "state",
            TEXT,
            "What it was doing",
            {
                "running": "on a CPU",
                "runnable": "waiting for a CPU",
                "sleeping": "waiting for an event",
                "uninterruptible": "waiting, usually for I/O",
                "idle": "a kernel thread with no work",
                "stopped": "stopped, traced or parked",
                "lost": "unknown, because records were lost",
            },
        ),
        Column("waker_tid", INT32, "The thread that made it runnable; 0 is the idle task"),
        Column("_waker_cpu", INT32, "The CPU on which it was woken"),
        Column(
            "_waker_context",
            TEXT,
            "What woke it. In an interrupt, `waker_tid` is only the thread that was interrupted",
            {"thread": "that thread", "softirq": "a softirq", "hardirq": "an interrupt or a timer"},
        ),
        Column(
            "_first_state", TEXT, "Of a state that is `lost` as its end was missed: how it began"
        ),
        Column("_end_state", TEXT, "Of a running row: the state that follows, or `dead`"),
        Column("_priority", INT32, "The kernel's priority; 120 is normal"),
        *ORIGIN,
        CGROUP,
    ),
    clipped=True,
)

MIGRATIONS = Table(
    "_migrations",
    "a thread's move to another CPU",
    (*INSTANT, TID, Column("cpu", INT32, "The CPU that it left"), *ORIGIN),
)

THREADS = Table(
    "_threads",
    "a thread that any other row names, under its last name",
    (PID, TID, COMM, *ORIGIN, CGROUP),
)

CONTAINERS = Table(
    "_containers",
    "a container, or a systemd unit outside any, that has a thread in `_threads`",
    (
        Column("machine", TEXT, "Its host"),
        Column("container", TEXT, "Its name, as `profile --by container` gives it"),
        Column("addresses", TEXT, "Where the packets that it read were sent, parted by spaces"),
        Column("devices", TEXT, "The host's ends of the veth devices that they came through"),
    ),
)

NET_EVENTS = Table(
    "_net_events",
    "a packet passing a tracepoint; in time order within each source and kind",
    (
        *INSTANT,
        Column(
            "kind",
            TEXT,
            "The step of the network stack",
            {
                "queue": "queued on a device, before segmentation",
                "transmit": "handed to the driver",
                "transmitted": "the driver returned",
                "backlog": "received, and queued for the stack",
                "receive": "entering the stack",
                "copy": "copied to a program",
                "consume": "freed after use",
                "free": "freed as if dropped",
            },
        ),
        Column("device", TEXT, "The interface"),
        Column("len", INT64, "The length, as the kernel logged it"),
        Column(
            "link_len", INT64, "Of `transmit`: the link header in `len`. Layer-3 devices have 0"
        ),
        Column("buffer", UINT64, "The address of the kernel's buffer, which is soon reused"),
        Column("reason", TEXT, "Of `free`: the kernel's drop reason"),
        Column("location", TEXT, "Of `free`: the function that freed it"),
        CPU,
        TID,
        *ORIGIN,
    ),
)

BLOCK_REQUESTS = Table(
    "_block_requests",
    "a request to a block device, from its issue to its completion",
    (*INTERVAL, Column("device", TEXT, "Its major and minor number, such as `254:16`"), *ORIGIN),
)

TABLES = (
    BLOCK_REQUESTS,
    SAMPLES,
    STACKS,
    SAMPLED_EVENTS,
    THREAD_STATES,
    MIGRATIONS,
    THREADS,
    CONTAINERS,
    NET_EVENTS,
)
