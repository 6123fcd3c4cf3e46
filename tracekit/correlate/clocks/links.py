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
# Which evidence gives way in a conflict. Only their ranks matter: a packet cannot arrive
# before it is sent, a search can be fooled, and a step outdates what a file states.
TRUST = {"stated": 0.1, "causality": 100.0, "twins": 3.0, "containment": 1.0, "spans": 1.0}
TRUST |= {"threads": 1.0, "assumed": 0.1}


@dataclass(frozen=True)
class Line:
    """A map from one clock onto another. `offset` is their difference at `pivot`."""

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
    """Order constraints between the clocks `a` and `b`, from one `method`.

    The event at `a_ns[i]` came before that at `b_ns[i]` if `a_first[i]`, and otherwise after it.
    `noise` is how far a constraint may be wrong, in ns. A guess is used only if nothing else is.
    """

    method: str
    a: str
    b: str
    a_ns: Floats
    b_ns: Floats
    a_first: Mask
    noise: float = 0.0
    is_guess: bool = False

    @classmethod
    def within(
        cls, method: str, a: str, b: str, starts: Floats, ends: Floats, times: Floats
    ) -> "Link":
        """Say that each of `times` on `b` lies between a start and an end on `a`."""
        a_first = np.repeat([True, False], len(times))
        return cls(method, a, b, np.r_[starts, ends], np.r_[times, times], a_first)

    @classmethod
    def along(cls, method: str, a: str, b: str, line: Line, error: float, times: Floats) -> "Link":
        """Say that `line` maps each of `times` on `b` onto `a`, to within `error`."""
        return cls.within(method, a, b, line(times) - error, line(times) + error, times)

    @classmethod
    def joined(cls, links: Sequence["Link"]) -> "Link":
        if len(links) == 1:
            return links[0]
        columns = zip(*((link.a_ns, link.b_ns, link.a_first) for link in links), strict=True)
        a_ns, b_ns, a_first = map(np.concatenate, columns)
        noise = max(link.noise for link in links)
        return replace(links[0], a_ns=a_ns, b_ns=b_ns, a_first=a_first, noise=noise)

    def __len__(self) -> int:
        return len(self.a_ns)

    def __getitem__(self, rows: Array | slice) -> "Link":
        return replace(self, a_ns=self.a_ns[rows], b_ns=self.b_ns[rows], a_first=self.a_first[rows])

    def reversed(self) -> "Link":
        swapped = self.b, self.a, self.b_ns, self.a_ns, ~self.a_first
        return Link(self.method, *swapped, self.noise, self.is_guess)

    def in_order(self) -> "Link":
        return self[np.argsort(self.b_ns, kind="stable")]

    @cached_property
    def offsets(self) -> Floats:
        """Bounds on `a` minus `b`: from below where `a_first`, else from above."""
        return self.a_ns - self.b_ns

    @property
    def is_two_sided(self) -> bool:
        return bool(self.a_first.any() and not self.a_first.all())

    @cached_property
    def hull(self) -> "Link":
        """The few constraints that imply the rest, as long as both clocks run straight."""
        lower, upper = np.flatnonzero(self.a_first), np.flatnonzero(~self.a_first)
        highest = lower[_upper_hull(self.b_ns[lower], self.offsets[lower])]
        lowest = upper[_upper_hull(self.b_ns[upper], -self.offsets[upper])]
        return self[np.r_[highest, lowest]]

    @cached_property
    def band(self) -> Band | None:
        """The best line from `b` onto `a`. None if the offset is bounded from one side only."""
        if not self.is_two_sided:
            return None
        hull = self.hull
        pivot = float(hull.b_ns.min() + hull.b_ns.max()) / 2
        # The margin is concave in the drift, so it peaks at the slope of an edge of the hull.
        runs = np.diff(hull.b_ns)
        slopes = np.diff(hull.offsets)[runs > 0] / runs[runs > 0]
        drifts = np.r_[0.0, slopes.clip(-MAX_DRIFT, MAX_DRIFT)]
        level = hull.offsets - drifts[:, None] * (hull.b_ns - pivot)
        low, high = level[:, hull.a_first].max(axis=1), level[:, ~hull.a_first].min(axis=1)
        best = int(np.argmax(high - low))
        line = Line(pivot, float(low[best] + high[best]) / 2, float(drifts[best]))
        return Band(line, float(high[best] - low[best]) / 2)

    @property
    def is_straight(self) -> bool:
        """Whether one offset and one drift satisfy every constraint."""
        return self.band is None or self.band.margin >= -ROUNDING_NS


def _upper_hull(x: Floats, y: Floats) -> Array:
    """Return the indices of the upper convex hull, from left to right, by quickhull."""
    if len(x) <= 2:
        return np.argsort(x, kind="stable")
    left, right = (int(np.where(x == end, y, -np.inf).argmax()) for end in (x.min(), x.max()))
    vertices, edges = {left, right}, [(left, right, np.arange(len(x)))]
    while edges and left != right:
        start, end, rows = edges.pop()
        slope = (y[end] - y[start]) / (x[end] - x[start])
        heights = y[rows] - y[start] - slope * (x[rows] - x[start])
        # Less than a nanosecond above an edge is on it.
        if (above := heights > 0.5).any():
            top, rows = int(rows[heights.argmax()]), rows[above]
            vertices.add(top)
            edges += [(start, top, rows[x[rows] < x[top]]), (top, end, rows[x[rows] > x[top]])]
    return np.array(sorted(vertices, key=x.__getitem__))
