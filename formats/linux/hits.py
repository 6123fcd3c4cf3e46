"""Hits: the times at which a tracepoint fired, with their context and their fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s, nullable, to_numpy
from tracekit.columns.rows import Fields, spread, take
from tracekit.columns.strings import name_values
from tracekit.formats.binary.interning import gather_text
from tracekit.formats.binary.layout import Field, in_byte_order, size_of
from tracekit.formats.binary.on_demand import OnDemand
from tracekit.formats.binary.records import Records, gather_field
from tracekit.formats.linux.event_formats import TraceField, Tracepoint, value_names
from tracekit.formats.linux.layouts import DATA_LOCATION

# A field of the kernel's own `dev_t` has the minor number in its low bits.
MINOR_BITS = 20


@dataclass(frozen=True)
class Hits:
    """The hits of one tracepoint in one window of time, in order.

    `rows` has these columns, in which -1 is unknown:

    - `time`, and `rank`, which orders the window's hits of all tracepoints;
    - `cpu`, `pid` and `tid`: where it fired. In an interrupt, that is the interrupted thread;
    - `flags`, if the format has it: the kernel's `common_flags`, which mark an interrupt;
    - `stack`: its call chain, as an id in the table `stacks`;
    - `cgroup`: that thread's cgroup, as a code in `Recording.cgroups.paths`.
    """

    tracepoint: Tracepoint
    rows: Fields
    fields: Mapping[str, pa.Array]

    def __len__(self) -> int:
        return len(self.rows["time"])

    def integers(self, name: str) -> Int64s:
        """Return a field, with -1 where it is missing or is no number."""
        column = self.fields.get(name)
        if column is None or not pa.types.is_integer(column.type):
            return np.full(len(self), -1)
        return to_numpy(column).astype(np.int64, copy=False)

    def text(self, name: str) -> pa.DictionaryArray:
        """Return a field, with null where it is missing or is no text."""
        column = self.fields.get(name)
        if column is None or not pa.types.is_dictionary(column.type):
            return pa.nulls(len(self), pa.string()).dictionary_encode()
        return column

    def symbolic(self, name: str) -> pa.DictionaryArray:
        """Return an enumerated field as the kernel prints it: by name, or else as a number.

        A text trace has only the name, in the field `NAME_name`.
        """
        if name not in self.fields:
            return self.text(f"{name}_name")
        names = value_names(self.tracepoint.print_format, name)
        return name_values(self.integers(name), lambda value: names.get(value, str(value)))


def decode_hits(
    tracepoints: Sequence[Tracepoint], kinds: Array, rows: Fields, data: Array, big_endian: bool
) -> list[Hits]:
    """Group binary records that are in time order. Fields are decoded when they are first read.

    `kinds` gives each record's index in `tracepoints`, or -1. Its raw data is the `raw_size` bytes
    at `raw_at` in `data`. The other columns of `rows` go to the hits.
    """
    hit_rows = np.flatnonzero(kinds >= 0)
    kinds = kinds.take(hit_rows)
    ranks, ends = order_by(kinds), np.cumsum(np.bincount(kinds)).tolist()
    # One pass over each column, where a pass for each tracepoint would miss the cache.
    grouped = take(rows, hit_rows.take(ranks)) | {"rank": ranks}
    decoded = []
    for kind, (start, end) in enumerate(pairwise([0, *ends])):
        if start == end:
            continue
        # A view that is kept for long would keep all the window's rows.
        own = {name: column[start:end].copy() for name, column in grouped.items()}
        raw = _RawData(data, big_endian, own.pop("raw_at"), own.pop("raw_size"))
        if (flags := tracepoints[kind].fields.get("common_flags")) and flags.shape == "number":
            own["flags"] = to_numpy(raw.column(flags))
        decoded.append(Hits(tracepoints[kind], own, raw.fields(tracepoints[kind])))
    return decoded


@dataclass(frozen=True)
class _RawData:
    """The raw data of some hits. A field that does not lie inside it is null."""

    data: Array
    big_endian: bool
    starts: Int64s
    sizes: Int64s

    def fields(self, tracepoint: Tracepoint) -> Mapping[str, pa.Array]:
        own = [name for name in tracepoint.fields if not name.startswith("common_")]
        return OnDemand(own, lambda name: self.column(tracepoint.fields[name]))

    def column(self, field: TraceField) -> pa.Array:
        if field.shape == "number":
            values = self._items(self.starts, field, field.offset)
            return nullable(values, self.sizes >= field.offset + field.size)
        offsets, lengths = self._content(field)
        inside = (lengths >= 0) & (offsets + lengths <= self.sizes)
        if field.shape == "text":
            return gather_text(self.data, self.starts + offsets, np.where(inside, lengths, -1))
        counts = lengths // field.item_size * inside
        items = self._items(spread(self.starts + offsets, counts, field.item_size), field)
        bounds = np.append(0, np.cumsum(counts)).astype(np.int32)
        return pa.ListArray.from_arrays(nullable(bounds), nullable(items), mask=nullable(~inside))

    def _items(self, offsets: Int64s, field: TraceField, at: int = 0) -> Array:
        """Read numbers, as int64 unless they need uint64, so that sums in SQL cannot wrap."""
        order, kind = ">" if self.big_endian else "<", "i" if field.signed else "u"
        stored = Field(at, np.dtype(f"{order}{kind}{field.item_size}"))
        values = gather_field(self.data, offsets, stored)
        return values if values.dtype == np.uint64 else values.astype(np.int64, copy=False)

    def _content(self, field: TraceField) -> tuple[Int64s | int, Int64s]:
        """Return where the content of a text or list lies in the raw data, and its length."""
        if field.place == "inline":
            return field.offset, np.full(len(self.starts), field.size)
        if field.place == "tail":
            return field.offset, self.sizes - field.offset
        layout = in_byte_order(DATA_LOCATION, self.big_endian)
        pointers = Records(layout, self.data, self.starts + field.offset)
        pointer_end = field.offset + size_of(layout)
        offsets, lengths = (part.astype(np.int64) for part in pointers.columns("offset", "length"))
        offsets += pointer_end * (field.place == "relative")
        return offsets, np.where(pointer_end <= self.sizes, lengths, -1)
