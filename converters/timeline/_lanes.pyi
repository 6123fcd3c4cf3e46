from tracekit.columns.arrow import Array, Int64s, Mask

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

def nest(lanes: Int64s, slices: Int64s, below: Int64s, row: int) -> tuple[int, int] | None:
    """Replace each slice's track with its lane, from `row` on, and return as `assign` does.

    `slices` has four rows: track, start, end and stack. `below` gets the slice that each is in.
    """

def empty_stacks(lanes: Int64s) -> None:
    """Forget the nested slices of every lane."""

def still_open(lanes: Int64s, below: Int64s) -> Mask:
    """Mark the slices that `nest` has not seen end."""
