from tracekit.columns.arrow import Array, Int64s

def gather(data: Array, offsets: Int64s, at: int, width: int, out: Array) -> None:
    """Copy `width` bytes from each `offset + at` to `out`, or zeros if they are not in `data`."""
