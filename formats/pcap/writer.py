"""Writing pcapng: packets are copied from their captures, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import construct as c
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tracekit.columns.arrow import Array, Int64s, nullable, to_numpy
from tracekit.columns.groups import distinct_values, rows_by_key
from tracekit.columns.rows import changes
from tracekit.columns.strings import byte_ranges
from tracekit.errors import InputError
from tracekit.formats.binary import chunks
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.layout import fields_of, size_of
from tracekit.formats.binary.quiet import QuietSink
from tracekit.formats.pcap import layouts
from tracekit.formats.pcap.frames import Direction
from tracekit.formats.pcap.magic import APPLICATION, BYTE_ORDER_MAGIC
from tracekit.formats.pcap.ng.blocks import ALIGNMENT, END_OF_OPTIONS, BlockType, padded
from tracekit.formats.pcap.ng.interfaces import IF_NAME, IF_TSRESOL
from tracekit.formats.pcap.ng.packets import DIRECTION_OF_FLAGS, EPB_FLAGS
from tracekit.formats.pcap.ng.sections import KNOWN_VERSION
from tracekit.formats.pcap.reader import read_frames
from tracekit.model.reading import Piece
from tracekit.version import VERSION

COMMENT, IF_DESCRIPTION, SHB_USERAPPL = 1, 3, 4
NANOSECONDS = 9
_LONGEST_OPTION = 0xFFFF
_UNKNOWN_LENGTH = -1
# One read of this much costs about what a second read's call does.
_BRIDGED_BYTES = 32 << 10

_BYTES = pa.large_binary()
_PADDINGS = pa.array([bytes(size) for size in range(ALIGNMENT)], _BYTES)


@dataclass(frozen=True)
class Interface:
    name: str
    link_type: int
    description: str


def located(source: str, path: Path, packets: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Add `offset` and `link_type` to rows of `packets`, which come in the order of the file.

    Their `frame`, `raw_ts` and `cap_len` show whether the file is still the one that was read.
    """
    with ByteFile(path) as file:
        stream = read_frames(file, Piece(source, path, QuietSink()), "", {})
        frames = None
        for batch in packets:
            while len(batch):
                numbers = to_numpy(batch["frame"])
                while frames is None or numbers[0] >= frames.first_frame + len(frames):
                    if (frames := next(stream, None)) is None:
                        raise _changed(source)
                count = int(np.searchsorted(numbers, frames.first_frame + len(frames)))
                here, batch = batch.slice(0, count), batch.slice(count)
                rows = numbers[:count] - frames.first_frame
                for name, found in (("raw_ts", frames.times), ("cap_len", frames.cap_len)):
                    if (to_numpy(here[name]) != found[rows]).any():
                        raise _changed(source)
                link_types = np.zeros(len(frames), np.int32)
                for interface in frames.interfaces:
                    link_types[interface.rows] = interface.link_type
                here = here.append_column("offset", nullable(frames.offset + frames.starts[rows]))
                yield here.append_column("link_type", nullable(link_types[rows]))


def _changed(source: str) -> InputError:
    return InputError(source, "it has changed since it was read", "convert a copy of it")


def file_header(comments: Sequence[str], interfaces: Sequence[Interface]) -> bytes:
    """Make the section block, and a block for each interface. Times are in ns."""
    # It comes first, where `magic.is_ours` looks for it.
    options = [(SHB_USERAPPL, f"{APPLICATION} {VERSION}".encode())]
    options += [(COMMENT, _option_text(comment)) for comment in comments]
    section = {"byte_order": BYTE_ORDER_MAGIC, "major": KNOWN_VERSION, "minor": 0}
    section["length"] = _UNKNOWN_LENGTH
    blocks = [_block(layouts.SECTION_BLOCK, BlockType.SECTION, section, options)]
    for interface in interfaces:
        options = [
            (IF_NAME, _option_text(interface.name)),
            (IF_DESCRIPTION, _option_text(interface.description)),
            (IF_TSRESOL, bytes([NANOSECONDS])),
        ]
        fields = {"link_type": interface.link_type, "snap_len": 0}
        blocks.append(_block(layouts.INTERFACE_BLOCK, BlockType.INTERFACE, fields, options))
    return b"".join(blocks)


def _option_text(text: str) -> bytes:
    return text.encode(errors="replace")[:_LONGEST_OPTION].decode(errors="ignore").encode()


def _options(options: Sequence[tuple[int, bytes]]) -> bytes:
    return b"".join(
        layouts.OPTION.build({"code": code, "size": len(value)})
        + value
        + bytes(-len(value) % ALIGNMENT)
        for code, value in ([*options, (END_OF_OPTIONS, b"")] if options else ())
    )


def _block(
    layout: c.Struct, kind: BlockType, fields: dict[str, int], options: Sequence[tuple[int, bytes]]
) -> bytes:
    body = _options(options)
    fields = fields | {"type": kind, "size": _block_size(layout, len(body))}
    return bytes(layout.build(fields) + body + layouts.BLOCK_TRAILER.build(fields))


def packet_blocks(paths: Sequence[Path], packets: pa.RecordBatch) -> Iterator[memoryview]:
    """Make a block of each row of `located`, with its `ts`, `len`, `direction` and `comment`.

    `file` is its place in `paths`, and `interface` its place in the header.
    """
    parts = np.cumsum(to_numpy(packets["cap_len"])) // chunks.CHUNK_BYTES
    for _, rows in rows_by_key(parts):
        part = packets.slice(rows[0], len(rows))
        sizes, ts = to_numpy(part["cap_len"]), to_numpy(part["ts"])
        kinds, values = distinct_values(part, ["direction", "comment"])
        options = pa.array([_packet_options(*each) for each in values], _BYTES).take(kinds)
        size = _block_size(layouts.ENHANCED_PACKET_BLOCK, 0) + padded(sizes)
        size += to_numpy(pc.binary_length(options))
        header = _packed(
            layouts.ENHANCED_PACKET_BLOCK,
            type=np.full(len(part), BlockType.ENHANCED_PACKET),
            size=size,
            interface=to_numpy(part["interface"]),
            ticks_high=ts >> 32,
            ticks_low=ts,
            cap_len=sizes,
            len=to_numpy(part["len"]),
        )
        padding, trailer = (
            _PADDINGS.take(-sizes % ALIGNMENT),
            _packed(layouts.BLOCK_TRAILER, size=size),
        )
        pieces = (header, _captured(paths, part), padding, options, trailer, _PADDINGS[0])
        data, bounds = byte_ranges(pc.binary_join_element_wise(*pieces))
        yield data[bounds[0] : bounds[-1]].data


def _block_size(layout: c.Struct, body: int) -> int:
    return size_of(layout) + body + size_of(layouts.BLOCK_TRAILER)


def _packet_options(direction: str | None, comment: str | None) -> bytes:
    options = [(COMMENT, _option_text(line)) for line in (comment or "").splitlines()]
    if direction:
        flags = DIRECTION_OF_FLAGS.tolist().index(Direction[direction.upper()])
        options.append((EPB_FLAGS, c.Int32ul.build(flags)))
    return _options(options)


def _packed(layout: c.Struct, **columns: Array) -> pa.Array:
    """Build a record for each row. A value keeps as many of its low bits as its field has."""
    count, size = len(next(iter(columns.values()))), size_of(layout)
    data = np.zeros(count * size, np.uint8)
    for name, field in fields_of(layout).items():
        np.ndarray(count, field.dtype, data.data, field.offset, size)[:] = columns[name]
    return _cut(data, np.arange(count + 1) * size)


def _cut(data: Array, bounds: Int64s) -> pa.Array:
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data)]
    return pa.Array.from_buffers(_BYTES, len(bounds) - 1, buffers)


def _captured(paths: Sequence[Path], packets: pa.RecordBatch) -> pa.Array:
    """Read each packet's bytes. Neighbours in a file are read together."""
    offsets, sizes = to_numpy(packets["offset"]), to_numpy(packets["cap_len"])
    found: list[pa.Array] = []
    places = np.empty(len(packets), np.int64)
    for number, rows in rows_by_key(to_numpy(packets["file"])):
        rows = rows[np.argsort(offsets[rows], kind="stable")]
        starts, ends = offsets[rows], offsets[rows] + sizes[rows]
        opens = changes(starts // chunks.CHUNK_BYTES)
        opens[1:] |= starts[1:] - ends[:-1] > _BRIDGED_BYTES
        places[rows] = sum(map(len, found)) + np.arange(len(rows))
        bounds = np.column_stack([starts, ends]).ravel()
        with ByteFile(paths[number]) as file:
            for run in np.split(bounds, 2 * np.flatnonzero(opens)[1:]):
                data = file.chunk(run[0], run[-1] - run[0])
                if len(data) < run[-1] - run[0]:
                    raise _changed(paths[number].name)
                # Every other range is a gap between two packets.
                found.append(_cut(data, run - run[0]).take(np.arange(0, len(run), 2)))
    return pa.concat_arrays(found).take(places)
