from tracekit.columns.arrow import Array, Int64s

def gather(data: Array, offsets: Int64s, wanted: list[tuple[int, int, Array]]) -> None:
    """For each `(at, width, out)`, copy `width` bytes from each `offset + at` to `out`.

    Bytes that are not all in `data` give zeros.
    """
