from tracekit.columns.arrow import Array

def pack(values: Array) -> Array:
    """Return unsigned integers as bytes, in a view of more. Values that lie close take fewer."""

def unpack(packed: Array, values: Array) -> None:
    """Fill `values`, which has the type and length of what was packed."""

def fill_nulls(values: Array, valid: Array, null: int) -> None:
    """Put `null` in place of the unsigned `values` whose bit in Arrow's bitmap `valid` is 0."""
