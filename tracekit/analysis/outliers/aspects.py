"""How far apart machines are in one aspect. A distance of 1 is the least that matters."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tracekit.analysis.outliers.features import OTHER_NAMES, Subject
from tracekit.columns.arrow import Array

# The Hellinger distance between two mixes: 0 if they are the same, 1 if they share nothing.
# Half of a mix moving to new names gives 0.54, and a quarter 0.37, so the limit lies between.
MIX_DISTANCE = 0.45
# A share of fewer counts than this has a standard error above 7 points.
FEWEST_COUNTED = 50

# A latency must change by this factor, after the floor is added to both sides. Both are a
# judgement: healthy machines of different makes often differ twofold, and by tens of µs.
LATENCY_FACTOR = 4
LATENCY_FLOOR_NS = 100_000

# Chance alone puts this many times its expected distance between two samples of one mix.
_NOISE_MARGIN = 2
# This bounds a table of 10,000 machines to 40 MB.
_MOST_COLUMNS = 512


@dataclass(frozen=True)
class Difference:
    """How a machine differs from the usual: in the share of `name`, or else in ns."""

    aspect: str
    name: str | None
    value: float
    usual: float
    distance: float


class Aspect(Protocol):
    """One thing to compare machines by. Rows index `subjects`: those with enough data."""

    subjects: list[Subject]

    def distances(self, row: int, others: Array) -> Array: ...

    def difference(self, row: int, usual: Array) -> Difference:
        """Say how one row differs from the `usual` ones."""


class Mix:
    def __init__(self, aspect: str, counts: Mapping[Subject, Mapping[str, int]]) -> None:
        self._aspect = aspect
        self.subjects = [s for s, own in counts.items() if sum(own.values()) >= FEWEST_COUNTED]
        self._names = _leading_names([counts[subject] for subject in self.subjects])
        columns = {name: column for column, name in enumerate(self._names)}
        table = np.zeros((len(self.subjects), len(self._names)))
        for row, subject in enumerate(self.subjects):
            for name, count in counts[subject].items():
                table[row, columns.get(name, columns[OTHER_NAMES])] += count
        totals = table.sum(axis=1)
        self._roots = np.sqrt(table / totals[:, None])
        # The squared distance that is expected between a sample and the mix it was drawn from.
        self._noise = (np.count_nonzero(table, axis=1) - 1) / (8 * totals)

    def distances(self, row: int, others: Array) -> Array:
        squared = 1 - self._roots[others] @ self._roots[row]
        beyond_chance = squared - _NOISE_MARGIN * (self._noise[others] + self._noise[row])
        scaled: Array = np.sqrt(beyond_chance.clip(min=0)) / MIX_DISTANCE
        return scaled

    def difference(self, row: int, usual: Array) -> Difference:
        own, typical = self._roots[row], np.median(self._roots[usual], axis=0)
        column = int(np.argmax(np.abs(own - typical)))
        shares = float(own[column] ** 2), float(typical[column] ** 2)
        distance = float(self.distances(row, usual).min())
        return Difference(self._aspect, self._names[column], *shares, distance)


class Latency:
    def __init__(self, aspect: str, values: Mapping[Subject, float]) -> None:
        self._aspect = aspect
        self.subjects = list(values)
        self._ns = np.array(list(values.values()))
        self._scaled = np.log(self._ns + LATENCY_FLOOR_NS) / np.log(LATENCY_FACTOR)

    def distances(self, row: int, others: Array) -> Array:
        apart: Array = np.abs(self._scaled[others] - self._scaled[row])
        return apart

    def difference(self, row: int, usual: Array) -> Difference:
        typical, distance = np.median(self._ns[usual]), self.distances(row, usual).min()
        return Difference(self._aspect, None, float(self._ns[row]), float(typical), float(distance))


def _leading_names(mixes: list[Mapping[str, int]]) -> list[str]:
    """Keep the names that take the largest share of any one machine."""
    largest: dict[str, float] = defaultdict(float)
    for mix in mixes:
        total = sum(mix.values())
        for name, count in mix.items():
            largest[name] = max(largest[name], count / total)
    leading = sorted(largest, key=largest.__getitem__, reverse=True)[:_MOST_COLUMNS]
    return sorted({*leading, OTHER_NAMES})
