"""Reading records in time order, in bounded memory, whatever their order in the file.

A first pass notes the time range of each small block of records. The time axis is then cut into
windows of about equal size, and each window is loaded alone from the blocks that overlap it. So
windows can be decoded in parallel, and nothing relies on FINISHED_ROUND records.

Records are ordered by time, then by their number in the file, so any run of equal times can be cut.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.budget import chunk_bytes
from tracekit.columns.groups import rows_by_key
from tracekit.columns.rows import Fields, join, spread, take
from tracekit.formats.perf.constants import Record
from tracekit.formats.perf.events import EventSet
from tracekit.formats.perf.framing import Chunk, Segment, framer

# A block ends at either size: its row in the index costs about 0.3% of the records' bytes.
BLOCK_RECORDS = 256
BLOCK_BYTES = 64 << 10
# Large enough to hide Python's cost per window; each decoding thread holds one.
WINDOW_BYTES = 10 << 20
# The records that are read in time order. The first pass deals with all others.
ORDERED_RECORDS = (Record.SAMPLE, Record.SWITCH, Record.SWITCH_CPU_WIDE, Record.EXIT)

_LAST = int(np.iinfo(np.int64).max)
Bound = tuple[int, int]


@dataclass(frozen=True)
class Window:
    """Records with their sort times and their numbers in the file."""

    chunk: Chunk
    times: Int64s
    numbers: Int64s

    def take(self, rows: Array) -> "Window":
        if rows.dtype == np.bool_:
            return self if rows.all() else self.take(np.flatnonzero(rows))
        return Window(self.chunk.take(rows), self.times.take(rows), self.numbers.take(rows))


def sort_times(events: EventSet, chunk: Chunk, numbers: Int64s) -> Int64s:
    """Return each record's time, or -1. In a file without times, its number stands in."""
    return events.common("time", chunk) if events.timed else numbers


class BlockIndex:
    """Where the `ORDERED_RECORDS` of each time lie."""

    def __init__(self, big_endian: bool) -> None:
        self._big_endian = big_endian
        self._segments: list[Segment] = []
        self._parts: list[Fields] = []

    def add(self, segment: Segment, position: int, records: Window, usable: Mask) -> None:
        """Index a chunk that lies at `position`. Blocks leave out the records not `usable`."""
        if not self._segments or self._segments[-1] is not segment:
            self._segments.append(segment)
        records = records.take(usable)
        chunk, times, ends = records.chunk, records.times, records.chunk.ends
        ordered = chunk.is_a(*ORDERED_RECORDS)
        if not ordered.any():
            return
        begins = np.zeros(len(chunk), np.bool_)
        begins[1:] = chunk.offsets[1:] != ends[:-1]
        begins[::BLOCK_RECORDS] = True
        begins[np.searchsorted(chunk.offsets, range(0, chunk.offsets[-1], BLOCK_BYTES))] = True
        first = np.flatnonzero(begins)
        counts = np.diff(first, append=len(chunk))
        earliest = np.minimum.reduceat(np.where(ordered, times, _LAST), first)
        blocks = {
            "segment": np.full(len(first), len(self._segments) - 1),
            "start": position + chunk.offsets[first],
            "size": ends[first + counts - 1] - chunk.offsets[first],
            "number": records.numbers[first],
            "count": counts,
            "earliest": earliest,
            "latest": np.maximum.reduceat(np.where(ordered, times, -1), first),
            "typical": np.where(ordered[first], times[first], earliest),
        }
        self._parts.append(take(blocks, earliest != _LAST))

    def windows(self) -> list[tuple[Bound, Bound]]:
        """Cut the time axis. One record of each block is a fair sample of all times."""
        if not self._parts:
            return []
        blocks = self._blocks()
        order = np.argsort(blocks["typical"], kind="stable")
        filled = np.cumsum(blocks["size"][order]) // self._window_bytes()
        cuts = order[1:][filled[1:] != filled[:-1]]
        bounds = zip(blocks["typical"][cuts].tolist(), blocks["number"][cuts].tolist(), strict=True)
        return list(pairwise([(-_LAST, 0), *bounds, (_LAST, 0)]))

    def load(self, events: EventSet, start: Bound, end: Bound) -> Window:
        """Return the records from `start` up to `end`, sorted. Any thread may call this."""
        blocks = self._blocks()
        overlaps = _is_before(blocks["earliest"], blocks["number"], end)
        overlaps &= ~_is_before(blocks["latest"], blocks["number"] + blocks["count"] - 1, start)
        groups = _groups(take(blocks, overlaps), 3 * self._window_bytes())
        parts = (_between(self._read(events, group), start, end) for group in groups)
        window = next(parts) if len(groups) == 1 else self._pack(parts)
        if (window.times[1:] >= window.times[:-1]).all():
            return window
        return window.take(np.argsort(window.times, kind="stable"))

    def in_file_order(self, events: EventSet) -> Iterator[Window]:
        for group in _groups(self._blocks(), WINDOW_BYTES) if self._parts else ():
            yield self._read(events, group)

    def locate(self, number: int) -> tuple[str, int]:
        """Return the file and offset of a record."""
        blocks = self._blocks()
        block = take(blocks, np.searchsorted(blocks["number"], [number], "right") - 1)
        within = self._frame(self._bytes(block)).offsets[number - block["number"][0]]
        return self._segments[block["segment"][0]].name, int(block["start"][0] + within)

    def _window_bytes(self) -> int:
        return chunk_bytes(WINDOW_BYTES, sum(each.end - each.start for each in self._segments))

    def _blocks(self) -> Fields:
        if len(self._parts) > 1:
            self._parts = [join(self._parts)]
        return self._parts[0]

    def _bytes(self, blocks: Fields) -> Array:
        """Read blocks end to end, neighbours in one go. Stop short if the file has shrunk."""
        starts, sizes, segments = blocks["start"], blocks["size"], blocks["segment"]
        begins = np.ones(len(starts), np.bool_)
        begins[1:] = (starts[1:] != (starts + sizes)[:-1]) | (segments[1:] != segments[:-1])
        data = np.empty(sizes.sum(), np.uint8)
        places = [*(np.cumsum(sizes) - sizes)[begins].tolist(), len(data)]
        for block, (at, end) in zip(np.flatnonzero(begins), pairwise(places), strict=True):
            got = self._segments[segments[block]].file.read_into(int(starts[block]), data[at:end])
            if at + got < end:
                return data[: at + got]
        return data

    def _frame(self, data: Array) -> Chunk:
        offsets, _, _ = framer(self._big_endian).frame(data, 0)
        return Chunk.at(data, offsets, self._big_endian)

    def _read(self, events: EventSet, blocks: Fields) -> Window:
        chunk = self._frame(self._bytes(blocks))
        numbers = spread(blocks["number"], blocks["count"])[: len(chunk)]
        return Window(chunk, sort_times(events, chunk, numbers), numbers)

    def _pack(self, parts: Iterator[Window]) -> Window:
        """Join windows, keeping only the bytes of their own records."""
        packed = []
        for part in parts:
            edges = np.zeros(len(part.chunk.data) + 1, np.int8)
            edges[part.chunk.offsets] = 1
            edges[part.chunk.ends] -= 1
            data = part.chunk.data[np.cumsum(edges[:-1], dtype=np.int8).view(np.bool_)]
            packed.append({"data": data, "times": part.times, "numbers": part.numbers})
        whole = join(packed)
        return Window(self._frame(whole["data"]), whole["times"], whole["numbers"])


def _groups(blocks: Fields, size: int) -> list[Fields]:
    filled = np.cumsum(blocks["size"]) // size
    return [take(blocks, rows) for _, rows in rows_by_key(filled)] or [blocks]


def _is_before(times: Int64s, numbers: Int64s, bound: Bound) -> Mask:
    before: Mask = (times < bound[0]) | ((times == bound[0]) & (numbers < bound[1]))
    return before


def _between(window: Window, start: Bound, end: Bound) -> Window:
    inside = window.chunk.is_a(*ORDERED_RECORDS) & _is_before(window.times, window.numbers, end)
    return window.take(inside & ~_is_before(window.times, window.numbers, start))
