"""The three kinds of pcapng packet block, read into the same columns."""

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.binary.layout import size_of
from tracekit.formats.pcap import layouts
from tracekit.formats.pcap.frames import Direction, Rows, groups
from tracekit.formats.pcap.ng.blocks import Blocks, BlockType, Options, padded
from tracekit.formats.pcap.ng.drops import plausible
from tracekit.model.reading import Sink

PACKET_LAYOUTS = {
    BlockType.ENHANCED_PACKET: layouts.ENHANCED_PACKET_BLOCK,
    BlockType.OBSOLETE_PACKET: layouts.OBSOLETE_PACKET_BLOCK,
    BlockType.SIMPLE_PACKET: layouts.SIMPLE_PACKET_BLOCK,
}

EPB_FLAGS, EPB_DROPCOUNT = 2, 4
UNKNOWN_DROPS = 0xFFFF
DIRECTION_OF_FLAGS = np.array(
    [Direction.UNKNOWN, Direction.IN, Direction.OUT, Direction.UNKNOWN], np.int8
)


class PacketFields:
    """What packet blocks state. A simple block belongs to interface 0 and has no time."""

    def __init__(self, blocks: Blocks, types: Array, simple_snap_len: int, sink: Sink) -> None:
        count = len(blocks)
        self.starts = np.empty(count, np.int64)
        self.cap_len = np.empty(count, np.int64)
        self.wire_len = np.empty(count, np.int64)
        self.interfaces = np.zeros(count, np.uint32)
        self.ticks = np.zeros(count, np.uint64)
        self.drops = np.zeros(count, np.int64)
        self.directions: Array | None = None
        for block_type, rows in groups(types):
            self._read(BlockType(block_type), blocks[rows], rows, simple_snap_len)
        # Whatever follows a simple block's packet is not options.
        options_at = self.starts + padded(self.cap_len)
        options_at = np.where(types == BlockType.SIMPLE_PACKET, blocks.ends, options_at)
        if options := Options(blocks, options_at, sink):
            flags = options.value(EPB_FLAGS, layouts.FLAGS_OPTION, "direction")
            self.directions = DIRECTION_OF_FLAGS[flags]
            self.drops += plausible(options.value(EPB_DROPCOUNT, layouts.COUNT_OPTION, "count"))

    def _read(self, block_type: BlockType, blocks: Blocks, rows: Rows, snap_len: int) -> None:
        layout = PACKET_LAYOUTS[block_type]
        header = blocks.read(layout)
        self.starts[rows] = blocks.starts + size_of(layout)
        self.wire_len[rows] = header["len"]
        if block_type == BlockType.SIMPLE_PACKET:
            captured = np.minimum(self.wire_len[rows], blocks.ends - self.starts[rows])
            self.cap_len[rows] = np.minimum(captured, snap_len) if snap_len else captured
            return
        self.cap_len[rows] = header["cap_len"]
        self.interfaces[rows] = header["interface"]
        self.ticks[rows] = header["ticks_high"].astype(np.uint64) << 32 | header["ticks_low"]
        if block_type == BlockType.OBSOLETE_PACKET:
            drops = header["drops"]
            self.drops[rows] = np.where(drops == UNKNOWN_DROPS, 0, drops)


def content_sizes(blocks: Blocks, block_type: BlockType) -> Array | int:
    """Return how many bytes packet blocks of one type must hold, not counting options."""
    layout = PACKET_LAYOUTS[block_type]
    if block_type == BlockType.SIMPLE_PACKET:
        return size_of(layout)
    return blocks.read(layout)["cap_len"] + np.int64(size_of(layout))
