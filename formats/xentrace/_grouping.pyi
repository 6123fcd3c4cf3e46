from tracekit.columns.arrow import Array, Int64s

def group_rows(kinds: Array, group_of_kind: Array) -> dict[int, Int64s]:
    """Map each uint8 group that has rows to their numbers, in order.

    A kind out of range takes the last entry of `group_of_kind`.
    """
