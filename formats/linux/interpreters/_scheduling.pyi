from enum import IntEnum

from tracekit.columns.arrow import Array

class Step(IntEnum):
    RUN = 0  # The thread takes the CPU.
    QUEUE = 1  # It leaves the CPU but stays runnable.
    WAIT = 2  # It enters any state from which it can be woken.
    WAKE = 3
    GAP = 4  # The CPU's records are missing from here on.

class End(IntEnum):
    OPEN = -1
    IGNORED = -2

def follow(steps: Array, threads: Array, cpus: Array) -> tuple[Array, Array]:
    """Given int8 steps in time order, return the row that ends each and its thread's next row.

    Threads are small int32 numbers, and a negative CPU is unknown. The two rows differ where a gap,
    or another thread taking the CPU, ends a state. A gap ends every state but running on another
    CPU. Gaps themselves, and wake-ups of a thread that is not waiting, are `IGNORED`.
    """
