"""What a file says about its recording, whether in sections or, in pipe mode, in records."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import construct as c
import numpy as np

from tracekit.columns.arrow import Int64s
from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.binary.layout import fields_of, in_byte_order, size_of
from tracekit.formats.binary.records import MalformedError, parse
from tracekit.formats.linux.event_formats import Tracepoint, parse_formats
from tracekit.formats.linux.layouts import MAGIC, TRACING_DATA
from tracekit.formats.linux.recording import MAX_TIME
from tracekit.formats.perf import BIG_ENDIAN_MAGICS, layouts, limits, problems, simpleperf
from tracekit.formats.perf.constants import (
    MISC_BUILD_ID_SIZE,
    UPDATE_NAME,
    EventType,
    Feature,
    Record,
)
from tracekit.formats.perf.events import Event, parse_event
from tracekit.formats.perf.framing import Segment
from tracekit.model.clocks import WALL_CLOCK, ClockKind, StatedClock
from tracekit.model.reading import Sink

# The kernel refuses an attribute that is larger than a page.
_LONGEST_ATTRIBUTE = 4096
METADATA_RECORDS = (
    Record.ATTR,
    Record.TRACING_DATA,
    Record.BUILD_ID,
    Record.EVENT_UPDATE,
    Record.TIME_CONV,
    Record.FEATURE,
    Record.SIMPLEPERF_TRACING_DATA,
)
# By the number that `clock_gettime` takes.
_CLOCKS: dict[int, ClockKind] = {
    0: "wall",
    1: "monotonic",
    4: "monotonic_raw",
    7: "boottime",
    11: "tai",
}
# perf reads the wall clock in whole microseconds, and the other clock in a separate call.
_CLOCK_DATA_ERROR_NS = 10_000


class Metadata:
    """A file's events and features. A feature that cannot be read is reported and skipped."""

    def __init__(self, source: str, big_endian: bool, sink: Sink) -> None:
        self.source = source
        self.big_endian = big_endian
        self.events: list[Event] = []
        self.hostname: str | None = None
        self.arch: str | None = None
        self.build_ids: dict[str, str] = {}
        self.embedded_symbols = simpleperf.EmbeddedSymbols()
        self.clock_data: Any = None
        self.time_conv: Any = None
        self._sink = sink
        self._id_count = 0
        self._tracepoints: dict[int, Tracepoint] = {}
        self._tracepoint_names: dict[int, str] = {}
        self._names_in_order: list[str] = []
        self._names_by_id: dict[int, str] = {}

    def layout(self, little_endian: c.Construct) -> c.Construct:
        return in_byte_order(little_endian, self.big_endian)

    def parse(self, layout: c.Construct, content: bytes, what: str, offset: int = 0) -> Any:
        return parse(self.layout(layout), content, what, offset)

    @contextmanager
    def tolerating_damage(self) -> Iterator[None]:
        try:
            yield
        except MalformedError as error:
            self._sink.report(problems.BAD_METADATA, offset=error.offset, cause=error.cause)

    def check_limits(self, events: int, ids: int, offset: int) -> None:
        """Refuse the file if it cannot have this many more events and event ids."""
        for what, count, limit in (
            ("attributes", len(self.events) + events, limits.MAX_EVENTS),
            ("event ids", self._id_count + ids, limits.MAX_EVENT_IDS),
        ):
            if count > limit:
                cause = f"{count} {what} pass the limit of {limit}"
                raise InputError(self.source, cause, "the file is probably damaged", offset)

    def add_event(self, attribute: bytes, id_bytes: bytes, offset: int) -> None:
        ids = self._ids(id_bytes)
        self.check_limits(1, len(ids), offset)
        self._id_count += len(ids)
        self.events.append(parse_event(attribute, ids, self.big_endian))

    def add_feature(self, feature: int, content: bytes, offset: int) -> None:
        match feature:
            case Feature.TRACING_DATA:
                data = self.parse(TRACING_DATA, content, "the description of tracepoints", offset)
                self._tracepoints |= parse_formats(
                    data.ftrace.formats, data.systems, data.long_size
                )
            case Feature.BUILD_ID:
                self._add_build_ids(content, offset)
            case Feature.HOSTNAME:
                self.hostname = self._text(content, "the host name", offset)
            case Feature.ARCH:
                self.arch = self._text(content, "the architecture", offset)
            case Feature.EVENT_DESC:
                listed = self.parse(layouts.EVENT_DESCRIPTIONS, content, "the event list", offset)
                self._names_in_order = [decode_name(event.name) for event in listed.events]
            case Feature.SIMPLEPERF_META_INFO:
                self._tracepoint_names = simpleperf.tracepoint_names(content)
            case Feature.SIMPLEPERF_FILE | Feature.SIMPLEPERF_FILE2:
                self.embedded_symbols.add(feature, content, offset)
            case Feature.CLOCK_DATA:
                self.clock_data = self.parse(layouts.CLOCK_DATA, content, "the clock data", offset)

    def add_record(self, kind: int, record: bytes, offset: int) -> None:
        """Take one of `METADATA_RECORDS`, with its payload if it has one."""
        match kind:
            case Record.ATTR:
                self._add_attribute_record(record[size_of(layouts.RECORD_HEADER) :], offset)
            case Record.TRACING_DATA | Record.SIMPLEPERF_TRACING_DATA:
                start = max(0, record.find(MAGIC))
                self.add_feature(Feature.TRACING_DATA, record[start:], offset)
            case Record.BUILD_ID:
                self._add_build_ids(record, offset)
            case Record.EVENT_UPDATE:
                update = self.parse(layouts.EVENT_UPDATE, record, "an event update", offset)
                if update.kind == UPDATE_NAME:
                    self._names_by_id[update.id] = decode_name(update.name)
            case Record.TIME_CONV:
                self.time_conv = self.parse(layouts.TIME_CONV, record, "the TSC relation", offset)
            case Record.FEATURE:
                parsed = self.parse(layouts.FEATURE, record, "a feature record", offset)
                self.add_feature(parsed.feature, parsed.content, offset)

    def describe_events(self) -> None:
        """Give each event its name and format. Call this once all metadata has been added."""
        if len(self._names_in_order) == len(self.events):
            for event, name in zip(self.events, self._names_in_order, strict=True):
                event.stated_name = name
        for event in self.events:
            if event.type == EventType.TRACEPOINT:
                event.tracepoint = self._tracepoints.get(event.config)
                event.stated_name = event.stated_name or self._tracepoint_names.get(event.config)
            for known in self._names_by_id.keys() & event.ids.tolist():
                event.stated_name = self._names_by_id[known]

    def _ids(self, content: bytes) -> Int64s:
        stored = fields_of(self.layout(layouts.EVENT_ID))["id"].dtype
        return np.frombuffer(content, stored, len(content) // stored.itemsize).astype(np.int64)

    def _text(self, content: bytes, what: str, offset: int) -> str | None:
        if not content:
            return None
        return decode_name(self.parse(layouts.STRING, content, what, offset)) or None

    def _add_attribute_record(self, body: bytes, offset: int) -> None:
        padded = body.ljust(size_of(layouts.ATTRIBUTE), b"\0")
        size = self.parse(layouts.ATTRIBUTE, padded, "an attribute", offset).size
        size = size or layouts.SHORTEST_ATTRIBUTE
        if not layouts.SHORTEST_ATTRIBUTE <= size <= len(body):
            raise MalformedError(f"an attribute claims {size} of {len(body)} bytes", offset)
        self.add_event(body[:size], body[size:], offset)

    def _add_build_ids(self, content: bytes, offset: int) -> None:
        at, header_size = 0, size_of(layouts.RECORD_HEADER)
        while at < len(content):
            header = content[at : at + header_size]
            size = self.parse(layouts.RECORD_HEADER, header, "a build id", offset + at).size
            entry = self.parse(layouts.BUILD_ID, content[at : at + size], "a build id", offset + at)
            if entry.misc & MISC_BUILD_ID_SIZE:
                build_id = entry.build_id[: entry.build_id_size]
            else:  # Older files pad the 16 bytes of an MD5 id to the 20 of SHA-1.
                build_id = entry.build_id.removesuffix(bytes(4))
            if any(build_id):
                self.build_ids[decode_name(entry.path)] = build_id.hex()
            at += size


def stated_clock(metadata: Metadata) -> StatedClock:
    first = metadata.events[0]
    if not first.flags["use_clockid"]:
        return _with_tsc(StatedClock("perf"), metadata)
    clock = StatedClock(_CLOCKS.get(first.clockid, "perf"))
    if clock.kind == "wall":
        return WALL_CLOCK
    pair = metadata.clock_data
    if pair and 0 < pair.wall_ns < MAX_TIME and 0 <= pair.clock_ns < MAX_TIME:
        offset = pair.wall_ns - pair.clock_ns
        return replace(clock, wall_minus_raw_ns=offset, wall_error_ns=_CLOCK_DATA_ERROR_NS)
    return clock


def _with_tsc(clock: StatedClock, metadata: Metadata) -> StatedClock:
    """The TIME_CONV record describes perf's own clock only, and is all zeros if it cannot."""
    relation = metadata.time_conv
    if not relation or not relation.multiplier or relation.shift >= 64:
        return clock
    if relation.extension and (not relation.extension.has_zero or relation.extension.wraps):
        return clock
    ns_per_cycle = relation.multiplier / (1 << relation.shift)
    return replace(clock, tsc_ns_per_cycle=ns_per_cycle, raw_at_tsc_zero=relation.zero)


def read_header(file: ByteFile, source: str, sink: Sink) -> tuple[Metadata, Segment]:
    """Return what the header says, and the part of the file that holds records."""
    head = file.read(0, size_of(layouts.FILE_HEADER) + size_of(layouts.FEATURE_BITS_64))
    metadata = Metadata(source, head.startswith(BIG_ENDIAN_MAGICS), sink)
    try:
        size = metadata.parse(layouts.PIPE_HEADER, head, "the header").size
        if size == size_of(layouts.PIPE_HEADER):
            return metadata, Segment(file, source, size, file.size)
        header = metadata.parse(layouts.FILE_HEADER, head, "the header")
        _read_attributes(file, header, metadata)
    except MalformedError as error:
        advice = "copy or record the file again"
        raise InputError(source, error.cause, advice, error.offset) from error

    start, end = min(header.data_offset, file.size), header.data_offset + header.data_size
    if header.data_size == 0:
        sink.report(problems.UNFINISHED)
        end = file.size
    elif end <= file.size and size >= len(head):
        with metadata.tolerating_damage():
            _read_features(file, head[size_of(layouts.FILE_HEADER) :], end, metadata)
    return metadata, Segment(file, source, start, end)


def _read_attributes(file: ByteFile, header: Any, metadata: Metadata) -> None:
    """Each entry is an attribute, then the place of its ids."""
    size = header.attr_size - size_of(layouts.SECTION)
    if not layouts.SHORTEST_ATTRIBUTE <= size <= _LONGEST_ATTRIBUTE:
        raise MalformedError(f"the header gives attributes an impossible size of {size}", 0)
    count = header.attrs_size // header.attr_size
    metadata.check_limits(count, 0, 0)
    for index in range(count):
        offset = header.attrs_offset + index * header.attr_size
        entry = _section(file, offset, header.attr_size, "an attribute")
        place = metadata.parse(layouts.SECTION, entry[size:], "an attribute", offset)
        ids = b""
        with metadata.tolerating_damage():
            ids = _section(file, place.offset, place.size, "a list of event ids")
        metadata.add_event(entry[:size], ids, offset)


def _read_features(file: ByteFile, bitmap: bytes, table: int, metadata: Metadata) -> None:
    """A table after the records gives the place of each feature in the bitmap."""
    entry_size = size_of(layouts.SECTION)
    for index, feature in enumerate(_features(bitmap, metadata)):
        if feature in tuple(Feature):
            entry = _section(file, table + index * entry_size, entry_size, "the feature table")
            place = metadata.parse(layouts.SECTION, entry, "the feature table")
            with metadata.tolerating_damage():
                what = f"the {Feature(feature).name} section"
                content = _section(file, place.offset, place.size, what)
                metadata.add_feature(feature, content, place.offset)


def _features(bitmap: bytes, metadata: Metadata) -> list[int]:
    """The word size shows only in big-endian files: with the right one, there is a host name."""
    readings = []
    for layout, width in ((layouts.FEATURE_BITS_64, 64), (layouts.FEATURE_BITS_32, 32)):
        words = metadata.parse(layout, bitmap, "the header")
        bits = range(len(words) * width)
        readings.append([bit for bit in bits if words[bit // width] >> bit % width & 1])
    return next((found for found in readings if Feature.HOSTNAME in found), readings[0])


def _section(file: ByteFile, offset: int, size: int, what: str) -> bytes:
    if size and offset + size > file.size:
        raise MalformedError(f"{what} is cut short", min(offset, file.size))
    if size > limits.MAX_SECTION_BYTES:
        limit = limits.MAX_SECTION_BYTES >> 20
        raise MalformedError(f"{what} passes the section limit of {limit} MiB", offset)
    return file.read(offset, size)
