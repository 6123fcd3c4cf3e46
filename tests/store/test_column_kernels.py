"""The kernels under `tracekit/columns/` agree with plain Python."""

import numpy as np
import pyarrow as pa
import pytest

from tracekit.columns.arrow import as_text, is_in, to_numpy
from tracekit.columns.groups import distinct, find
from tracekit.columns.intervals import History
from tracekit.columns.strings import Names, joined, known_joined, used_text

ROWS = 1000


def some(values, kind=None, seed=0):
    """Return a random column of `values` that starts inside a byte of its bitmap."""
    chosen = np.random.default_rng(seed).integers(len(values), size=ROWS + 3)
    return pa.array([values[index] for index in chosen], kind)[3:]


@pytest.mark.parametrize("kind", [pa.int8(), pa.uint64(), pa.float64(), pa.bool_()], ids=str)
def test_nulls_are_filled(kind):
    column = some([0, 1, 1, None], pa.int8()).cast(kind)[5:]
    assert to_numpy(column, 1).tolist() == [1 if v is None else v for v in column.to_pylist()]


def test_parts_are_joined_row_by_row():
    texts, numbers = some(["", "é", "long " * 9, None]), some([-5, 80, None], seed=1)
    parts = "<", texts, as_text(some(["a", "b", None], seed=2)), numbers
    rows = list(zip(["<"] * ROWS, *(part.to_pylist() for part in parts[1:]), strict=True))
    known = ["".join(str(part) for part in row if part is not None) for row in rows]
    assert known_joined(*parts).to_pylist() == known
    whole = [None if None in row else text for row, text in zip(rows, known, strict=True)]
    assert joined(*parts).to_pylist() == whole


@pytest.mark.parametrize("numbers", [[7], [0, 1, None], [-(2**63), 0, 2**63 - 1], range(900)])
def test_rows_are_numbered_by_first_appearance(numbers):
    columns = some(["a", "", None]), some(numbers, pa.int64(), 1), some([-1, 0, 200], seed=2)
    rows, seen = list(zip(*(column.to_pylist() for column in columns), strict=True)), {}
    groups, firsts = distinct(*columns)
    assert groups.tolist() == [seen.setdefault(row, len(seen)) for row in rows]
    assert firsts.tolist() == [rows.index(row) for row in seen]


def test_a_key_is_found_at_its_first_row():
    keys, among = to_numpy(some(range(-400, 400))), to_numpy(some(range(-9, 900), pa.int32(), 1))
    listed = among.tolist()
    assert find(keys, among).tolist() == [listed.index(k) if k in listed else -1 for k in keys]
    assert (find(keys, among[:0]) == -1).all()


def test_a_history_gives_the_latest_value():
    keys, times, asked, moments = (to_numpy(some(range(0, 1280, 64), seed=n)) for n in range(4))
    entries = sorted(zip(keys.tolist(), times.tolist(), range(30), strict=False))
    expected = [
        ([-1] + [value for k, t, value in entries if k == key and t <= moment])[-1]
        for key, moment in zip(asked.tolist(), moments.tolist(), strict=True)
    ]
    assert History(keys[:30], times[:30], np.arange(30)).at(asked, moments).tolist() == expected


def test_long_dictionaries_share_one_numbering():
    names = Names(["host 5"])
    for first in (0, 300, 100):
        column = some([None, *(f"host {number}" for number in range(first, first + 500))])
        codes = names.encode(column).tolist()
        assert [None if code < 0 else names[code] for code in codes] == column.to_pylist()
    assert len(set(names.all)) == len(names.all)


@pytest.mark.parametrize("wanted", [(), ("a",), ("a", "b"), ("a", "b", "c")])
def test_texts_are_matched_whatever_their_dictionary(wanted):
    column = pa.DictionaryArray.from_arrays(some([0, 1, 2, 3, None], pa.int32()), list("abca"))
    texts = column.to_pylist()
    assert is_in(column, *wanted).tolist() == [text in wanted for text in texts]
    codes, used = used_text(column)
    assert len(used) == 4
    assert used.take(codes).to_pylist() == [text or "" for text in texts]
