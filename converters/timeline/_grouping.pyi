from tracekit.model.arrays import Array, Int64s

def split(groups: Array, values: Array) -> Int64s:
    """Renumber int32 `groups` in place, so that rows of one group also agree in `values`.

    `values` are int32 or int64. Groups are numbered from 0 in order of first appearance, and the
    result is the first row of each.
    """
