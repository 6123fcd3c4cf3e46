"""Text a column at a time. Slow work is done once for each distinct value."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from threading import Lock
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import hash_ranges
from tracekit.columns._strings import concatenate
from tracekit.columns.arrow import (
    TEXT,
    Array,
    Int64s,
    Mask,
    as_text,
    contiguous,
    is_valid,
    labels,
    nullable,
    plain,
    to_numpy,
)
from tracekit.columns.groups import distinct, distinct_by_hash, find, hashed
from tracekit.columns.rows import NONE, lookup

_HEX_PAIRS = np.frombuffer(bytes(range(256)).hex().encode(), np.uint16)
# From this length on, hashing a dictionary is quicker than looking up each of its texts.
_LONG_DICTIONARY = 256
# Each type of plain text, and its form with 64-bit bounds.
_LARGE = {
    **dict.fromkeys((pa.string(), pa.large_string()), pa.large_string()),
    **dict.fromkeys((pa.binary(), pa.large_binary()), pa.large_binary()),
}


def joined(*parts: pa.Array | str) -> pa.Array:
    """Concatenate constants and columns of text or integers. A row is null if any part is.

    The result is plain text, of the type of the first part that is.
    """
    return _concatenated(parts, needs_all=True)


def known_joined(*parts: pa.Array | str) -> pa.Array:
    """Do as `joined` does, but leave out the parts that are null."""
    return _concatenated(parts, needs_all=False)


def _concatenated(parts: Sequence[pa.Array | str], needs_all: bool) -> pa.Array:
    columns = [part for part in parts if not isinstance(part, str)]
    rows = len(columns[0])
    data, bounds, valid = concatenate(list(map(_coded_bytes, parts)), rows, needs_all)
    bitmap = None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))
    buffers = [bitmap, pa.py_buffer(bounds), pa.py_buffer(data)]
    kind = next((each.type for each in columns if each.type in _LARGE), pa.string())
    return pa.Array.from_buffers(_LARGE[kind], rows, buffers).cast(kind)


def _coded_bytes(part: pa.Array | str) -> tuple[Array, Int64s, Array | None]:
    if isinstance(part, str):
        data = np.frombuffer(part.encode(), np.uint8)
        return data, np.array([0, len(data)]), None
    if part.type == TEXT and not part.dictionary.null_count:
        return *byte_ranges(part.dictionary), to_numpy(part.indices)
    codes = np.arange(len(part), dtype=np.int32)
    texts = part if part.type in _LARGE else part.cast(pa.large_string())
    if texts.null_count:
        codes[~is_valid(texts)] = NONE
    return *byte_ranges(texts), codes


def of_each_text(function: Callable[[pa.Array], pa.Array], column: pa.Array) -> pa.Array:
    """Map plain text to plain text, working on the dictionary if that is shorter than the rows."""
    if column.type != TEXT or len(column.dictionary) >= len(column):
        return function(plain(column))
    texts = function(column.dictionary)
    if texts.null_count:
        return texts.take(column.indices)
    return pa.DictionaryArray.from_arrays(column.indices, texts, safe=False)


def endpoints(addresses: pa.Array, ports: pa.Array) -> pa.Array:
    """Do as `text.format_endpoint` does."""
    import pyarrow.compute as pc

    def bracketed(texts: pa.Array) -> pa.Array:
        return pc.if_else(pc.match_substring(texts, ":"), joined("[", texts, "]"), texts)

    both = joined(of_each_text(bracketed, addresses), ":", ports)
    return pc.coalesce(both, plain(addresses)) if ports.null_count else both


def byte_ranges(column: pa.Array) -> tuple[Array, Int64s]:
    """Return bytes and bounds of text or binary: row `i` is `bytes[bounds[i]:bounds[i + 1]]`."""
    column = column.cast(pa.large_binary())
    _, offsets, data = column.buffers()
    bounds = np.frombuffer(offsets, np.int64)[column.offset :][: len(column) + 1]
    return np.frombuffer(data or b"", np.uint8), bounds


def hashed_text(column: pa.Array) -> Array:
    """Return a uint64 key for each row, the same in every batch. Null is 0."""
    text = as_text(column)
    hashes = np.append(hash_ranges(*byte_ranges(text.dictionary)), np.uint64(0))
    return hashes.take(to_numpy(text.indices))


def endpoint_keys(rows: pa.RecordBatch | pa.Table, *ends: str) -> Array:
    """Hash the address and the port of `src`, of `dst` or of both, the same in every batch."""
    addresses = (hashed_text(contiguous(rows[end])) for end in ends)
    return hashed(*addresses, *(to_numpy(rows[f"{end}_port"]).astype(np.int32) for end in ends))


def in_hex(column: pa.Array) -> pa.Array:
    """Spell out bytes as text, with two digits for each."""
    data, bounds = byte_ranges(column)
    digits = _HEX_PAIRS.take(data[bounds[0] : bounds[-1]])
    valid = np.packbits(is_valid(column), bitorder="little")
    buffers = [pa.py_buffer(part) for part in (valid, 2 * (bounds - bounds[0]), digits)]
    return pa.Array.from_buffers(pa.large_string(), len(column), buffers).cast(pa.string())


def used_text(column: pa.Array) -> tuple[Array, pa.Array]:
    """Return a code for each row, and the strings that the codes stand for. Null reads as ''."""
    if column.type == pa.string():
        return _distinct_texts(column)
    text = as_text(column)
    codes, firsts = distinct(text)
    merged, texts = _distinct_texts(text.dictionary.take(text.indices.take(nullable(firsts))))
    return merged[codes] if len(texts) < len(merged) else codes, texts


def _distinct_texts(texts: pa.Array) -> tuple[Array, pa.Array]:
    texts = texts.fill_null("") if texts.null_count else texts
    codes, firsts = distinct_by_hash(hash_ranges(*byte_ranges(texts)))
    kept = texts if len(firsts) == len(texts) else texts.take(nullable(firsts))
    return codes.astype(np.int32), kept


def encoded(texts: pa.Array) -> pa.Array:
    """Do as `as_text` does, but sooner for text that seldom repeats, by trusting a 64-bit hash."""
    if texts.type != pa.string() or texts.null_count:
        return as_text(texts)
    return labels(*_distinct_texts(texts))


def _for_each_distinct(
    function: Callable[..., Any], columns: Sequence[pa.Array]
) -> tuple[Array, list[Any]]:
    groups, firsts = distinct(*columns)
    values = [_python_values(column.take(nullable(firsts))) for column in columns]
    return groups, [function(*row) for row in zip(*values, strict=True)]


def _python_values(column: pa.Array) -> list[Any]:
    """Convert to Python. Empty text counts as unknown, and bytes that are not UTF-8 are escaped."""
    values: list[Any]
    if pa.types.is_dictionary(column.type):
        values = column.dictionary_decode().cast(pa.binary()).to_pylist()
        return [value.decode(errors="backslashreplace") if value else None for value in values]
    values = column.to_pylist()
    return values


def map_to_ids(function: Callable[..., int], *columns: pa.Array) -> Array:
    """Return `function(*row)` for each row as int32, calling it once for each distinct row."""
    groups, results = _for_each_distinct(function, columns)
    return np.array(results, np.int32).take(groups)


def map_to_text(function: Callable[..., str], *columns: pa.Array) -> pa.Array:
    """Return `function(*row)` for each row as text, calling it once for each distinct row."""
    return labels(*_for_each_distinct(function, columns))


def name_values(values: Array, name: Callable[[int], str | None]) -> pa.DictionaryArray:
    """Make a text column, calling `name` once for each distinct value."""
    (ids, firsts), names = distinct(values), Names()
    return names.column(names.codes(map(name, values[firsts].tolist())), ids)


class Names:
    """One numbering for the text of many batches, each with its own dictionary. Null is `NONE`."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.all = list(texts)
        self._codes: dict[str | None, int] = {text: code for code, text in enumerate(self.all)}
        self._matches: dict[re.Pattern[str], list[bool]] = {}
        self._adding = Lock()
        # The hashes of the texts that came in long dictionaries, and their codes.
        self._hashed: tuple[Array, Array] = np.empty(0, np.uint64), np.empty(0, np.int32)

    def __getitem__(self, code: int) -> str:
        return self.all[code]

    def code(self, text: str | None) -> int:
        if text is None:
            return NONE
        if text not in self._codes:
            with self._adding:
                if text not in self._codes:
                    self.all.append(text)
                    self._codes[text] = len(self.all) - 1
        return self._codes[text]

    def codes(self, texts: Iterable[str | None]) -> Array:
        texts = list(texts)
        # Most are known from earlier batches, and those need no call.
        codes = np.fromiter(map(self._codes.get, texts, repeat(NONE)), np.int32, len(texts))
        for row in np.flatnonzero(codes == NONE).tolist():
            codes[row] = self.code(texts[row])
        return codes

    def encode(self, column: pa.Array) -> Array:
        """Return the code of each row of a text column."""
        text = as_text(contiguous(column))
        texts = text.dictionary
        is_short = len(texts) < _LONG_DICTIONARY or texts.null_count
        codes = self.codes(texts.to_pylist()) if is_short else self._codes_by_hash(texts)
        return lookup(codes, to_numpy(text.indices))

    def _codes_by_hash(self, texts: pa.Array) -> Array:
        (known, known_codes), hashes = self._hashed, hash_ranges(*byte_ranges(texts))
        # The last place takes the known texts that are not among these.
        codes = np.full(len(texts) + 1, NONE, np.int32)
        codes[find(known, hashes)] = known_codes
        if len(new := np.flatnonzero(codes[:-1] == NONE)):
            codes[new] = self.codes(texts.take(nullable(new)).to_pylist())
            self._hashed = np.append(known, hashes[new]), np.append(known_codes, codes[new])
        return codes[:-1]

    def matching(self, pattern: re.Pattern[str]) -> Mask:
        """Tell for each code whether its text starts with `pattern`."""
        matches = self._matches.setdefault(pattern, [])
        matches += [bool(pattern.match(text)) for text in self.all[len(matches) :]]
        return np.array(matches, np.bool_)

    def column(self, codes: Array, rows: Array | None = None) -> pa.DictionaryArray:
        """Make a text column of `codes`, or of `codes[rows]`, with no needless texts."""
        used, indices = _compact(codes, len(self.all))
        indices = indices if rows is None else indices.take(rows)
        return labels(indices, [self.all[code] for code in used.tolist()])


def _compact(codes: Array, count: int) -> tuple[Int64s, Array]:
    """Return the codes in use, and each row's index among them."""
    codes = codes.astype(np.intp)
    in_use = np.zeros(count + 1, np.bool_)
    in_use[codes] = True
    ranks = np.cumsum(in_use, dtype=np.int32) - 1
    ranks[-1] = -1
    return np.flatnonzero(in_use[:-1]), ranks.take(codes)
