"""The records of pcap and pcapng, as a little-endian machine writes them."""

import construct as c

PCAP_HEADER = c.Struct(
    "magic" / c.Int32ul,
    "major" / c.Int16ul,
    "minor" / c.Int16ul,
    c.Padding(8),
    "snap_len" / c.Int32ul,
    # The upper half describes the frame check sequence.
    "link" / c.ByteSwapped(c.BitStruct(c.Padding(16), "link_type" / c.BitsInteger(16))),
)

PCAP_RECORD = c.Struct(
    "seconds" / c.Int32ul,
    "ticks" / c.Int32ul,
    "cap_len" / c.Int32ul,
    "len" / c.Int32ul,
)

MODIFIED_PCAP_RECORD = c.Struct(*PCAP_RECORD.subcons, c.Padding(8))

BLOCK = c.Struct("type" / c.Int32ul, "size" / c.Int32ul)

BLOCK_TRAILER = c.Struct("size" / c.Int32ul)

SECTION_BLOCK = c.Struct(
    *BLOCK.subcons,
    "byte_order" / c.Int32ul,
    "major" / c.Int16ul,
    "minor" / c.Int16ul,
    "length" / c.Int64sl,
)

INTERFACE_BLOCK = c.Struct(
    *BLOCK.subcons,
    "link_type" / c.Int16ul,
    c.Padding(2),
    "snap_len" / c.Int32ul,
)

_TIME_AND_LENGTHS = (
    "ticks_high" / c.Int32ul,
    "ticks_low" / c.Int32ul,
    "cap_len" / c.Int32ul,
    "len" / c.Int32ul,
)

ENHANCED_PACKET_BLOCK = c.Struct(*BLOCK.subcons, "interface" / c.Int32ul, *_TIME_AND_LENGTHS)

OBSOLETE_PACKET_BLOCK = c.Struct(
    *BLOCK.subcons,
    "interface" / c.Int16ul,
    "drops" / c.Int16ul,
    *_TIME_AND_LENGTHS,
)

SIMPLE_PACKET_BLOCK = c.Struct(*BLOCK.subcons, "len" / c.Int32ul)

STATISTICS_BLOCK = c.Struct(*BLOCK.subcons, "interface" / c.Int32ul, c.Padding(8))

OPTION = c.Struct("code" / c.Int16ul, "size" / c.Int16ul)

RESOLUTION_OPTION = c.Struct(c.BitStruct("binary" / c.Bit, "exponent" / c.BitsInteger(7)))

TIME_OFFSET_OPTION = c.Struct("seconds" / c.Int64sl)

FLAGS_OPTION = c.Struct(c.ByteSwapped(c.BitStruct(c.Padding(30), "direction" / c.BitsInteger(2))))

COUNT_OPTION = c.Struct("count" / c.Int64ul)
