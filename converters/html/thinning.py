"""Choosing the few round trips that a plot of millions needs."""

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.services import Service
from tracekit.analysis.latency.summary import slowest_of
from tracekit.columns.arrow import Array, Int64s, to_numpy
from tracekit.columns.spool import SpooledRows

MOST_POINTS = 4000
SLOWEST_KEPT = 400

# Time by the logarithm of the round trip. With the slowest, its cells are `MOST_POINTS`.
_COLUMNS, _ROWS = 100, 36


def points_to_draw(round_trips: SpooledRows, service: Service) -> tuple[Int64s, Int64s]:
    """Return the `ts` and `dur` of the slowest, and of one in each cell of a grid.

    The grid ensures that no stray point is lost.
    """
    if service.answered <= MOST_POINTS:
        whole = pa.Table.from_batches(round_trips)
        return to_numpy(whole["ts"]), to_numpy(whole["dur"])
    low, high = _logarithm(np.array([service.times.min, service.times.max]))
    span, shuffler = float(service.last_ts - service.first_ts), np.random.default_rng(0)
    cells = np.full((_COLUMNS, _ROWS, 3), -1)
    for batch in round_trips:
        # Writing rows out of time order scatters each cell's survivor, which hides the grid.
        rows = _rows(batch)[shuffler.permutation(len(batch))]
        across = _cell(rows[:, 1] - service.first_ts, span, _COLUMNS)
        cells[across, _cell(_logarithm(rows[:, 2]) - low, high - low, _ROWS)] = rows
    slowest = _rows(slowest_of(round_trips, SLOWEST_KEPT))
    _, ts, dur = np.unique(np.vstack([cells[cells[..., 0] >= 0], slowest]), axis=0).T
    return ts, dur


def _rows(round_trips: pa.Table | pa.RecordBatch) -> Int64s:
    return np.column_stack([to_numpy(round_trips[name]) for name in ("exchange", "ts", "dur")])


def _logarithm(dur: Int64s) -> Array:
    logarithms: Array = np.log(dur.clip(min=1))
    return logarithms


def _cell(values: Array, span: float, count: int) -> Int64s:
    return (values / (span or 1) * count).astype(np.int64).clip(0, count - 1)
