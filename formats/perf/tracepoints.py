"""Tracepoint hits, with their fields decoded as the file describes them."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s, null_if_negative, nullable, to_numpy
from tracekit.columns.rows import Fields, spread, take
from tracekit.formats.binary.interning import gather_text
from tracekit.formats.binary.layout import Field, size_of
from tracekit.formats.binary.records import gather_field
from tracekit.formats.perf import layouts
from tracekit.formats.perf.constants import EventType
from tracekit.formats.perf.events import Event
from tracekit.formats.perf.framing import Chunk
from tracekit.formats.perf.samples import Samples
from tracekit.formats.perf.tracing_data import TraceField, Tracepoint
from tracekit.model.catalog.records import EVENTS
from tracekit.model.reading import Values

_RESERVED = {column.name for column in EVENTS.columns} | {"trace", "dur", "_raw_end"}
_CONTEXT = ("time", "cpu", "pid", "tid")


@dataclass(frozen=True)
class Hits:
    """The hits of one tracepoint in one window. `rows` has their time, cpu, pid and tid.

    Its `rank` column counts the window's hits of all tracepoints.
    """

    tracepoint: Tracepoint
    rows: Fields
    fields: dict[str, pa.Array]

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


class EventTables:
    """A table for each tracepoint. Several events can record the same one."""

    def __init__(self, events: list[Event]) -> None:
        by_code = {
            event.config: event.tracepoint or Tracepoint(_name_without_format(event), {}, "")
            for event in events
            if event.type == EventType.TRACEPOINT
        }
        self.tracepoints = list(by_code.values())
        self._codes = [code % (1 << 63) for code in by_code]
        self._table_names = _distinct([_table_name(each.name) for each in self.tracepoints], set())
        numbered = {code: number for number, code in enumerate(by_code)}
        self._of_event = np.array(
            [numbered[e.config] if e.type == EventType.TRACEPOINT else -1 for e in events], np.int32
        )

    def decode(self, samples: Samples) -> dict[int, Hits]:
        """Return the hits of each tracepoint that has any, by its index in `tracepoints`."""
        tables = self._of_event.take(samples.rows["event"])
        hit_rows = np.flatnonzero(tables >= 0)
        tables = tables[hit_rows]
        counts = np.bincount(tables)
        order, ends = order_by(tables), np.cumsum(counts)
        context = {name: samples.rows[name] for name in (*_CONTEXT, "raw_at", "raw_size")}
        decoded = {}
        for table in np.flatnonzero(counts).tolist():
            ranks = order[ends[table] - counts[table] : ends[table]]
            rows = take(context, hit_rows[ranks]) | {"rank": ranks}
            raw = _RawData(samples.chunk, rows.pop("raw_at"), rows.pop("raw_size"))
            tracepoint = self.tracepoints[table]
            fields = {
                name: raw.column(field)
                for name, field in tracepoint.fields.items()
                if not name.startswith("common_")
            }
            decoded[table] = Hits(tracepoint, rows, fields)
        return decoded

    def columns(self, table: int, hits: Hits, first_rank: int) -> tuple[str, dict[str, Values]]:
        """Return the name of a tracepoint's table, and some hits as its columns."""
        names = [f"arg_{name}" if name.lower() in _RESERVED else name for name in hits.fields]
        columns: dict[str, Values] = {
            "raw_ts": null_if_negative(hits.rows["time"]),
            "name": hits.tracepoint.name,
            "code": self._codes[table],
            "_order": hits.rows["rank"] + first_rank,
        }
        columns |= {name: null_if_negative(hits.rows[name]) for name in ("cpu", "pid", "tid")}
        columns |= zip(_distinct(names, set(_RESERVED)), hits.fields.values(), strict=True)
        return self._table_names[table], columns


@dataclass(frozen=True)
class _RawData:
    """The raw data of some hits. A field that does not lie inside it is null."""

    chunk: Chunk
    starts: Int64s
    sizes: Int64s

    def column(self, field: TraceField) -> pa.Array:
        if field.shape == "number":
            values = self._items(self.starts + field.offset, field)
            return nullable(values, self.sizes >= field.offset + field.size)
        offsets, lengths = self._content(field)
        inside = (lengths >= 0) & (offsets + lengths <= self.sizes)
        if field.shape == "text":
            return gather_text(
                self.chunk.data, self.starts + offsets, np.where(inside, lengths, -1)
            )
        counts = lengths // field.item_size * inside
        items = self._items(spread(self.starts + offsets, counts, field.item_size), field)
        bounds = np.append(0, np.cumsum(counts)).astype(np.int32)
        return pa.ListArray.from_arrays(nullable(bounds), nullable(items), mask=nullable(~inside))

    def _items(self, offsets: Int64s, field: TraceField) -> Array:
        """Read numbers, as int64 unless they need uint64, so that sums in SQL cannot wrap."""
        order, kind = ">" if self.chunk.big_endian else "<", "i" if field.signed else "u"
        stored = Field(0, np.dtype(f"{order}{kind}{field.item_size}"))
        values = gather_field(self.chunk.data, offsets, stored)
        return values if values.dtype == np.uint64 else values.astype(np.int64, copy=False)

    def _content(self, field: TraceField) -> tuple[Int64s | int, Int64s]:
        """Return where the content of a text or list lies in the raw data, and its length."""
        if field.place == "inline":
            return field.offset, np.full(len(self.starts), field.size)
        if field.place == "tail":
            return field.offset, self.sizes - field.offset
        pointers = self.chunk.read(layouts.DATA_LOCATION, self.starts + field.offset)
        pointer_end = field.offset + size_of(layouts.DATA_LOCATION)
        offsets = pointers["offset"].astype(np.int64) + pointer_end * (field.place == "relative")
        return offsets, np.where(pointer_end <= self.sizes, pointers["length"].astype(np.int64), -1)


def _name_without_format(event: Event) -> str:
    """Drop any options that follow the name, as in `sched:sched_switch/call-graph=fp/`."""
    return event.name.partition("/")[0]


def _table_name(tracepoint: str) -> str:
    return "perf." + re.sub(r"\W", "_", tracepoint.replace(":", "__"), flags=re.ASCII)[:200]


def _distinct(names: list[str], taken: set[str]) -> list[str]:
    """Lengthen names until they differ in more than case, as SQL requires."""
    result = []
    for name in names:
        while name.lower() in taken:
            name += "_"
        taken.add(name.lower())
        result.append(name)
    return result
