from tracekit.columns.arrow import Array, Int64s

class Interner:
    """Numbers distinct byte strings from 0, across calls. Use each from one thread at a time."""

    def __len__(self) -> int: ...
    def intern(
        self, data: Array, starts: Int64s, lengths: Int64s, until_nul: bool = False
    ) -> Array:
        """Return the int32 id of each range of `data`, or -1 if it is not all inside."""

    def keys(self, first: int = 0) -> tuple[Array, Int64s]:
        """Return bytes and bounds: key `first + i` is `bytes[bounds[i]:bounds[i + 1]]`."""
