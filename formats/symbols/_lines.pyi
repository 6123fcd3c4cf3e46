from tracekit.columns.arrow import Array, Int64s

def split_lines(text: Array, sized: bool) -> tuple[Array, Array, Int64s, Int64s, Int64s]:
    """Find the lines `ADDRESS LETTER NAME [OWNER]`, or `ADDRESS SIZE NAME` if `sized`.

    Returns their addresses, letters or sizes, the offsets of their names, and the offsets and
    lengths of their owners, brackets included. Other lines are passed over. `text` must end with
    a newline, and is changed: a zero is written after each name.
    """
