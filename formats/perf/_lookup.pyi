from tracekit.columns.arrow import Array

class MappingChains:
    """Ranges of uint64 addresses, each linked by an int32 to the one mapped before it, or to -1."""

    def __init__(self, first: Array, last: Array, previous: Array) -> None: ...
    def find(self, newest: Array, addresses: Array) -> Array:
        """Follow each chain from `newest` to the first range that holds the address, or -1."""
