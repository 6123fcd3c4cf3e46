"""The events that a file was set to record, and what perf calls them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import construct as c

from tracekit.columns.arrow import Int64s
from tracekit.formats.binary.layout import in_byte_order, size_of
from tracekit.formats.binary.records import parse
from tracekit.formats.linux.event_formats import Tracepoint
from tracekit.formats.perf import layouts
from tracekit.formats.perf.constants import EventType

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
