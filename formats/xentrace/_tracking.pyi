from enum import IntEnum

from tracekit.columns.arrow import Array, Int64s

class Action(IntEnum):
    NOTHING = 0
    # A real vCPU changes state. The value is `old << 2 | new`.
    CHANGE = 1
    # A real vCPU keeps its CPU.
    CONTINUE = 2
    # An idle vCPU takes or keeps the CPU.
    IDLE = 3
    # The CPU's next records are this vCPU's. No state changes.
    SWITCH = 4
    # The CPU's guest exits, with the reason as the value, or is entered.
    EXIT = 5
    ENTRY = 6
    # The CPU's records are missing between these two. A real vCPU may then resume on it.
    GAP_START = 7
    GAP_END = 8
    RESUME = 9
    # The CPU has no more records.
    CPU_END = 10

class Tracker:
    """Turns actions into intervals. vCPUs are numbered below `max_vcpus`, and -1 is unknown.

    Intervals have `start`, `end`, `vcpu`, `cpu`, `state` and `prev_state` (Xen's numbers, then 4
    for lost), and are `counted` unless they precede the vCPU's first run or are open at the end.
    VM exits have `start`, `end`, `vcpu`, `cpu` and `reason`. Both come in the order they close.
    """

    # How many records contradicted a vCPU's state, and the most cycles by which one was misplaced.
    conflicts: int
    skew: int

    def __init__(self, max_vcpus: int, first_times: Int64s, interruptions: Array) -> None:
        """`first_times` is by CPU. An interruption is an action that no row carries.

        Each has the int64s `due`, `time`, `action`, `cpu` and `vcpu`. They are applied in order,
        each before the first row whose time is `due` or later.
        """

    def follow(
        self, times: Int64s, cpus: Array, actions: Array, vcpus: Array, values: Array
    ) -> tuple[Array, Array, Array]:
        """Return the vCPU on each row's CPU, and the intervals and exits that these rows close."""

    def finish(self, last_time: int) -> tuple[Array, Array]:
        """Return the intervals and exits still open. States last until `last_time`."""
