"""Columns of byte strings, decoded once for each distinct value."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tracekit.formats.binary._interning import Interner
from tracekit.model.arrays import Array, Int64s, labels

__all__ = ["Interner", "decode_name", "distinct_keys", "gather_text"]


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
