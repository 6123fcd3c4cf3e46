from tracekit.columns.arrow import Array, Int64s

def unused(count: int) -> Int64s:
    """Return the state of `count` empty lanes. A track's id is also that of its first lane."""

def link(lanes: Int64s, last: int, added: int) -> None:
    """Make `added` the lane to try after `last`."""

def assign(
    lanes: Int64s,
    tracks: Array,
    ts: Int64s,
    dur: Int64s,
    parents: Int64s | None,
    chosen: Array,
    child_ends: Int64s | None,
    row: int,
) -> tuple[int, int] | None:
    """Write each row's lane to `chosen`, from `row` on. A negative `dur` takes no room.

    A row shares the lane of an earlier row, its parent, if it fits inside it after its siblings.
    `child_ends` is the scratch space for that, and starts as a copy of `ts`. If a row fits no
    lane, return it and its track's last lane: `link` another, and call again from that row.
    """
