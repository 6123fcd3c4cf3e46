"""Sample records as columns, with the counter totals of a sampled group (`-e '{a,b}:S'`)."""

from dataclasses import dataclass, replace
from functools import cached_property

import construct as c
import numpy as np

from tracekit.columns._groups import order_by
from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.intervals import History
from tracekit.columns.rows import NO_ROWS, Fields, lookup, spread, take
from tracekit.formats.binary.interning import Interner, intern_rows
from tracekit.formats.binary.layout import size_of
from tracekit.formats.linux.layouts import COMMON_FIELDS
from tracekit.formats.linux.recording import MAX_CPUS
from tracekit.formats.perf import constants, layouts
from tracekit.formats.perf.events import Event, EventFields, EventSet, LayoutPerEvent, layout_of
from tracekit.formats.perf.framing import Chunk, bounded
from tracekit.formats.perf.ordering import Window

ENTRY_SIZE = size_of(layouts.CALLCHAIN_ENTRY)
_NOTHING = c.Struct()


class DeferredChains:
    """The user parts of call chains, which Linux 6.19 and later can log on return to user space.

    The first pass adds them all. Each distinct chain is held once.
    """

    def __init__(self) -> None:
        self._chains = Interner()
        self._parts: list[tuple[Array, Array]] = []

    def add(self, chunk: Chunk) -> None:
        chunk = chunk.take(chunk.is_a(constants.Record.CALLCHAIN_DEFERRED))
        if len(chunk):
            fields = chunk.read(layouts.CALLCHAIN_DEFERRED)
            starts = chunk.offsets + size_of(layouts.CALLCHAIN_DEFERRED)
            depths = np.minimum(bounded(fields["count"]), (chunk.ends - starts) // ENTRY_SIZE)
            chains = self._chains.intern(chunk.data, starts, depths * ENTRY_SIZE)
            self._parts.append((fields["cookie"], chains))

    def named_by(self, cookies: Array) -> Array:
        """Return each cookie's chain, or -1."""
        return self._by_cookie.at(cookies, np.zeros(len(cookies), np.int64))

    def entries(self, chains: Array, like: Chunk) -> tuple[Int64s, Array]:
        """Return the entries of some chains of the file `like` is from, and whose each one is."""
        data, bounds = self._stored
        depths = lookup(np.diff(bounds) // ENTRY_SIZE, chains).clip(0)
        places = spread(bounds[chains], depths, ENTRY_SIZE)
        entries = replace(like, data=data).read(layouts.CALLCHAIN_ENTRY, places)["address"]
        return np.repeat(np.arange(len(chains)), depths), entries

    @cached_property
    def _stored(self) -> tuple[Array, Int64s]:
        return self._chains.keys()

    @cached_property
    def _by_cookie(self) -> History:
        cookies, chains = map(np.concatenate, zip((NO_ROWS, NO_ROWS), *self._parts, strict=True))
        return History(cookies, np.zeros(len(cookies), np.int64), chains)


class CounterLayouts:
    """A group has a heading and then a counter for each member. A lone event has one counter."""

    def __init__(self, events: EventSet, big_endian: bool) -> None:
        headings, counters = zip(*(_layouts(e, big_endian) for e in events.events), strict=True)
        self.headings, self.counters = LayoutPerEvent(headings), LayoutPerEvent(counters)

    def locate(self, data: Array, at: Int64s, event: Array) -> tuple[Int64s, Int64s, Int64s]:
        """Return where each sample's counters start, how many there are, and where they end."""
        sizes = self.counters.sizes[event]
        stated = bounded(self.headings.read("count", data, at, lambda: event))
        counts = np.where(self.headings.has("count")[event], stated, sizes > 0)
        starts = at + self.headings.sizes[event]
        return starts, counts, starts + counts * sizes


def _layouts(event: Event, big_endian: bool) -> tuple[c.Struct, c.Struct]:
    if not event.sample_type & constants.SAMPLE_READ:
        return _NOTHING, _NOTHING
    if not event.read_format & constants.READ_GROUP:
        return _NOTHING, layout_of(layouts.COUNTER_MEMBERS, event.read_format, big_endian)
    return (
        layout_of(layouts.GROUP_MEMBERS, event.read_format, big_endian),
        layout_of(layouts.GROUP_COUNTER_MEMBERS, event.read_format, big_endian),
    )


class CounterTotals:
    """Remembers each counter's last total. Give it samples in time order."""

    def __init__(self, events: EventSet, counter_layouts: CounterLayouts) -> None:
        self._events = events
        self._layouts = counter_layouts.counters
        self._counters = Interner()
        self._totals = np.zeros(0, np.int64)

    def split(self, data: Array, samples: Fields) -> Fields:
        """Give each counter that rose a row, with the rise as its period. Other samples stay."""
        counts = np.maximum(samples["counters"], 1)
        rows = take(samples, np.repeat(np.arange(len(counts)), counts))
        read = np.flatnonzero(rows["counters"])
        leader = rows["event"][read]
        member = spread(np.zeros_like(counts), counts)[read]
        at = rows["counters_at"][read] + member * self._layouts.sizes[leader]
        ids = self._layouts.read("id", data, at, lambda: leader)
        # Without ids, the members follow their leader in the list of events.
        event = np.where(ids < 0, leader + member, self._events.with_ids(ids))
        # An inherited counter has a total for each thread.
        inherited = np.array([each.flags["inherit"] for each in self._events.events])
        thread = rows["tid"][read] * inherited[leader]
        counters = intern_rows(self._counters, ids, event, thread)
        rises = self._rises(counters, self._layouts.read("value", data, at, lambda: leader))
        rows["event"][read], rows["period"][read] = event, rises
        keep = np.ones(len(rows["event"]), np.bool_)
        keep[read] = (rises != 0) & (event >= 0) & (event < len(inherited))
        return take(rows, keep)

    def _rises(self, counters: Array, totals: Int64s) -> Int64s:
        self._totals = np.pad(self._totals, (0, len(self._counters) - len(self._totals)))
        order = order_by(counters)
        counters, totals = counters[order], totals[order]
        is_first = np.diff(counters, prepend=-1) != 0
        is_last = np.roll(is_first, -1)
        rises = np.empty_like(totals)
        rises[order] = totals - np.where(is_first, self._totals[counters], np.roll(totals, 1))
        self._totals[counters[is_last]] = totals[is_last]
        return rises


@dataclass(frozen=True)
class Samples:
    """The sound samples of a window, in order. A number that was not recorded is -1.

    `rows` has event, time, sort_time, mode, ip, pid, tid, cpu, cgroup and period. It also places
    the parts of variable size in `chunk.data`: counters_at and counters, chain_at and chain_length,
    raw_at and raw_size. A tracepoint's hit has host_tid, its thread outside any PID namespace.
    """

    chunk: Chunk
    rows: Fields
    # The numbers of the records that were left out.
    malformed: Int64s

    def __len__(self) -> int:
        return len(self.rows["event"])


def decode_samples(window: Window, events: EventSet, counters: CounterLayouts) -> Samples:
    window = window.take(window.chunk.is_a(constants.Record.SAMPLE))
    chunk = window.chunk
    head = EventFields(events, chunk)
    rows = head.columns("ip", "pid", "tid", "cpu", "period")
    rows["event"] = head.events
    rows["ip"] = rows["ip"].view(np.uint64)
    rows["mode"] = (chunk.read(layouts.RECORD_HEADER)["misc"] & constants.MISC_MODE).astype(np.int8)
    rows["cgroup"] = events.tails.read("cgroup", chunk.data, chunk.ends, lambda: head.events)
    rows["sort_time"] = window.times
    rows["time"] = window.times if events.timed else np.full(len(chunk), -1)
    if not (stated := events.heads.has("period")).all():
        fixed = np.array([event.fixed_period for event in events.events])
        rows["period"] = np.where(stated[head.events], rows["period"], fixed[head.events])

    ends = _locate_parts(chunk, rows, events, counters)
    host_tids = chunk.read(COMMON_FIELDS, rows["raw_at"])["tid"]
    rows["host_tid"] = np.where(rows["raw_size"] >= size_of(COMMON_FIELDS), host_tids, -1)
    sound = (ends <= chunk.ends) & (head.events >= 0) & (rows["cpu"] < MAX_CPUS)
    return Samples(chunk, rows if sound.all() else take(rows, sound), window.numbers[~sound])


def _locate_parts(chunk: Chunk, rows: Fields, events: EventSet, counters: CounterLayouts) -> Int64s:
    """Step over the parts of variable size, and return where the last one ends."""
    event = rows["event"]
    at: Int64s = chunk.offsets + (size_of(layouts.RECORD_HEADER) + events.heads.sizes).take(event)
    if events.sampling(constants.SAMPLE_READ).any():
        rows["counters_at"], rows["counters"], at = counters.locate(chunk.data, at, event)
    present = events.sampling(constants.SAMPLE_CALLCHAIN).take(event)
    rows["chain_length"] = bounded(chunk.read(layouts.CALLCHAIN, at)["count"]) * present
    rows["chain_at"] = at + size_of(layouts.CALLCHAIN) * present
    at = rows["chain_at"] + rows["chain_length"] * ENTRY_SIZE

    present = events.sampling(constants.SAMPLE_RAW).take(event)
    rows["raw_size"] = bounded(chunk.read(layouts.RAW_DATA, at)["size"]) * present
    rows["raw_at"] = at + size_of(layouts.RAW_DATA) * present
    ends: Int64s = rows["raw_at"] + rows["raw_size"]
    return ends
