"""Many JSON objects at once, with each member as a column."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Int64s, Mask, null_if_negative, nullable, to_numpy
from tracekit.columns.strings import byte_ranges
from tracekit.formats.binary._json import cut_objects, thousandths


class Objects:
    """The objects at the start of some UTF-8 text: all up to its end, or up to a flaw.

    They took `size` bytes, and the text is sound up to `sound_size`. `keys`, `values` and
    `owners` list all their members, as compact JSON and with the row of their object.
    """

    def __init__(self, data: bytes) -> None:
        text, bounds, members, self.size, self.sound_size = cut_objects(data)
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(text)]
        pieces = pa.Array.from_buffers(pa.string(), len(bounds) - 1, buffers)
        places = np.arange(0, len(pieces), 2)
        self.keys = pieces.take(nullable(places)).dictionary_encode()
        self.values = pieces.take(nullable(places + 1))
        self.owners = np.repeat(np.arange(len(members) - 1), np.diff(members))
        self._count = len(members) - 1

    @classmethod
    def of(cls, column: pa.Array) -> "Objects":
        """Read a column of compact JSON. A row that holds no object reads as an empty one."""
        objects = pc.if_else(pc.starts_with(column, "{"), column, None).fill_null("{}")
        data, bounds = byte_ranges(objects)
        return cls(data[bounds[0] : bounds[-1]].tobytes())

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: str) -> pa.Array:
        """Return a member's JSON, which is null where it is absent or `null`."""
        code = self.keys.dictionary.index(f'"{key}"').as_py()
        if code < 0:
            return pa.nulls(len(self), pa.string())
        members, rows = np.flatnonzero(to_numpy(self.keys.indices) == code), np.full(len(self), -1)
        rows[self.owners[members]] = members
        found = self.values.take(null_if_negative(rows))
        return pc.if_else(pc.equal(found, "null"), None, found)

    def text(self, key: str) -> pa.DictionaryArray:
        return as_plain_text(self[key].dictionary_encode())

    def thousandths(self, key: str) -> tuple[Int64s, Mask]:
        """Return a numeric member times 1,000, exactly, and which rows have one."""
        return thousandths(*byte_ranges(self[key]))


def as_plain_text(column: pa.DictionaryArray) -> pa.DictionaryArray:
    """Undo the quotes and escapes of JSON strings. Any other value stays as it is written."""
    texts = column.dictionary
    is_string = pc.starts_with(texts, '"')
    is_escaped = pc.and_(is_string, pc.match_substring(texts, "\\"))
    escaped = list(map(json.loads, texts.filter(is_escaped).to_pylist()))
    plain = pc.if_else(is_string, pc.utf8_slice_codeunits(texts, 1, -1), texts)
    plain = pc.replace_with_mask(plain, is_escaped, pa.array(escaped, pa.string()))
    return pa.DictionaryArray.from_arrays(column.indices, plain, safe=False)
