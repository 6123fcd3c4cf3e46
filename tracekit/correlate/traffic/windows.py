"""Reading many sources together, a stretch of time at a time, so that memory stays bounded."""

from collections.abc import Iterator, Sequence
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from tracekit.columns.arrow import Array, Int64s, to_numpy
from tracekit.columns.budget import working_bytes
from tracekit.columns.rows import NEVER, NO_ROWS, in_time_order
from tracekit.model.tables import Tables

# Windows are laid out from the time of one row in this many.
_SAMPLING = 64
# Measured on a busy server's capture, with the windows that are read and paired meanwhile.
_BYTES_PER_ROW = 1500
_ALWAYS_FITTING_ROWS = 1 << 16


class Timed(Protocol):
    @property
    def ts(self) -> Int64s: ...
    def __getitem__(self, rows: Array | slice) -> Self: ...
    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self: ...


Part = TypeVar("Part", bound=Timed)


class Stream(Generic[Part]):
    """One source's rows. They may come in any order, but disorder costs memory.

    `parts` must yield one item for each batch of `table`.
    """

    def __init__(self, tables: Tables, table: str, source: str, parts: Iterator[Part]) -> None:
        self._parts = parts
        self._held: list[Part] = []
        earliest, samples = [], [NO_ROWS]
        for batch in tables.batches(table, ["ts"], source):
            times = to_numpy(batch["ts"], NEVER)
            earliest.append(int(times.min()))
            samples.append(times[::_SAMPLING].copy())
        self.samples = np.concatenate(samples)
        # For each batch not yet read, last first: the earliest time in it or any after it.
        self._unread_from: list[int] = np.minimum.accumulate(earliest[::-1]).tolist()

    def until(self, end: int) -> list[Part]:
        """Hand over the rows before `end` that were not handed over yet."""
        while self._unread_from and self._unread_from[-1] < end:
            self._unread_from.pop()
            part = next(self._parts)
            self._held.append(part[in_time_order(part.ts)])
        cuts = [(part, int(np.searchsorted(part.ts, end))) for part in self._held]
        self._held = [part[cut:] for part, cut in cuts if cut < len(part.ts)]
        return [part[:cut] for part, cut in cuts]


def window_ends(samples: Sequence[Int64s], rows: int) -> list[int]:
    """Divide time so that each window holds about `rows` rows, or as many as the budget allows.

    The last one ends `NEVER`.
    """
    times = np.sort(np.concatenate(samples))
    if len(times) * _SAMPLING > _ALWAYS_FITTING_ROWS:
        rows = min(rows, working_bytes() // _BYTES_PER_ROW)
    step = max(rows // _SAMPLING, 1)
    return sorted({*times[step : len(times) - step // 4 : step].tolist(), NEVER})


def merged(parts: Sequence[Part]) -> Part:
    """Join at least one part, in time order."""
    whole = parts[0].joined(parts)
    return whole[in_time_order(whole.ts)]
