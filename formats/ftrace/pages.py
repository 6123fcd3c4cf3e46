"""The pages of a trace.dat, read in time order and in bounded memory.

A first pass notes the time range of each page. The time axis is then cut into windows of about
equal size, and each window is loaded alone from the pages that overlap it, on any thread.
"""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import BinaryIO

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import rows_by_key
from tracekit.columns.rows import NEVER, Fields, changes, in_time_order, join, take
from tracekit.formats.binary.chunks import CHUNK_BYTES, ByteFile
from tracekit.formats.binary.layout import Field, fields_of, in_byte_order, size_of
from tracekit.formats.binary.records import MalformedError, Records, gather_field
from tracekit.formats.ftrace import layouts, problems
from tracekit.formats.ftrace._ring import Walker
from tracekit.formats.ftrace.clock import Corrections
from tracekit.formats.ftrace.header import Header, Stream
from tracekit.formats.linux.layouts import COMMON_FIELDS

# Large enough to hide Python's cost per window; each decoding thread holds one.
WINDOW_BYTES = 8 << 20

# The parts of a page's `commit`. The number of lost events follows the page's last, if it fits.
_USED_MASK = (1 << 27) - 1
_LOST_BEFORE, _LOST_COUNTED = 1 << 31, 1 << 30


def unpack(file: ByteFile, header: Header, stream: Stream, out: BinaryIO) -> Stream:
    """Append a stream's pages to `out`, and return where they lie there.

    What cannot be unpacked leaves a page of all ones, which is found damaged in its turn.
    """
    start, damaged = out.tell(), b"\xff" * stream.page_size
    at = stream.offset + size_of(layouts.CHUNK_COUNT)
    # The stream's size leaves out the count of its chunks.
    end, most = at + stream.size, problems.MAX_EXPANSION * file.size
    try:
        while at < end - size_of(layouts.CHUNK) and out.tell() <= most:
            chunk = header.read(layouts.CHUNK, at, "a chunk")
            at += size_of(layouts.CHUNK)
            if not 0 < chunk.packed_size <= end - at:
                raise MalformedError("a chunk is malformed", at)
            try:
                pages = header.unpack(file.read(at, chunk.packed_size), chunk.size, at)
            except MalformedError:
                pages = damaged
            out.write(pages + bytes(-len(pages) % stream.page_size))
            at += chunk.packed_size
    except MalformedError:
        out.write(damaged)
    if out.tell() > most:
        raise MalformedError(f"it passes the expansion limit of {problems.MAX_EXPANSION} times", at)
    return replace(stream, offset=start, size=out.tell() - start)


@dataclass(frozen=True)
class Window:
    """Events in time order. `rows` has stream, time, type, flags, tid, raw_at and raw_size."""

    data: Array
    rows: Fields


class Pages:
    """Reads the pages of `streams`. Compressed ones lie in `unpacked`, and the others in `file`.

    Pages are rows of stream, offset and size. Any thread may call any method.
    """

    def __init__(
        self, header: Header, streams: Sequence[Stream], file: ByteFile, unpacked: ByteFile
    ) -> None:
        self.streams, self.corrections = streams, Corrections(header)
        self._files = [unpacked if stream.compressed else file for stream in streams]
        big_endian = header.big_endian
        self._layout = in_byte_order(layouts.PAGE_HEADERS[header.long_size], big_endian)
        self._common = in_byte_order(COMMON_FIELDS, big_endian)
        bits, swapped = (
            fields_of(layouts.EVENT_HEADERS[big_endian]),
            big_endian != (sys.byteorder == "big"),
        )
        self._walker = Walker(
            size_of(self._layout), bits["kind"].shift, bits["delta"].shift, swapped
        )

    def is_cut(self, number: int) -> bool:
        stream = self.streams[number]
        return stream.offset + stream.size > self._files[number].size

    def runs(self) -> Iterator[Fields]:
        """List every whole page, stream after stream, a few MB at a time."""
        for number, stream in enumerate(self.streams):
            end = min(stream.offset + stream.size, self._files[number].size) - stream.page_size + 1
            step = max(1, CHUNK_BYTES // stream.page_size) * stream.page_size
            for start in range(stream.offset, end, step):
                offsets = np.arange(start, min(start + step, end), stream.page_size)
                sizes = np.full(len(offsets), stream.page_size)
                yield {"stream": np.full(len(offsets), number), "offset": offsets, "size": sizes}

    def scan(self, run: Fields) -> tuple[Fields, Int64s]:
        """Describe some pages of one stream, and count their events by type.

        The pages gain `earliest` and `latest`, which are -1 without events; `broken`; and `lost`,
        the number of events that the kernel lost before each, or -1 if it does not say how many.
        """
        data = self._read(run)
        events, pages = self._walk(data, run, 0)
        filled, counts = pages["count"] > 0, pages.pop("count")
        firsts = (np.cumsum(counts) - counts)[filled]
        for name, extreme in (("earliest", np.minimum), ("latest", np.maximum)):
            pages[name] = np.full(len(counts), -1)
            pages[name][filled] = extreme.reduceat(events["time"], firsts)
        types = Records(self._common, data, events["raw_at"])["type"]
        return run | pages, np.bincount(types)

    def load(self, pages: Fields, start: int, end: int) -> Window:
        """Return the events of scanned `pages` from `start` up to `end`. Ties go by stream."""
        pages = take(pages, (pages["earliest"] < end) & (pages["latest"] >= start))
        data, parts, base = self._read(pages), [], 0
        for stream, rows in rows_by_key(pages["stream"]):
            own = take(pages, rows)
            events, _ = self._walk(data, own, base)
            parts.append(events | {"stream": np.full(len(events["time"]), stream, np.int32)})
            base += int(own["size"].sum())
        events = join(parts)
        inside = np.flatnonzero((events["time"] >= start) & (events["time"] < end))
        events = take(events, inside[in_time_order(events["time"][inside])])
        common = Records(self._common, data, events["raw_at"])
        return Window(data, events | {name: common[name] for name in ("type", "flags", "tid")})

    def _read(self, pages: Fields) -> Array:
        """Read pages end to end, neighbours in one go. What a shrunken file lacks is zeros."""
        streams, offsets, sizes = pages["stream"], pages["offset"], pages["size"]
        places = np.cumsum(sizes) - sizes
        firsts = np.flatnonzero(changes(streams) | changes(offsets - places))
        data = np.empty(sizes.sum(), np.uint8)
        for page, part in zip(firsts, np.split(data, places[firsts[1:]]), strict=True):
            part[self._files[streams[page]].read_into(int(offsets[page]), part) :] = 0
        return data

    def _walk(self, data: Array, pages: Fields, base: int) -> tuple[Fields, Fields]:
        """Find the events in pages of one stream, which lie in `data` from `base` on."""
        stream = self.streams[pages["stream"][0]]
        starts = base + np.arange(len(pages["size"])) * stream.page_size
        headers, header_size = Records(self._layout, data, starts), size_of(self._layout)
        commits = headers["commit"].astype(np.int64)
        used = commits & _USED_MASK
        sound = used <= stream.page_size - header_size
        used *= sound
        at, sizes, times, counts, broken = self._walker.walk(data, starts, used, headers["time"])
        long = Field(header_size, fields_of(self._layout)["commit"].dtype)
        stated = gather_field(data, starts + used, long).astype(np.int64)
        lost = np.where((commits & _LOST_COUNTED != 0) & (stated > 0), stated, -1)
        return (
            {"time": self.corrections.apply(times, stream.cpu), "raw_at": at, "raw_size": sizes},
            {
                "count": counts,
                "broken": broken | ~sound,
                "lost": np.where(sound & (commits & _LOST_BEFORE != 0), lost, 0),
            },
        )


def windows(pages: Fields) -> list[tuple[int, int]]:
    """Cut the time axis of scanned pages. Each window begins with a page's earliest event."""
    pages = take(pages, pages["earliest"] >= 0)
    order = np.argsort(pages["earliest"], kind="stable")
    filled = np.cumsum(pages["size"][order]) // WINDOW_BYTES
    starts = np.unique(pages["earliest"][order[changes(filled)]])
    return list(pairwise([*starts.tolist(), NEVER]))
