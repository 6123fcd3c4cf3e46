"""A file's events: what perf calls them, and where each puts its fields in a record."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import construct as c
import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.formats.binary.layout import fields_of, in_byte_order, size_of
from tracekit.formats.binary.records import gather_field, gather_fields, parse
from tracekit.formats.linux.event_formats import Tracepoint
from tracekit.formats.perf import layouts
from tracekit.formats.perf.constants import KERNEL_RECORDS, SAMPLE_AUX, EventType, Record
from tracekit.formats.perf.framing import Chunk

_HARDWARE = (
    "cycles",
    "instructions",
    "cache-references",
    "cache-misses",
    "branches",
    "branch-misses",
    "bus-cycles",
    "stalled-cycles-frontend",
    "stalled-cycles-backend",
    "ref-cycles",
)
_CLOCKS = ("cpu-clock", "task-clock")
_SOFTWARE = (
    *_CLOCKS,
    "page-faults",
    "context-switches",
    "cpu-migrations",
    "minor-faults",
    "major-faults",
    "alignment-faults",
    "emulation-faults",
    "dummy",
)
_CACHES = ("L1-dcache", "L1-icache", "LLC", "dTLB", "iTLB", "branch", "node")
_CACHE_ACCESSES = ("loads", "stores", "prefetches")
_CACHE_MISSES = ("load-misses", "store-misses", "prefetch-misses")
# Ids that lie this close are looked up in a table (8 MB), which is quicker than searching.
_LARGEST_ID_TABLE = 1 << 20


@dataclass
class Event:
    """An attribute, with what other parts of the file say about it."""

    type: int
    config: int
    sample_period: int
    sample_type: int
    read_format: int
    flags: dict[str, int]
    clockid: int
    # Samples name their event by one of these: it has one for each CPU or thread.
    ids: Int64s
    stated_name: str | None = None
    tracepoint: Tracepoint | None = None

    @property
    def name(self) -> str:
        if self.stated_name:
            return self.stated_name
        if self.type == EventType.TRACEPOINT:
            return self.tracepoint.name if self.tracepoint else f"tracepoint:{self.config}"
        modifiers = _modifiers(self.flags)
        return _counter_name(self.type, self.config) + (f":{modifiers}" if modifiers else "")

    @property
    def kind(self) -> str:
        """Return its `kind` in `_sampled_events`."""
        if self.type == EventType.TRACEPOINT:
            return "tracepoint"
        is_clock = self.type == EventType.SOFTWARE and self.config < len(_CLOCKS)
        return "clock" if is_clock else "counter"

    @property
    def fixed_period(self) -> int:
        """Return the period of a sample that states none, or -1 if it varies."""
        return -1 if self.flags["freq"] else self.sample_period


def parse_event(attribute: bytes, ids: Int64s, big_endian: bool) -> Event:
    """Read an attribute of any size."""
    padded = attribute.ljust(size_of(layouts.ATTRIBUTE), b"\0")
    fields = parse(in_byte_order(layouts.ATTRIBUTE, big_endian), padded, "an attribute")
    return Event(
        fields.type,
        fields.config,
        fields.sample_period,
        fields.sample_type,
        fields.read_format,
        dict(_split_flags(fields.flags, big_endian)),
        fields.clockid,
        ids,
    )


@lru_cache(maxsize=256)
def layout_of(members: tuple[tuple[int, c.Construct], ...], bits: int, big: bool) -> c.Struct:
    """Build the layout that holds the members chosen by an event's `bits`."""
    return in_byte_order(c.Struct(*(part for bit, part in members if bits & bit == bit)), big)


def _split_flags(word: int, big_endian: bool) -> Iterable[tuple[str, int]]:
    """Big-endian compilers fill a word of bit fields from its high end."""
    used = 0
    for name, width in layouts.ATTRIBUTE_FLAGS:
        shift = 64 - used - width if big_endian else used
        yield name, word >> shift & (1 << width) - 1
        used += width


def _counter_name(kind: int, config: int) -> str:
    # The high half of a hardware event's config picks the PMU on a hybrid CPU.
    generic = config & 0xFFFFFFFF
    if kind == EventType.HARDWARE and generic < len(_HARDWARE):
        return _HARDWARE[generic]
    if kind == EventType.SOFTWARE and config < len(_SOFTWARE):
        return _SOFTWARE[config]
    cache, operation, missed, _ = generic.to_bytes(4, "little")
    if kind == EventType.CACHE and cache < len(_CACHES) and operation < len(_CACHE_MISSES):
        return f"{_CACHES[cache]}-{(_CACHE_MISSES if missed else _CACHE_ACCESSES)[operation]}"
    return f"raw {config:#x}" if kind == EventType.RAW else f"type {kind} config {config:#x}"


def _modifiers(flags: dict[str, int]) -> str:
    def counted(**letters: str) -> str:
        return "".join(letter for mode, letter in letters.items() if not flags[f"exclude_{mode}"])

    levels = counted(kernel="k", user="u", hv="h")
    modifiers = ("" if levels == "kuh" else levels) + "p" * flags["precise_ip"]
    if flags["exclude_host"] or flags["exclude_guest"] == bool(modifiers):
        modifiers += counted(host="H", guest="G")
    return modifiers


class LayoutPerEvent:
    """One layout for each event. With `from_end`, records are located by where the layout ends."""

    def __init__(self, each: Sequence[c.Struct], from_end: bool = False) -> None:
        self.sizes = np.array([size_of(layout) for layout in each], np.int64)
        self._each = [fields_of(layout) for layout in each]
        self._origins = -self.sizes if from_end else np.zeros_like(self.sizes)

    def has(self, name: str) -> Array:
        """Tell for each event whether it has a field."""
        return np.array([name in fields for fields in self._each], np.bool_)

    def read(self, name: str, data: Array, at: Int64s, events: Callable[[], Array]) -> Array:
        """Read a field, with all bits set (-1) where an event lacks it.

        `events` gives each record's event. It is called only if events differ about the field.
        """
        return self.read_all([name], data, at, events)[name]

    def read_all(
        self, names: Sequence[str], data: Array, at: Int64s, events: Callable[[], Array]
    ) -> dict[str, Array]:
        """Like `read`. The fields that lie alike in all events take one pass between them."""
        columns, alike = {}, {}
        for name in names:
            present = self.has(name)
            if not present.any():
                columns[name] = np.full(len(at), -1, np.int64)
                continue
            field = replace(self._each[int(present.argmax())][name], offset=0)
            places = self._origins + np.array([each.get(name, field).offset for each in self._each])
            if present.all() and (places == places[0]).all():
                alike[name] = replace(field, offset=int(places[0]))
                continue
            columns[name] = values = gather_field(data, at + places.take(events()), field)
            if not present.all():
                values[~present.take(events())] = ~values.dtype.type(0)
        found = gather_fields(data, at, list(alike.values()))
        return columns | dict(zip(alike, found, strict=True))

    def read_ids(self, data: Array, at: Int64s) -> Array:
        """Read event ids. All events keep theirs in one place, or none could be told apart."""
        name = "identifier" if "identifier" in self._each[0] else "id"
        if name not in self._each[0]:
            return np.zeros(len(at), np.int64)
        return gather_field(data, at + self._origins[0], self._each[0][name])


class EventSet:
    """A file's events, with the layouts that each gives to samples and to other records."""

    def __init__(self, events: Sequence[Event], big_endian: bool) -> None:
        self.events = list(events)
        self.heads = LayoutPerEvent(
            [layout_of(layouts.SAMPLE_MEMBERS, event.sample_type, big_endian) for event in events]
        )
        trailed = [event.sample_type * event.flags["sample_id_all"] for event in events]
        self.trailers = LayoutPerEvent(
            [layout_of(layouts.TRAILER_MEMBERS, bits, big_endian) for bits in trailed], True
        )
        tailed = [0 if e.sample_type & SAMPLE_AUX else e.sample_type for e in events]
        self.tails = LayoutPerEvent(
            [layout_of(layouts.TAIL_MEMBERS, bits, big_endian) for bits in tailed], True
        )
        self.timed = bool(self.heads.has("time").any())
        ids = np.concatenate([event.ids for event in events])
        owners = np.repeat(np.arange(len(events)), [len(event.ids) for event in events])
        self._ids, first = np.unique(ids, return_index=True)
        self._owners = owners[first]

    def with_ids(self, ids: Int64s) -> Int64s:
        """Return the index of each id's event, or -1. Records that perf made up have id 0."""
        if len(self.events) == 1 or not len(self._ids):
            return np.zeros(len(ids), np.int64)
        lowest, highest = (int(ids.min()), int(ids.max())) if len(ids) else (0, 0)
        if highest - lowest < min(len(ids), _LARGEST_ID_TABLE):
            return self._search(lowest + np.arange(highest - lowest + 1)).take(ids - lowest)
        return self._search(ids)

    def sampling(self, bit: int) -> Array:
        """Tell for each event whether its `sample_type` has a bit."""
        return np.array([bool(event.sample_type & bit) for event in self.events])

    def common(self, name: str, chunk: Chunk) -> Int64s:
        """Read a field that samples have at their head and other records in their trailer."""
        # Nearly all records are samples, so it is quickest to read all as such and then correct.
        values = EventFields(self, chunk)[name].astype(np.int64, copy=False)
        others = np.flatnonzero(~chunk.is_a(Record.SAMPLE))
        values[others] = -1
        trailed = others[chunk.types[others] < KERNEL_RECORDS.stop]
        if len(trailed):
            values[trailed] = EventFields(self, chunk.take(trailed), trailer=True)[name]
        return values

    def _search(self, ids: Int64s) -> Int64s:
        found = np.minimum(np.searchsorted(self._ids, ids), len(self._ids) - 1)
        return np.where(self._ids[found] == ids, self._owners[found], np.where(ids == 0, 0, -1))


class EventFields:
    """The heads of some samples, or the trailers of other records. Index it by field name."""

    def __init__(self, event_set: EventSet, chunk: Chunk, trailer: bool = False) -> None:
        self._event_set = event_set
        self._data = chunk.data
        self._layouts = event_set.trailers if trailer else event_set.heads
        self._at = chunk.ends if trailer else chunk.offsets + size_of(layouts.RECORD_HEADER)

    @cached_property
    def events(self) -> Int64s:
        """Return the index of each record's event, or -1."""
        return self._event_set.with_ids(self._layouts.read_ids(self._data, self._at))

    def __getitem__(self, name: str) -> Array:
        return self._layouts.read(name, self._data, self._at, lambda: self.events)

    def columns(self, *names: str) -> dict[str, Array]:
        return self._layouts.read_all(names, self._data, self._at, lambda: self.events)
