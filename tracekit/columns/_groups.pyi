from tracekit.columns.arrow import Array, Int64s

def mix(hashes: Array, column: Array) -> None:
    """Fold a column of integers into the uint64 `hashes`, in place."""

def hash_ranges(data: Array, bounds: Int64s) -> Array:
    """Return a uint64 hash of each `data[bounds[i]:bounds[i + 1]]`."""

def number(keys: Array) -> tuple[Int64s, Int64s]:
    """Number distinct uint64 keys by first appearance. Return each row's, and each one's first."""

def first_rows(keys: Array, among: Array) -> Int64s:
    """Return the first row of `among` that holds each uint64 key, or -1."""

def order_by(groups: Array) -> Int64s:
    """Return the stable order of rows by group. Groups are small numbers, from 0."""

def running_max(groups: Int64s, values: Int64s) -> Int64s:
    """Return the highest value so far, starting afresh wherever the group changes."""

def connect(count: int, ones: Int64s, others: Int64s) -> Int64s:
    """Link `ones[i]` to `others[i]`. Return for each of `count` rows the lowest that it reaches."""

def split(groups: Array, values: Array) -> Int64s:
    """Renumber int32 `groups` in place, so that rows of one group also agree in `values`.

    `values` are int32 or int64. Groups are numbered from 0 in order of first appearance, and the
    result is the first row of each.
    """

def renumber(keys: Array, span: int) -> Int64s:
    """Number int32 `keys` below `span` by first appearance, in place. Return each one's first."""

def latest(known_keys: Int64s, known_times: Int64s, keys: Int64s, times: Int64s) -> Array:
    """Return the int32 index of each key's last entry at or before its time, or -1.

    The entries must be sorted by key, then time.
    """
