from tracekit.columns.arrow import Array, Int64s, Mask

def concatenate(
    parts: list[tuple[Array, Int64s, Array | None]], rows: int, needs_all: bool
) -> tuple[Array, Int64s, Mask]:
    """Return the bytes and bounds of each row's parts end to end, and which rows are not null.

    A part is the bytes and bounds of some texts, and each row's int32 code among them. A negative
    code is null, and without codes every row has the first text.
    """
