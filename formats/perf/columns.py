"""Small tools for rows held as NumPy columns."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa

from tracekit.formats.binary.interning import Interner
from tracekit.formats.perf._lookup import latest
from tracekit.model.arrays import Array, Int64s, labels, numbers

Rows = dict[str, Array]


def take(rows: Rows, chosen: Array) -> Rows:
    """Pick rows by index or by mask."""
    indices = np.flatnonzero(chosen) if chosen.dtype == np.bool_ else chosen
    return {name: column.take(indices) for name, column in rows.items()}


def join(parts: Sequence[Rows]) -> Rows:
    """Concatenate rows that have the same columns."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def ranges(starts: Array, counts: Array, step: int = 1) -> Int64s:
    """List `counts[i]` numbers from each `starts[i]` on, one range after another."""
    before = np.cumsum(counts) - counts
    listed: Int64s = np.repeat(starts - before * step, counts)
    listed += np.arange(0, len(listed) * step, step)
    return listed


def number_rows(*columns: Array, interner: Interner | None = None) -> Array:
    """Number the distinct rows of some integer columns, from 0 in order of first appearance."""
    packed = np.empty(len(columns[0]), [("", column.dtype) for column in columns])
    for name, column in zip(packed.dtype.names or (), columns, strict=True):
        packed[name] = column
    starts = np.arange(0, packed.nbytes, packed.itemsize)
    interner = Interner() if interner is None else interner
    return interner.intern(packed.view(np.uint8), starts, np.full(len(packed), packed.itemsize))


def first_rows(ids: Array, already_seen: int = 0) -> Int64s:
    """Given ids in order of first appearance, find where each new one first appears."""
    highest = np.maximum.accumulate(np.concatenate([np.array([already_seen - 1], ids.dtype), ids]))
    return np.flatnonzero(highest[1:] != highest[:-1])


def grouped_order(ids: Array) -> Int64s:
    """Sort small ids stably. NumPy does so in linear time if they fit 16 bits."""
    narrow = ids.astype(np.uint16) if ids.max(initial=0) < 1 << 16 else ids
    return np.argsort(narrow, kind="stable")


def lookup(table: Array, indices: Array) -> Array:
    """Return `table[indices]`, in which -1 stays -1."""
    return np.append(table, np.array(-1, table.dtype)).take(indices)


def name_values(values: Array, name: Callable[[int], str | None]) -> pa.DictionaryArray:
    """Make a text column, calling `name` once for each distinct value."""
    ids, names = number_rows(values), Names()
    return names.column(names.codes(map(name, values[first_rows(ids)].tolist())), ids)


class History:
    """Values that each key took over time. Among equal times, the later entry wins."""

    def __init__(self, keys: Array, times: Array, values: Array) -> None:
        order = np.lexsort((times, keys))
        self._keys = keys[order].astype(np.int64)
        self._times = times[order].astype(np.int64)
        self._values = np.append(values[order], np.array(-1, values.dtype))

    def at(self, keys: Array, times: Int64s) -> Array:
        """Return each key's value at that time, or -1 if it had none yet."""
        keys = keys.astype(np.int64, copy=False)
        return self._values.take(latest(self._keys, self._times, keys, times))


class Names:
    """Numbers distinct texts from 0. The code -1 is null."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._texts: list[str] = []

    def __getitem__(self, code: int) -> str:
        return self._texts[code]

    def code(self, text: str | None) -> int:
        if text is None:
            return -1
        if text not in self._codes:
            self._codes[text] = len(self._texts)
            self._texts.append(text)
        return self._codes[text]

    def codes(self, texts: Iterable[str | None]) -> Array:
        return np.array([self.code(text) for text in texts], np.int32)

    def encode(self, column: pa.DictionaryArray) -> Array:
        """Return the code of each row of a text column."""
        return lookup(self.codes(column.dictionary.to_pylist()), numbers(column.indices))

    def column(self, codes: Array, rows: Array | None = None) -> pa.DictionaryArray:
        """Make a text column of `codes`, or of `codes[rows]`, with no needless texts."""
        used, indices = _compact(codes, len(self._texts))
        indices = indices if rows is None else indices.take(rows)
        return labels(indices, [self._texts[code] for code in used.tolist()])


def _compact(codes: Array, count: int) -> tuple[Int64s, Array]:
    """Return the codes in use, and each row's index among them."""
    codes = codes.astype(np.intp)
    in_use = np.zeros(count + 1, np.bool_)
    in_use[codes] = True
    ranks = np.cumsum(in_use, dtype=np.int32) - 1
    ranks[-1] = -1
    return np.flatnonzero(in_use[:-1]), ranks.take(codes)
