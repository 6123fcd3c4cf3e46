from tracekit.columns.arrow import Array, Int64s

def group_rows(
    kinds: Array, group_of_kind: Array, times: Int64s, cpus: Array, starts: Array
) -> dict[int, tuple[Int64s, Int64s, Array, Int64s]]:
    """Map each uint8 group that has rows to their numbers, times, CPUs and starts, in order.

    A kind out of range takes the last entry of `group_of_kind`.
    """
