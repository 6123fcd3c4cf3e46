"""A counter of bits per second for each interface."""

from collections import defaultdict

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.pcap.frames import NS_PER_SECOND
from tracekit.model.reading import Sink

# Wide enough for several packets at 10 Mbit/s, so that the rate is not one packet's.
NARROWEST_BIN_NS = 10_000_000
# Bins widen tenfold until no more than this many hold traffic. Idle time costs nothing, so one
# stray timestamp does not coarsen the rest.
MAX_BUSY_BINS = 10_000
_LATEST_NS = np.iinfo(np.int64).max


class Throughput:
    """Sums packet lengths by time. Neither their order nor their batching changes the result."""

    def __init__(self) -> None:
        self._interfaces: defaultdict[str, _Bins] = defaultdict(_Bins)

    def add(self, interface: str, times: Int64s, lengths: Int64s) -> None:
        if len(times):
            self._interfaces[interface].add(times, lengths)

    def emit(self, sink: Sink) -> None:
        for interface, bins in sorted(self._interfaces.items()):
            times, rates = bins.steps()
            track = f"{interface} throughput (bit/s)"
            sink.emit("counters", {"raw_ts": times, "value": rates, "track": track})


class _Bins:
    """Bin `n` holds the bytes from time `n * width` on. Only those with packets are kept."""

    def __init__(self) -> None:
        self._width = NARROWEST_BIN_NS
        self._numbers = np.empty(0, np.int64)
        self._bytes = np.empty(0, np.int64)
        self._earliest = _LATEST_NS

    def add(self, times: Int64s, lengths: Int64s) -> None:
        self._earliest = min(self._earliest, int(times.min()))
        numbers, sums = _sum_runs(times // self._width, lengths)
        numbers, sums = np.append(self._numbers, numbers), np.append(self._bytes, sums)
        order = np.argsort(numbers, kind="stable")
        self._numbers, self._bytes = _sum_runs(numbers[order], sums[order])
        while len(self._numbers) > MAX_BUSY_BINS:
            self._width *= 10
            self._numbers, self._bytes = _sum_runs(self._numbers // 10, self._bytes)

    def steps(self) -> tuple[Int64s, Array]:
        """Return the times at which the rate changes, and the new rates. The last is 0."""
        # The counter must not begin before the first packet, nor leap for a sliver of a bin. So
        # what is left of the first bin joins the second.
        numbers = np.maximum(self._numbers, self._numbers[0] + 1)
        numbers, sums = _sum_runs(np.minimum(numbers, _LATEST_NS // self._width - 1), self._bytes)
        starts, ends = numbers * self._width, (numbers + 1) * self._width
        starts[0] = min(starts[0], self._earliest)
        rates = sums * (8.0 * NS_PER_SECOND) / (ends - starts)
        idle = np.flatnonzero(np.append(ends[:-1] != starts[1:], True))
        return np.insert(starts, idle + 1, ends[idle]), np.insert(rates, idle + 1, 0.0)


def _sum_runs(keys: Int64s, values: Int64s) -> tuple[Int64s, Int64s]:
    """Merge each run of equal keys into one, with the sum of its values."""
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return keys[starts], np.add.reduceat(values, starts)
