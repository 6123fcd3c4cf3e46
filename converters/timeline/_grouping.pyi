from tracekit.model.arrays import Array, Int64s

def split(groups: Array, values: Array, valid: Array | None = None) -> Int64s:
    """Renumber int32 `groups` in place, so that rows of one group also agree in `values`.

    `values` are int32 or int64, and all alike where the byte in `valid` is 0. Groups are numbered
    from 0 in order of first appearance, and the result is the first row of each.
    """
