from tracekit.columns.arrow import Array, Int64s

def pair(order: Int64s, stacks: Int64s, is_end: Array, names: Array) -> Array:
    """Return the row of each begin's end and of each end's begin, or -1.

    `order` sorts the rows by stack, then time. An end takes the latest open begin of its name;
    a negative name matches any. `is_end` holds bytes.
    """

def enclosing(stacks: Int64s, starts: Int64s, ends: Int64s, is_slice: Array) -> Int64s:
    """Return for each row the latest slice before it that is still open, or -1.

    The rows are sorted by stack, then start. `is_slice` holds bytes.
    """
