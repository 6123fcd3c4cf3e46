from tracekit.columns.arrow import Array, Int64s

def md5(data: Array, bounds: Int64s) -> Array:
    """Return a row of 16 bytes for each `data[bounds[i]:bounds[i + 1]]` of at most 55 bytes."""
