"""Following a pcapng file's sections, and turning their packet blocks into frames."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.formats.binary.chunks import ByteFile
from tracekit.formats.binary.layout import in_byte_order, offset_of, size_of
from tracekit.formats.binary.records import MalformedError, Records
from tracekit.formats.pcap import layouts, limits, problems
from tracekit.formats.pcap._framing import BlockFramer
from tracekit.formats.pcap.frames import Frames, InterfaceRows, groups
from tracekit.formats.pcap.framing import Chunk, whole_records
from tracekit.formats.pcap.magic import BYTE_ORDER_MAGIC
from tracekit.formats.pcap.ng.blocks import ALIGNMENT, Blocks, BlockType, Options
from tracekit.formats.pcap.ng.drops import plausible
from tracekit.formats.pcap.ng.interfaces import Interfaces
from tracekit.formats.pcap.ng.packets import PACKET_LAYOUTS, PacketFields, content_sizes
from tracekit.model.reading import Sink

KNOWN_VERSION = 1
ISB_IFDROP, ISB_OSDROP = 5, 7
OTHER_LAYOUTS = {
    BlockType.SECTION: layouts.SECTION_BLOCK,
    BlockType.INTERFACE: layouts.INTERFACE_BLOCK,
    BlockType.STATISTICS: layouts.STATISTICS_BLOCK,
}


def read_frames(file: ByteFile, interfaces: Interfaces, sink: Sink) -> Iterator[Frames]:
    """Yield the file's packets, and add the interfaces that it describes to `interfaces`."""
    sections = _Sections(interfaces, sink)
    for chunk in whole_records(file, 0, _framer(), sink):
        yield from sections.read(chunk)
    if not sections.any_known:
        raise MalformedError(f"there is no whole section header of version {KNOWN_VERSION}", 0)


def _framer() -> BlockFramer:
    return BlockFramer(
        header_size=size_of(layouts.BLOCK),
        type_at=offset_of(layouts.BLOCK, "type"),
        size_at=offset_of(layouts.BLOCK, "size"),
        trailer_size=size_of(layouts.BLOCK_TRAILER),
        alignment=ALIGNMENT,
        section_type=BlockType.SECTION,
        byte_order_at=offset_of(layouts.SECTION_BLOCK, "byte_order"),
        byte_order_magic=BYTE_ORDER_MAGIC,
        last_common_type=BlockType.ENHANCED_PACKET,
        max_size=limits.MAX_RECORD_BYTES,
    )


class _Sections:
    """What carries over from one chunk to the next."""

    def __init__(self, interfaces: Interfaces, sink: Sink) -> None:
        self.any_known = False
        self._big_endian = False
        self._known = False
        self._interfaces = interfaces
        self._next_frame = 1
        self._sink = sink

    def read(self, chunk: Chunk) -> Iterator[Frames]:
        ends = chunk.ends - size_of(layouts.BLOCK_TRAILER)
        follows_damage = np.zeros(len(ends), np.bool_)
        follows_damage[chunk.after_damage] = True
        opens = Records(layouts.BLOCK, chunk.data, chunk.starts)["type"] == BlockType.SECTION
        for part in _runs(opens):
            if opens[part.start]:
                self._open(chunk, part.start)
                follows_damage[part.start] = False
            if self._known:
                blocks = Blocks(chunk.data, chunk.offset, chunk.starts, ends, self._big_endian)
                yield from self._read_section(blocks[part], follows_damage[part])

    def _open(self, chunk: Chunk, row: int) -> None:
        start = chunk.starts[row : row + 1]
        byte_order = Records(layouts.SECTION_BLOCK, chunk.data, start)["byte_order"][0]
        self._big_endian = bool(byte_order != BYTE_ORDER_MAGIC)
        header = Records(in_byte_order(layouts.SECTION_BLOCK, self._big_endian), chunk.data, start)
        version = int(header["major"][0])
        self._known = version == KNOWN_VERSION
        self.any_known |= self._known
        self._interfaces.start_section()
        if not self._known:
            offset = chunk.offset + int(start[0])
            self._sink.report(problems.UNKNOWN_VERSION, version=version, offset=offset)

    def _read_section(self, blocks: Blocks, follows_damage: Mask) -> Iterator[Frames]:
        types = blocks.read(layouts.BLOCK)["type"]
        usable = self._usable(blocks, types)
        describes = types == BlockType.INTERFACE
        hides_interface = follows_damage | (describes & ~usable)
        # A packet may use only the interfaces before it, so each run of descriptions starts a part.
        for part in _runs(describes & ~np.concatenate(([False], describes[:-1]))):
            intact = ~np.logical_or.accumulate(hides_interface[part])
            if describes[part.start]:
                self._interfaces.describe(blocks[part][describes[part] & intact])
            if not intact[-1]:
                self._interfaces.close()
            yield from self._read_traffic(blocks[part], np.where(usable[part], types[part], 0))

    def _usable(self, blocks: Blocks, types: Array) -> Mask:
        """Tell which blocks hold all that their type needs. Count the others, and unknown types."""
        needed = np.zeros(len(blocks), np.int64)
        for number, rows in groups(types):
            if number in PACKET_LAYOUTS:
                needed[rows] = content_sizes(blocks[rows], BlockType(number))
            elif number in OTHER_LAYOUTS:
                needed[rows] = size_of(OTHER_LAYOUTS[BlockType(number)])
        if len(unknown := types[needed == 0]):
            self._sink.report(problems.SKIPPED_BLOCKS, len(unknown), type=int(unknown[0]))
        short = blocks.ends - blocks.starts < needed
        blocks.report(problems.BAD_BLOCK, short, self._sink)
        return ~short

    def _read_traffic(self, blocks: Blocks, types: Array) -> Iterator[Frames]:
        """Read the packets and statistics among blocks that share their interfaces."""
        is_packet = np.logical_or.reduce([types == number for number in PACKET_LAYOUTS])
        packets = blocks if is_packet.all() else blocks[is_packet]
        first = self._interfaces.get(0)
        fields = PacketFields(packets, types[is_packet], first.snap_len if first else 0, self._sink)
        frames = self._frames(packets, fields, types[is_packet] == BlockType.SIMPLE_PACKET)
        done = 0
        for start, number, total in self._statistics(blocks[types == BlockType.STATISTICS]):
            before = int(np.searchsorted(packets.starts, start))
            self._count_drops(frames, fields, slice(done, before))
            done = before
            if interface := self._interfaces.get(number):
                interface.drops.add_statistics(total)
        self._count_drops(frames, fields, slice(done, None))
        self._next_frame += len(frames)
        if len(frames):
            yield frames

    def _frames(self, packets: Blocks, fields: PacketFields, simple: Mask) -> Frames:
        times = np.zeros(len(packets), np.int64)
        described, fits = np.zeros((2, len(packets)), np.bool_)
        captured_by = []
        for number, rows in groups(np.minimum(fields.interfaces, len(self._interfaces))):
            if interface := self._interfaces.get(number):
                times[rows], fits[rows] = interface.time_base.to_ns(fields.ticks[rows])
                described[rows] = True
                captured_by.append(InterfaceRows(interface.name, interface.link_type, rows))
        packets.report(problems.UNKNOWN_INTERFACE, ~described, self._sink)
        packets.report(problems.TIME_OUT_OF_RANGE, described & ~fits & ~simple, self._sink)
        packets.report(problems.UNTIMED, simple, self._sink)
        timed = fits & ~simple
        return Frames(
            data=packets.data,
            offset=packets.offset,
            starts=fields.starts,
            cap_len=fields.cap_len,
            wire_len=fields.wire_len,
            times=times,
            timed=None if timed.all() else timed,
            interfaces=captured_by,
            first_frame=self._next_frame,
            big_endian=self._big_endian,
            directions=fields.directions,
        )

    def _statistics(self, blocks: Blocks) -> Iterator[tuple[int, int, int]]:
        """Yield each block's place, its interface and how many packets that has missed so far."""
        if not len(blocks):
            return
        options = Options(blocks, blocks.starts + size_of(layouts.STATISTICS_BLOCK), self._sink)
        by_interface, by_system = (
            plausible(options.value(code, layouts.COUNT_OPTION, "count"))
            for code in (ISB_IFDROP, ISB_OSDROP)
        )
        numbers = blocks.read(layouts.STATISTICS_BLOCK)["interface"].tolist()
        totals: Int64s = by_interface + by_system
        yield from zip(blocks.starts.tolist(), numbers, totals.tolist(), strict=True)

    def _count_drops(self, frames: Frames, fields: PacketFields, part: slice) -> None:
        for number, rows in groups(fields.interfaces[part]):
            if interface := self._interfaces.get(number):
                times, drops = frames.times[part][rows], fields.drops[part][rows]
                if frames.timed is not None:
                    timed = frames.timed[part][rows]
                    interface.drops.add_untimed(drops[~timed])
                    times, drops = times[timed], drops[timed]
                interface.drops.add_packets(times, drops)


def _runs(begins: Mask) -> Iterator[slice]:
    """Divide rows into runs, of which a new one starts at each row where `begins` is true."""
    bounds = [0, *(np.flatnonzero(begins[1:]) + 1).tolist(), len(begins)]
    return (slice(start, end) for start, end in pairwise(bounds))
