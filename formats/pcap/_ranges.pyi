from tracekit.columns.arrow import Array, Int64s

def hash_ranges(data: Array, starts: Int64s, lengths: Int64s) -> Array:
    """Return a uint64 hash of each range of `data`, or 0 if it is not all inside.

    Stores keep these hashes, so they are the same on every machine and must not change.
    """

def address_text(data: Array, bounds: Int64s) -> tuple[Array, Array]:
    """Write each IPv4 or IPv6 address `data[bounds[i]:bounds[i + 1]]` as text.

    Returns the int32 offsets and the bytes of an Arrow string array.
    """
