"""The ids of arrows, and giving a slice any number of them."""

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s
from tracekit.columns.rows import spread

# Where each kind's ids start. Those between hops start at 1. All are exact as numbers in JSON.
FROM_CASE, TO_HOPS, TO_CALLEE, OF_APPLICATIONS, OF_SPANS = (1 << bit for bit in range(48, 53))


class Arrows:
    """The arrows that leave slices, or those that reach them. Arrow `ids[i]` is of `slices[i]`."""

    def __init__(self, slices: Int64s, ids: Int64s) -> None:
        order = np.argsort(slices, kind="stable")
        self._slices, self._ids = slices[order], ids[order]

    def of(self, slices: Int64s) -> pa.ListArray | None:
        starts = np.searchsorted(self._slices, slices)
        counts = np.searchsorted(self._slices, slices, "right") - starts
        if not counts.any():
            return None
        bounds = np.append(0, np.cumsum(counts)).astype(np.int32)
        return pa.ListArray.from_arrays(bounds, self._ids[spread(starts, counts)])
