"""Events on one clock, and the gaps on another in which they cannot have happened."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.correlate.clocks.links import Floats

# The lane of an event that may belong to any other.
ANY_LANE = -1


@dataclass(frozen=True)
class Events:
    """In order of time. An event is held only to the gaps of its lane, such as its vCPU."""

    times: Floats
    lanes: Int64s

    @classmethod
    def sorted(cls, times: Floats, lanes: Array) -> "Events":
        order = np.argsort(times, kind="stable")
        return cls(times[order], lanes[order].astype(np.int64))

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, rows: Array | slice) -> "Events":
        return Events(self.times[rows], self.lanes[rows])

    def between(self, start: float, end: float) -> "Events":
        return self[self.times.searchsorted(start) : self.times.searchsorted(end, "right")]

    def at_most(self, count: int) -> "Events":
        if len(self) <= count:
            return self
        return self[np.linspace(0, len(self) - 1, count).astype(np.int64)]


class Gaps:
    """Disjoint gaps in each lane. Nothing is known before `first` or after `last`.

    The lanes lie end to end on one axis, so that one search serves events of every lane.
    """

    def __init__(self, lanes: Mapping[int, tuple[Floats, Floats]], first: float, last: float):
        self.first, self.last = first, last
        self.lanes = dict(sorted(lanes.items()))
        self._names = np.array(list(self.lanes), np.int64)
        totals = np.array([(ends - starts).sum() for starts, ends in self.lanes.values()])
        self._shares: Floats = totals / max(last - first, 1.0)
        self._stride = 3 * (last - first) + 1
        shifted = [
            np.array(gaps) + rank * self._stride for rank, gaps in enumerate(self.lanes.values())
        ]
        self.starts, self.ends = np.concatenate(
            [[[-np.inf], [-np.inf]], *shifted, [[np.inf], [np.inf]]], axis=1
        )

    def __len__(self) -> int:
        return len(self.starts) - 2

    def shrunk(self, slack: float) -> "Gaps":
        """Take `slack` off both ends of every gap."""
        if not slack:
            return self
        lanes = {}
        for lane, (starts, ends) in self.lanes.items():
            survives = ends - starts > 2 * slack
            lanes[lane] = starts[survives] + slack, ends[survives] - slack
        return Gaps(lanes, self.first, self.last)

    def knows(self, lanes: Int64s) -> Mask:
        return np.isin(lanes, self._names)

    def covers(self, times: Floats) -> Mask:
        return (times >= self.first) & (times <= self.last)

    def positions(self, times: Floats, lanes: Int64s) -> Floats:
        """Put times that are covered, of lanes that are known, on the axis of `starts`."""
        positions: Floats = times + self._names.searchsorted(lanes) * self._stride
        return positions

    def locate(self, times: Floats, lanes: Int64s) -> tuple[Array, Floats]:
        """Find the nearest opening between gaps, as the index of the gap that follows it.

        Also return how far each time may move, back and forward, and be in that opening. A time
        that is in a gap must move: both numbers have the same sign.
        """
        positions = self.positions(times, lanes)
        after = self.starts.searchsorted(positions)
        after -= positions - self.starts[after - 1] < self.ends[after - 1] - positions
        return after, np.array([self.ends[after - 1], self.starts[after]]) - positions

    def shares(self, lanes: Int64s) -> Floats:
        """Tell which part of the covered time lies in the gaps of each lane."""
        return self._shares[self._names.searchsorted(lanes)]


def depths(room: Floats) -> Floats:
    """Given the room from `Gaps.locate`, tell how far inside a gap each time is, if at all."""
    deep: Floats = np.maximum(room[0], -room[1])
    return deep


def complement(starts: Floats, ends: Floats, first: float, last: float) -> tuple[Floats, Floats]:
    """Find the parts of the time from `first` to `last` that none of some intervals covers."""
    opens = np.r_[first, np.sort(ends, kind="stable")].clip(min=first)
    closes = np.r_[np.sort(starts, kind="stable"), last].clip(max=last)
    return opens[opens < closes], closes[opens < closes]
