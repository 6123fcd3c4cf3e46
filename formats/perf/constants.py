"""The numbers that perf.data gives a meaning to."""

from enum import IntEnum


class Record(IntEnum):
    """Record types. The kernel writes those below 64, and the recording tool the others."""

    MMAP = 1
    LOST = 2
    COMM = 3
    EXIT = 4
    THROTTLE = 5
    UNTHROTTLE = 6
    FORK = 7
    SAMPLE = 9
    MMAP2 = 10
    LOST_SAMPLES = 13
    SWITCH = 14
    SWITCH_CPU_WIDE = 15
    KSYMBOL = 17
    CGROUP = 19
    CALLCHAIN_DEFERRED = 22
    ATTR = 64
    TRACING_DATA = 66
    BUILD_ID = 67
    AUXTRACE = 71
    EVENT_UPDATE = 78
    TIME_CONV = 79
    FEATURE = 80
    COMPRESSED = 81
    COMPRESSED2 = 83
    SIMPLEPERF_TRACING_DATA = 32777


KERNEL_RECORDS = range(1, 23)
TOOL_RECORDS = range(64, 85)
SIMPLEPERF_RECORDS = range(32769, 32800)
# Types that a later perf may use. Any other number in a header is taken for damage.
POSSIBLE_RECORDS = range(1, 128)


class Feature(IntEnum):
    TRACING_DATA = 1
    BUILD_ID = 2
    HOSTNAME = 3
    ARCH = 6
    EVENT_DESC = 12
    CLOCK_DATA = 29
    SIMPLEPERF_FILE = 128
    SIMPLEPERF_META_INFO = 129
    SIMPLEPERF_FILE2 = 132


class Mode(IntEnum):
    """What the CPU was running: the low bits of a record's `misc`."""

    KERNEL = 1
    USER = 2
    HYPERVISOR = 3
    GUEST_KERNEL = 4
    GUEST_USER = 5


class EventType(IntEnum):
    HARDWARE = 0
    SOFTWARE = 1
    TRACEPOINT = 2
    CACHE = 3
    RAW = 4


MISC_MODE = 7
MISC_MMAP_DATA = MISC_FORK_SYNTHESIZED = MISC_SWITCH_OUT = 1 << 13
MISC_MMAP_BUILD_ID = MISC_SWITCH_PREEMPTED = 1 << 14
MISC_BUILD_ID_SIZE = MISC_LOST_TO_FILTER = 1 << 15

SAMPLE_READ = 1 << 4
SAMPLE_CALLCHAIN = 1 << 5
SAMPLE_RAW = 1 << 10
SAMPLE_BRANCH_STACK = 1 << 11
SAMPLE_USER_STACK = 1 << 13
SAMPLE_AUX = 1 << 20
READ_GROUP = 1 << 3

UPDATE_NAME = 2

# A call chain entry from here up is no address. It says whose addresses follow.
FIRST_CONTEXT_MARKER = 2**64 - 4095
# This marker ends a chain with a cookie, which names the record that has its user part.
USER_DEFERRED = 2**64 - 640
CONTEXT_MARKERS = {
    2**64 - 32: Mode.HYPERVISOR,
    2**64 - 128: Mode.KERNEL,
    2**64 - 512: Mode.USER,
    2**64 - 2176: Mode.GUEST_KERNEL,
    2**64 - 2560: Mode.GUEST_USER,
}
