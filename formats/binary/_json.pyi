from tracekit.columns.arrow import Array, Int64s, Mask

def cut_objects(data: bytes | Array) -> tuple[Array, Array, Array, int, int]:
    """Read the objects that `data` starts with, which commas may part.

    Return text and its int32 bounds, in which keys and values alternate as compact, strict JSON;
    the bounds of each object's members; the number of bytes read; and how far the next object
    could be followed. NaN and Infinity become strings.
    """

def thousandths(data: Array, bounds: Int64s) -> tuple[Int64s, Mask]:
    """Read numbers, quoted or not, times 1,000 and rounded. Also tell which rows held one."""
