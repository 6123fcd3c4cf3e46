"""Cutting a stretch of a file into records, around payloads and damage."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import construct as c
import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.formats.binary.chunks import CHUNK_BYTES, ByteFile
from tracekit.formats.binary.layout import in_byte_order, offset_of, size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.perf import constants, layouts, limits, problems
from tracekit.formats.perf._framing import Framer, Role
from tracekit.formats.perf.constants import Record
from tracekit.model.diagnostics import Problem

LONGEST_RECORD = 0xFFFF
# After damage, reading resumes where this many records of known types follow one another.
_CONVINCING_RUN = 8
_SEARCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Segment:
    """A stretch of records. `end` is where it should end: a cut file ends sooner."""

    file: ByteFile
    name: str
    start: int
    end: int


class Flaw(NamedTuple):
    """A place where a segment holds no whole record, with the count to report for it."""

    problem: Problem
    amount: int
    offset: int


@dataclass(frozen=True)
class Chunk:
    """Some records, each of which lies wholly in `data`."""

    data: Array
    offsets: Int64s
    types: Array
    sizes: Array
    big_endian: bool

    @classmethod
    def at(cls, data: Array, offsets: Int64s, big_endian: bool) -> "Chunk":
        headers = Records(in_byte_order(layouts.RECORD_HEADER, big_endian), data, offsets)
        types, sizes = headers.columns("type", "size")
        return cls(data, offsets, types, sizes, big_endian)

    def __len__(self) -> int:
        return len(self.offsets)

    @property
    def ends(self) -> Int64s:
        return self.offsets + self.sizes

    def take(self, rows: Array) -> "Chunk":
        """Pick records by index or by mask."""
        if rows.dtype == np.bool_:
            return self if rows.all() else self.take(np.flatnonzero(rows))
        columns = self.offsets.take(rows), self.types.take(rows), self.sizes.take(rows)
        return Chunk(self.data, *columns, self.big_endian)

    def is_a(self, *kinds: int) -> Mask:
        found: Mask = self.types == int(kinds[0])
        for kind in kinds[1:]:
            found |= self.types == int(kind)
        return found

    def read(self, layout: c.Struct, offsets: Int64s | None = None) -> Records:
        """View the records, or other places in the data, through a little-endian layout."""
        ordered = in_byte_order(layout, self.big_endian)
        return Records(ordered, self.data, self.offsets if offsets is None else offsets)


@cache
def framer(big_endian: bool) -> Framer:
    roles = np.full(constants.SIMPLEPERF_RECORDS.stop, Role.IMPOSSIBLE, np.uint8)
    roles[constants.POSSIBLE_RECORDS] = Role.UNKNOWN
    roles[[*constants.KERNEL_RECORDS, *constants.TOOL_RECORDS]] = Role.ORDINARY
    roles[[Record.TRACING_DATA, Record.AUXTRACE, *constants.SIMPLEPERF_RECORDS]] = Role.HAS_PAYLOAD
    header = layouts.RECORD_HEADER
    places = size_of(header), offset_of(header, "type"), offset_of(header, "size")
    return Framer(roles, *places, big_endian != (sys.byteorder == "big"))


def bounded(counts: Array) -> Int64s:
    """Keep a damaged count from overflowing. It still will not fit its record."""
    limited: Int64s = np.minimum(counts, LONGEST_RECORD).astype(np.int64)
    return limited


def payload_sizes(chunk: Chunk) -> Array:
    """Return how many bytes follow each record without being counted in its size."""
    sizes = np.zeros(len(chunk), np.uint64)
    # Old simpleperf files have TRACING_DATA records that hold their payload themselves.
    bare = chunk.is_a(Record.TRACING_DATA) & (chunk.sizes <= 2 * size_of(layouts.RECORD_HEADER))
    sizes[bare] = chunk.take(bare).read(layouts.TRACING_DATA_RECORD)["payload_size"]
    aux = chunk.is_a(Record.AUXTRACE)
    sizes[aux] = chunk.take(aux).read(layouts.AUXTRACE)["payload_size"]
    # simpleperf's own records keep the high half of their size in `misc`.
    own = chunk.types >= constants.SIMPLEPERF_RECORDS.start
    sizes[own] = chunk.take(own).read(layouts.RECORD_HEADER)["misc"].astype(np.uint64) << 16
    return sizes


def read_chunks(segment: Segment, big_endian: bool) -> Iterator[tuple[int, Chunk] | Flaw]:
    """Yield every whole record, in chunks that come with the file offset of their data."""
    position, end = segment.start, min(segment.end, segment.file.size)
    damaged_places = 0
    while position < end:
        data = segment.file.chunk(position, min(max(CHUNK_BYTES, LONGEST_RECORD), end - position))
        offsets, used, damaged = _frame(data, big_endian)
        if len(offsets):
            yield position, Chunk.at(data, offsets, big_endian)
        position += used
        if damaged or not used:
            damaged_places += 1
            resumed = end
            if damaged_places <= limits.MAX_DAMAGED_PLACES:
                resumed = _next_record(segment.file, position + 1, end, framer(big_endian))
            if resumed == end and not damaged:
                break
            yield Flaw(problems.DAMAGED, resumed - position, position)
            position = resumed
    if position != segment.end:
        yield Flaw(problems.CUT_SHORT, 1, min(position, end))


def _frame(data: Array, big_endian: bool) -> tuple[Int64s, int, bool]:
    """Return the records' offsets, where the next should start, and whether damage is there."""
    parts, at = [], 0
    while True:
        offsets, at, role = framer(big_endian).frame(data, at)
        parts.append(offsets.copy())
        if role == Role.HAS_PAYLOAD:
            at += int(payload_sizes(Chunk.at(data, offsets[-1:], big_endian))[0])
        if role != Role.HAS_PAYLOAD or at >= len(data):
            return np.concatenate(parts), at, role == Role.IMPOSSIBLE


def _next_record(file: ByteFile, start: int, end: int, kernel: Framer) -> int:
    for at in range(start, end, _SEARCH_BYTES):
        data = file.chunk(at, min(_SEARCH_BYTES + _CONVINCING_RUN * LONGEST_RECORD, end - at))
        found = kernel.resynchronise(data, _SEARCH_BYTES, _CONVINCING_RUN, at + len(data) == end)
        if found >= 0:
            return at + found
    return end
