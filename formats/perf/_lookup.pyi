from tracekit.model.arrays import Array, Int64s

def latest(known_keys: Int64s, known_times: Int64s, keys: Int64s, times: Int64s) -> Array:
    """Return the int32 index of each key's last entry at or before its time, or -1.

    The entries must be sorted by key, then time.
    """

class MappingChains:
    """Ranges of uint64 addresses, each linked by an int32 to the one mapped before it, or to -1."""

    def __init__(self, first: Array, last: Array, previous: Array) -> None: ...
    def find(self, newest: Array, addresses: Array) -> Array:
        """Follow each chain from `newest` to the first range that holds the address, or -1."""
