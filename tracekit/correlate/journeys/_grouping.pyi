from tracekit.model.arrays import Array, Int64s

def mix(hashes: Array, column: Array) -> None:
    """Fold a column of integers into the uint64 `hashes`, in place."""

def number(keys: Array) -> tuple[Int64s, Int64s]:
    """Number distinct uint64 keys by first appearance. Return each row's, and each one's first."""

def order_by(groups: Int64s) -> Int64s:
    """Return the stable order of rows by group. Groups are small numbers, from 0."""

def running_max(groups: Int64s, values: Int64s) -> Int64s:
    """Return the highest value so far, starting afresh wherever the group changes."""

def connect(count: int, ones: Int64s, others: Int64s) -> Int64s:
    """Link `ones[i]` to `others[i]`. Return for each of `count` rows the lowest that it reaches."""
