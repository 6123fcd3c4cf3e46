from tracekit.columns.arrow import Array, Int64s

def pair_sorted(groups: Int64s, times: Int64s, leaves: Array, horizon: int) -> Int64s:
    """Pair each row that enters a group's queue with the one that leaves it (uint8 `leaves`).

    Rows are sorted by group, then time. Returns each row's partner, -1 where it has none, and -2
    where a row without one is so near that the order could be read in another way.
    """
