"""Packets that the capture itself missed, as rows of `losses`."""

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.pcap.problems import DROPPED
from tracekit.model.reading import Sink, Values

# Writers say "not known" with all bits set, and no real count comes near that.
MAX_COUNT = 1 << 40


def plausible(counts: Array) -> Int64s:
    """Return stated counts, with 0 for those that mean "not known"."""
    return np.where(counts < MAX_COUNT, counts, 0).astype(np.int64)


class DropLedger:
    """The drops of one interface. Packets and statistics both state them; each counts once.

    A loss is dated by the packets around it. The time of a statistics block is not used: dumpcap
    writes it in microseconds whatever the interface's resolution.
    """

    def __init__(self, interface: str, sink: Sink) -> None:
        self._interface = interface
        self._sink = sink
        self._counted = 0
        self.has_statistics = False
        self._last_packet: int | None = None
        self._last_statistics: int | None = None

    def add_packets(self, times: Int64s, drops: Int64s) -> None:
        """Take packets in file order, each with the count missed since the one before it."""
        if not len(times):
            return
        if self._last_statistics is None:
            self._last_statistics = int(times[0])
        if len(rows := np.flatnonzero(drops)):
            first = times[0] if self._last_packet is None else self._last_packet
            before = np.concatenate(([first], times))[rows]
            self._emit(np.minimum(before, times[rows]), times[rows], drops[rows])
        self._last_packet = int(times[-1])

    def add_untimed(self, drops: Int64s) -> None:
        """Take the counts of packets that have no time."""
        if drops.any():
            self._emit(None, None, drops[drops > 0])

    def add_statistics(self, total: int) -> None:
        """Take the count missed since the capture began."""
        self.has_statistics = True
        if total > self._counted:
            times = [
                time for time in (self._last_statistics, self._last_packet) if time is not None
            ]
            missed = np.array([total - self._counted])
            self._emit(min(times, default=None), max(times, default=None), missed)
        self._last_statistics = self._last_packet

    def _emit(self, start: Values, end: Values, counts: Int64s) -> None:
        missed = int(counts.sum())
        self._counted += missed
        cause = f"packets dropped on {self._interface}"
        self._sink.emit(
            "losses", {"raw_ts": start, "_raw_end": end, "count": counts, "_cause": cause}
        )
        self._sink.report(DROPPED, missed, interface=self._interface)
