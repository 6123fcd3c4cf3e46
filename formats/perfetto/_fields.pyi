from tracekit.columns.arrow import Array, Int64s

def list_fields(data: Array, starts: Int64s, ends: Int64s) -> tuple[Int64s, Int64s]:
    """Return the fields of the messages in some ranges of `data`, and where each one's stop.

    The fields are four rows: the message, the tag, the value, and the offset of the field's end.
    A delimited field's value is the offset of its content. A sound message stops at its end.
    """
