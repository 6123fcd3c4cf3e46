"""The header of a file, and the sections that it points to."""

from typing import Any

from tracekit.errors import InputError
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.records import MalformedError
from tracekit.formats.perf import BIG_ENDIAN_MAGICS, layouts, limits, problems
from tracekit.formats.perf.constants import Feature
from tracekit.formats.perf.framing import Segment
from tracekit.formats.perf.metadata import Metadata
from tracekit.model.reading import Sink

# The kernel refuses an attribute that is larger than a page.
_LONGEST_ATTRIBUTE = 4096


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
