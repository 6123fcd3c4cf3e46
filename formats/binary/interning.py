"""Columns of byte strings, decoded once for each distinct value."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, labels
from tracekit.formats.binary._interning import Interner

__all__ = ["Interner", "decode_name", "distinct_keys", "first_rows", "gather_text", "intern_rows"]


def decode_name(raw: bytes) -> str:
    """Decode a name from a capture. Bytes that are not UTF-8 stay visible, as `\\xff`."""
    return raw.decode("utf-8", "backslashreplace")


def distinct_keys(interner: Interner, first: int = 0) -> list[bytes]:
    """List an interner's keys from id `first` on."""
    stored, bounds = interner.keys(first)
    view = stored.data
    return [bytes(view[start:end]) for start, end in pairwise(bounds.tolist())]


def gather_text(
    data: Array,
    starts: Int64s,
    lengths: Int64s | int,
    decode: Callable[[bytes], str] = decode_name,
    until_nul: bool = True,
) -> pa.DictionaryArray:
    """Make a text column of ranges of `data`. A range that is not all inside is null."""
    interner = Interner()
    if isinstance(lengths, int):
        lengths = np.full(len(starts), lengths, np.int64)
    ids = interner.intern(data, starts, lengths, until_nul)
    return labels(ids, [decode(key) for key in distinct_keys(interner)])


def intern_rows(interner: Interner, *columns: Array) -> Array:
    """Number the distinct rows of integer columns, carrying on from the interner's earlier rows."""
    packed = np.rec.fromarrays(columns).view(np.ndarray)
    starts = np.arange(0, packed.nbytes, packed.itemsize)
    return interner.intern(packed.view(np.uint8), starts, np.full(len(packed), packed.itemsize))


def first_rows(ids: Array, already_seen: int) -> Int64s:
    """Given ids in order of first appearance, find where each new one first appears."""
    highest = np.maximum.accumulate(np.concatenate([np.array([already_seen - 1], ids.dtype), ids]))
    return np.flatnonzero(highest[1:] != highest[:-1])
