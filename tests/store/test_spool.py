"""A spool gives back the columns that it was given, whether it holds them or spills them."""

import numpy as np
import pyarrow as pa
import pytest

from tests.support.internals import patch
from tracekit.columns._packing import pack, unpack
from tracekit.columns.spool import Spool

ROWS = 10_001


def integers(kind):
    """Stretches of each width, around zero and around both ends of the type."""
    random, limits = np.random.default_rng(1), np.iinfo(kind)
    noise = random.integers(limits.min, limits.max, ROWS, kind, endpoint=True)
    shifts = (np.arange(ROWS) // 700 * 5 % limits.bits).astype(kind)
    bases = np.array([0, limits.min, limits.max], kind)[np.arange(ROWS) // 1500 % 3]
    return (noise >> shifts) + bases


COLUMNS = {
    **{kind: pa.array(integers(kind)) for kind in ("i1", "u1", "i2", "u4", "i4", "i8", "u8")},
    "constant": pa.array(np.full(ROWS, -7)),
    "nulls": pa.array(integers("i8"), mask=np.arange(ROWS) % 3 == 0),
    "only nulls": pa.nulls(ROWS, pa.int32()),
    "text": pa.array([f"n{row % 900}" if row % 7 else None for row in range(ROWS)]),
    "reals": pa.array(np.arange(ROWS) / 3),
}
COLUMNS["coded text"] = COLUMNS["text"].dictionary_encode()


@pytest.mark.parametrize("has_room", [True, False])
@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_comes_back(monkeypatch, name, has_room):
    patch(monkeypatch, spool_has_room=lambda size: has_room)
    spool, whole = Spool(), COLUMNS[name]
    for column in whole, whole.slice(13, 8192), whole.slice(16), whole.slice(5, 20):
        assert spool.fetch(spool.keep(column)).equals(column)


def test_close_values_take_few_bytes():
    times = np.uint64(1_700_000_000 * 10**9) + np.arange(ROWS, dtype=np.uint64) * 100
    assert len(pack(times)) < 2.1 * ROWS


def test_packed_bytes_that_are_cut_short_are_refused():
    values = integers("u8")
    with pytest.raises(ValueError, match="cut short"):
        unpack(pack(values)[:-1], np.empty_like(values))
