"""Pauses: the stretches of servers' turns that no call or other known wait interrupts."""

from typing import NamedTuple

import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.columns.groups import find
from tracekit.columns.rows import changes, run_numbers
from tracekit.correlate.waits.parts import Context, Parts


class Pauses(NamedTuple):
    """`turn` is a row of the context's turns, or `NONE`. `of_part` gives each part's pause."""

    turn: Int64s
    start: Int64s
    end: Int64s
    of_part: Int64s


def pauses_of(parts: Parts, context: Context) -> Pauses:
    order = np.lexsort((parts.start, parts.hop))
    hops, starts, ends = parts.hop[order], parts.start[order], parts.end[order]
    opens = changes(hops) | (starts != np.roll(ends, 1))
    of_part = np.empty(len(parts), np.int64)
    of_part[order] = run_numbers(opens)
    turn = find(hops[opens], context.turns.hop[:-1])
    return Pauses(turn, starts[opens], ends[np.roll(opens, -1)], of_part)
