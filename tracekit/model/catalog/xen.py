"""Tables of what a hypervisor did with its vCPUs."""

from tracekit.model.schema import INSTANT, INT32, INT64, INTERVAL, ORIGIN, TEXT, Column, Table

DOMAIN = Column("domain", INT32, "The Xen domain, or the pid of a KVM guest's QEMU")
VCPU = Column("vcpu", INT32, "The vCPU of that domain")

VCPU_STATES = Table(
    "vcpu_states",
    "a real vCPU (not the idle domain's) in one state",
    (
        *INTERVAL,
        DOMAIN,
        VCPU,
        Column("cpu", INT32, "The physical CPU that it runs on; if runnable, the one it gets"),
        Column(
            "state",
            TEXT,
            "What it was doing",
            {
                "running": "on a physical CPU",
                "polling": "halted, while KVM keeps the CPU and polls for an interrupt",
                "runnable": "waiting for one",
                "blocked": "waiting for an event",
                "offline": "paused, or being moved",
                "lost": "unknown, because records were lost",
            },
        ),
        Column("prev_state", TEXT, "The state before this one"),
        *ORIGIN,
    ),
    clipped=True,
)

VCPU_EDGE_STATES = Table(
    "_vcpu_edge_states",
    "a state that `vcpu_states` leaves out, as xenalyze does: before the vCPU's first run, or "
    "still open when the capture ends",
    VCPU_STATES.columns,
    clipped=True,
)

DOMAINS = Table(
    "_domains",
    "a domain that a xentrace or its side files mention, or a guest in a KVM host's capture",
    (
        DOMAIN,
        Column("name", TEXT, "Its name in `xl list`, `ps` or its cgroup"),
        Column("pool", TEXT, "Its CPU pool in `xl list -c`"),
        *ORIGIN,
    ),
)

GUEST_THREADS = Table(
    "_guest_threads",
    "a thread of a KVM host that works for one guest",
    (
        DOMAIN,
        Column("tid", INT32, "The thread"),
        Column(
            "role",
            TEXT,
            "What it does",
            {
                "vcpu": "runs the vCPU `vcpu`",
                "vhost": "a vhost worker",
                "main": "QEMU's main loop",
                "other": "any other thread of QEMU, or a timer of KVM's",
            },
        ),
        VCPU,
        *ORIGIN,
    ),
)

GUEST_TAPS = Table(
    "_guest_taps",
    "a KVM guest's tap, once for each thread that carries its packets",
    (DOMAIN, Column("interface", TEXT, "The tap"), Column("tid", INT32, "The thread"), *ORIGIN),
)

VCPU_INTERRUPTS = Table(
    "_vcpu_interrupts",
    "an interrupt that KVM injected into a vCPU",
    (*INSTANT, DOMAIN, VCPU, Column("vector", INT32, "The guest's vector"), *ORIGIN),
)

VCPU_SIGNALS = Table(
    "_vcpu_signals",
    "an interrupt that a host thread raised for a vCPU of its guest",
    (*INSTANT, Column("tid", INT32, "The thread"), Column("target", INT32, "The vCPU"), *ORIGIN),
)

PHYSICAL_CPUS = Table(
    "_physical_cpus",
    "the time from a physical CPU's first record to its last; under KVM, the whole recording",
    (
        *INTERVAL,
        Column("cpu", INT32, "The physical CPU"),
        Column("scheduler", TEXT, "The last to log a decision on it; each CPU pool has its own"),
        *ORIGIN,
    ),
    clipped=True,
)

SCHEDULER_MARKS = Table(
    "_scheduler_marks",
    "a scheduler's decision about a vCPU; in time order within each source and kind",
    (
        *INSTANT,
        Column(
            "kind",
            TEXT,
            "The decision, and what `value` holds",
            {
                "slice": "it was given a time slice of this many ns",
                "boost": "it was raised to BOOST",
                "unboost": "it lost BOOST",
                "rate_limit": "it kept its CPU, having run for only this many ns",
            },
        ),
        Column("value", INT64, "See `kind`"),
        Column("scheduler", TEXT, "The scheduler, if the record is one of its own"),
        Column("cpu", INT32, "The physical CPU that logged it"),
        DOMAIN,
        VCPU,
        *ORIGIN,
    ),
)

TABLES = (
    VCPU_STATES,
    VCPU_EDGE_STATES,
    DOMAINS,
    GUEST_THREADS,
    GUEST_TAPS,
    VCPU_INTERRUPTS,
    VCPU_SIGNALS,
    PHYSICAL_CPUS,
    SCHEDULER_MARKS,
)
