"""Choosing the few round trips that a plot of millions needs."""

import numpy as np

from tracekit.model.arrays import Array, Int64s

MOST_POINTS = 4000
SLOWEST_KEPT = 400

# Time by the logarithm of the round trip. With the slowest, its cells are `MOST_POINTS`.
_COLUMNS, _ROWS = 100, 36
_AT_ONCE = 1 << 18


def rows_to_draw(ts: Int64s, dur: Int64s) -> Int64s:
    """Keep the slowest, and one in each cell of a grid, so that no stray point is lost."""
    if len(ts) <= MOST_POINTS:
        return np.arange(len(ts))
    first, span = ts.min(), float(np.ptp(ts))
    low, high = _logarithm(np.array([dur.min(), dur.max()]))
    cells = np.full((_COLUMNS, _ROWS), -1)
    # Writing rows out of time order scatters each cell's survivor, which hides the grid.
    for offset in range(stride := -(-len(ts) // _AT_ONCE)):
        rows = np.random.default_rng(offset).permutation(np.arange(offset, len(ts), stride))
        across = _cell(ts[rows] - first, span, _COLUMNS)
        cells[across, _cell(_logarithm(dur[rows]) - low, high - low, _ROWS)] = rows
    slowest = np.argpartition(dur, -SLOWEST_KEPT)[-SLOWEST_KEPT:]
    return np.union1d(cells[cells >= 0], slowest)


def _logarithm(dur: Int64s) -> Array:
    logarithms: Array = np.log(dur.clip(min=1))
    return logarithms


def _cell(values: Array, span: float, count: int) -> Int64s:
    return (values / (span or 1) * count).astype(np.int64).clip(0, count - 1)
