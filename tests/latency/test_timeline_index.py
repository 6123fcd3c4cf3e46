"""The interval index against a search of every interval, one moment at a time."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tracekit.columns.intervals import Stretches, Timeline

EPOCH = 1_800_000_000 * 10**9
intervals = st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 40), st.integers(1, 12)))


def columns(rows):
    keys, starts, lengths = np.array(rows, np.int64).reshape(-1, 3).T
    return keys, EPOCH + starts, EPOCH + starts + lengths


def last_started(rows, key, time):
    own = [
        (start, row) for row, (k, start, _) in enumerate(rows) if k == key >= 0 and start <= time
    ]
    return max(own, default=(0, -1))[1]


def holding(rows, key, time):
    row = last_started(rows, key, time)
    return row if row >= 0 and time < sum(rows[row][1:]) else -1


@given(intervals, intervals)
def test_every_answer_agrees_with_a_plain_search(rows, asked):
    timeline, (keys, starts, ends) = Timeline(*columns(rows)), columns(asked)
    expected = [[holding(rows, k, t) for t in range(s, s + n)] for k, s, n in asked]
    assert timeline.at(keys, starts).tolist() == [moments[0] for moments in expected]
    assert timeline.latest(keys, starts).tolist() == [last_started(rows, k, s) for k, s, _ in asked]
    covered = [sum(row >= 0 for row in moments) for moments in expected]
    assert timeline.covered(keys, starts, ends).tolist() == covered

    pieces = timeline.cut(keys, starts, ends)
    found = [[] for _ in asked]
    for whole, start, end, row in zip(*vars(pieces).values(), strict=True):
        assert start == starts[whole] + len(found[whole]) < end
        found[whole] += [row] * (end - start)
    assert found == expected


@given(intervals, intervals)
def test_stretches_touch_what_overlaps_any(rows, asked):
    touching = Stretches(*columns(rows)[1:]).touch(*columns(asked)[1:])
    expected = [any(a <= s + n and s <= a + m for _, a, m in rows) for _, s, n in asked]
    assert touching.tolist() == expected
