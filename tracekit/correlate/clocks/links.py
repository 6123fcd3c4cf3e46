"""The one form that all evidence takes: pairs of events, on two clocks, whose order is known."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracekit.columns.arrow import Array, Mask

# Times here are ns since a clock's first record, at its stated rate, so floats hold them exactly.
Floats = NDArray[np.float64]

# NTP slews a clock by at most 500 ppm, and two clocks may be off in opposite directions.
MAX_DRIFT = 1200e-6
# A pcap may round its times to a microsecond.
ROUNDING_NS = 1000.0


@dataclass(frozen=True)
class Line:
    """Maps one clock onto another: `offset` is their difference at `pivot`."""

    pivot: float
    offset: float
    drift: float = 0.0

    def __call__(self, times: Floats) -> Floats:
        return times + self.offset + self.drift * (times - self.pivot)

    def at(self, time: float) -> float:
        return time + self.offset + self.drift * (time - self.pivot)

    def about(self, pivot: float) -> "Line":
        return Line(pivot, self.at(pivot) - pivot, self.drift)

    def inverse(self) -> "Line":
        return Line(self.pivot + self.offset, -self.offset, 1 / (1 + self.drift) - 1)

    def then(self, second: "Line") -> "Line":
        drift = (1 + self.drift) * (1 + second.drift) - 1
        return Line(self.pivot, second.at(self.at(self.pivot)) - self.pivot, drift)


@dataclass(frozen=True)
class Band:
    """The line that keeps farthest from a link's constraints. A negative margin breaks some."""

    line: Line
    margin: float


@dataclass(frozen=True, eq=False)
class Link:
    """Event `i` at `x[i]` on `one` came before that at `y[i]` on `other` if `one_first[i]`.

    Otherwise it came after. `noise` is how far a constraint may be wrong, in ns. Where links
    disagree, the one with less `trust` gives way. A guess is used only if nothing else will do.
    """

    method: str
    one: str
    other: str
    x: Floats
    y: Floats
    one_first: Mask
    noise: float = 0.0
    trust: float = 1.0
    is_guess: bool = False

    @classmethod
    def within(
        cls, method: str, one: str, other: str, starts: Floats, ends: Floats, times: Floats
    ) -> "Link":
        """Say that each of `times` on `other` lies between a start and an end on `one`."""
        one_first = np.repeat([True, False], len(times))
        return cls(method, one, other, np.r_[starts, ends], np.r_[times, times], one_first)

    @classmethod
    def joined(cls, links: Sequence["Link"]) -> "Link":
        if len(links) == 1:
            return links[0]
        return replace(
            links[0],
            x=np.concatenate([link.x for link in links]),
            y=np.concatenate([link.y for link in links]),
            one_first=np.concatenate([link.one_first for link in links]),
            noise=max(link.noise for link in links),
        )

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Array | slice) -> "Link":
        return replace(self, x=self.x[rows], y=self.y[rows], one_first=self.one_first[rows])

    def reversed(self) -> "Link":
        return replace(
            self, one=self.other, other=self.one, x=self.y, y=self.x, one_first=~self.one_first
        )

    def in_order(self) -> "Link":
        return self[np.argsort(self.y, kind="stable")]

    @cached_property
    def offsets(self) -> Floats:
        """Bounds on `one` minus `other`: from below where `one_first`, else from above."""
        return self.x - self.y

    @property
    def is_two_sided(self) -> bool:
        return bool(self.one_first.any() and not self.one_first.all())

    @cached_property
    def hull(self) -> "Link":
        """The few constraints that imply the rest, as long as both clocks run straight."""
        lower, upper = np.flatnonzero(self.one_first), np.flatnonzero(~self.one_first)
        highest = lower[_upper_hull(self.y[lower], self.offsets[lower])]
        lowest = upper[_upper_hull(self.y[upper], -self.offsets[upper])]
        return self[np.r_[highest, lowest]]

    @cached_property
    def band(self) -> Band | None:
        """None for a link that bounds the offset from one side only."""
        if not self.is_two_sided:
            return None
        hull = self.hull
        pivot = float(hull.y.min() + hull.y.max()) / 2
        # The margin is concave in the drift, so it peaks at the slope of an edge of the hull.
        runs = np.diff(hull.y)
        slopes = np.diff(hull.offsets)[runs > 0] / runs[runs > 0]
        drifts = np.r_[0.0, slopes.clip(-MAX_DRIFT, MAX_DRIFT)]
        level = hull.offsets - drifts[:, None] * (hull.y - pivot)
        low, high = level[:, hull.one_first].max(axis=1), level[:, ~hull.one_first].min(axis=1)
        best = int(np.argmax(high - low))
        line = Line(pivot, float(low[best] + high[best]) / 2, float(drifts[best]))
        return Band(line, float(high[best] - low[best]) / 2)

    @property
    def is_straight(self) -> bool:
        """Tell whether one offset and one drift satisfy every constraint."""
        return self.band is None or self.band.margin >= -ROUNDING_NS


def _upper_hull(x: Floats, y: Floats) -> Array:
    """Return the indices of the upper convex hull, from left to right, by quickhull."""
    if len(x) <= 2:
        return np.argsort(x, kind="stable")
    left, right = (
        int(rows[y[rows].argmax()])
        for rows in (np.flatnonzero(x == x.min()), np.flatnonzero(x == x.max()))
    )
    vertices, edges = {left, right}, [(left, right, np.arange(len(x)))]
    while edges and left != right:
        start, end, rows = edges.pop()
        slope = (y[end] - y[start]) / (x[end] - x[start])
        heights = y[rows] - y[start] - slope * (x[rows] - x[start])
        # Less than a nanosecond above an edge is on it.
        above = heights > 0.5
        if above.any():
            top, rows = int(rows[heights.argmax()]), rows[above]
            vertices.add(top)
            edges += [(start, top, rows[x[rows] < x[top]]), (top, end, rows[x[rows] > x[top]])]
    return np.array(sorted(vertices, key=x.__getitem__))
