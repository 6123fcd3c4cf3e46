"""A finding, and the times at which it held up a packet."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct_by_hash, rows_by_key
from tracekit.columns.rows import NONE, Rows
from tracekit.text import counted, format_latency


@dataclass(frozen=True)
class Cases(Rows):
    """`dur` is the delay, or `NONE` for a packet that never arrived."""

    ts: Int64s
    dur: Int64s
    exchange: Int64s
    journey: Int64s

    def victims(self) -> tuple[int, int]:
        """Count the exchanges, and the packets outside any."""
        inside = self.exchange != NONE
        return len(np.unique(self.exchange[inside])), len(np.unique(self.journey[~inside]))

    def worst(self) -> int:
        """Return the row of the longest delay, of an exchange if there is any."""
        inside = self.exchange != NONE
        return int(np.argmax(np.where(inside == inside.any(), self.dur, NONE - 1)))

    def toll(self) -> str:
        counts = zip(self.victims(), ("exchange", "packet"), strict=True)
        victims = " and ".join(counted(count, noun) for count, noun in counts if count)
        if len(self) == 1:
            return f"It delayed {victims} by {format_latency(self.dur[0])}."
        total, longest = format_latency(self.dur.sum()), format_latency(self.dur.max())
        return f"It delayed {victims}, by {total} in all and by up to {longest} at a time."


@dataclass(frozen=True)
class Finding:
    """`cause` is a sentence that names the mechanism, and `evidence` what more there is to say."""

    code: str
    machine: str | None
    cases: Cases
    cause: str
    evidence: str
    advice: str


AnyCases = TypeVar("AnyCases", bound=Cases)


def split_by(cases: AnyCases, *columns: Array) -> Iterator[AnyCases]:
    """Part cases by the values of some columns, in order of first appearance."""
    return (cases[rows] for _, rows in rows_by_key(distinct_by_hash(*columns)[0]))


def commonest(values: Array) -> int:
    distinct, counts = np.unique(values, return_counts=True)
    return int(distinct[counts.argmax()])
