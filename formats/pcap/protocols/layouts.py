"""Network headers, each as far as it is read. Numbers are big-endian unless a comment says not."""

import construct as c

# Six bytes cannot be read as one number, so the two that follow come along.
MAC_ADDRESS = c.Struct(c.BitStruct("address" / c.BitsInteger(48), c.Padding(16)))

ETHERNET = c.Struct("dst" / c.Bytes(6), "src" / c.Bytes(6), "ether_type" / c.Int16ub)

VLAN = c.Struct(c.BitStruct(c.Padding(4), "id" / c.BitsInteger(12)), "ether_type" / c.Int16ub)

VN_TAG = c.Struct(c.Padding(4), "ether_type" / c.Int16ub)

LLC = c.Struct("saps" / c.Int16ub, "control" / c.Int8ub)

SNAP = c.Struct(
    c.Padding(2),
    c.BitStruct("control" / c.BitsInteger(8), "organisation" / c.BitsInteger(24)),
    "ether_type" / c.Int16ub,
)

MPLS = c.Struct(c.BitStruct(c.Padding(23), "bottom" / c.Bit, c.Padding(8)))

SLL = c.Struct(
    "packet_type" / c.Int16ub,
    c.Padding(2),
    "address_size" / c.Int16ub,
    "src" / c.Bytes(8),
    "ether_type" / c.Int16ub,
)

SLL2 = c.Struct(
    "ether_type" / c.Int16ub,
    c.Padding(2),
    "interface_index" / c.Int32ub,
    c.Padding(2),
    "packet_type" / c.Int8ub,
    "address_size" / c.Int8ub,
    "src" / c.Bytes(8),
)

# In the byte order of the machine that captured it, which need not be the file's.
LOOPBACK = c.Struct("family" / c.Int32ub)

NFLOG = c.Struct("family" / c.Int8ub, c.Padding(3))

# In the file's byte order.
NFLOG_ATTRIBUTE = c.Struct("size" / c.Int16ul, "type" / c.Int16ul)

PPPOE = c.Struct(c.Padding(6))

# PPP may start with these two bytes. Cisco's HDLC always does, with another address.
HDLC = c.Struct("address" / c.Int8ub, "control" / c.Int8ub)

CISCO_HDLC = c.Struct(*HDLC.subcons, "ether_type" / c.Int16ub)

PPP = c.Struct("protocol" / c.Int16ub)

# Radiotap is little-endian, as is 802.11.
RADIOTAP = c.Struct(c.Padding(2), "size" / c.Int16ul)

RADIOTAP_PRESENT = c.Struct(
    c.ByteSwapped(c.BitStruct("more" / c.Bit, c.Padding(29), "flags" / c.Bit, "timer" / c.Bit))
)

RADIOTAP_TIMER = c.Struct("microseconds" / c.Int64ul)

RADIOTAP_FLAGS = c.Struct(c.BitStruct(c.Padding(2), "padded" / c.Bit, c.Padding(5)))

PPI = c.Struct(c.Padding(2), "size" / c.Int16ul, "link_type" / c.Int32ul)

WIFI_CONTROL = c.Struct(
    c.BitStruct(
        "qos" / c.Bit,
        "empty" / c.Bit,
        c.Padding(2),
        "type" / c.BitsInteger(2),
        "version" / c.BitsInteger(2),
    ),
    c.BitStruct("order" / c.Bit, "protected" / c.Bit, c.Padding(4), "route" / c.BitsInteger(2)),
)

WIFI_DATA = c.Struct(
    *WIFI_CONTROL.subcons,
    c.Padding(20),
    c.BitStruct(c.Padding(4), "fragment" / c.BitsInteger(4)),
    c.Padding(1),
)

WIFI_FOURTH_ADDRESS = c.Struct("address" / c.Bytes(6))

WIFI_QOS = c.Struct(c.BitStruct("aggregate" / c.Bit, c.Padding(15)))

WIFI_HT_CONTROL = c.Struct(c.Padding(4))

WIFI_SUBFRAME = c.Struct("dst" / c.Bytes(6), "src" / c.Bytes(6), "size" / c.Int16ub)

ARP = c.Struct(c.Padding(6), "operation" / c.Int16ub)

IP_VERSION = c.Struct(c.BitStruct("version" / c.Nibble, c.Padding(4)))

IPV4 = c.Struct(
    c.BitStruct("version" / c.Nibble, "header_words" / c.Nibble),
    c.Padding(1),
    "total_len" / c.Int16ub,
    "id" / c.Int16ub,
    c.BitStruct(c.Padding(2), "more_fragments" / c.Bit, "fragment_offset" / c.BitsInteger(13)),
    "ttl" / c.Int8ub,
    "protocol" / c.Int8ub,
    c.Padding(2),
    "src" / c.Bytes(4),
    "dst" / c.Bytes(4),
)

IPV6 = c.Struct(
    *IP_VERSION.subcons,
    c.Padding(3),
    "payload_len" / c.Int16ub,
    "protocol" / c.Int8ub,
    "ttl" / c.Int8ub,
    "src" / c.Bytes(16),
    "dst" / c.Bytes(16),
)

EXTENSION = c.Struct("protocol" / c.Int8ub, "size" / c.Int8ub)

JUMBO_EXTENSION = c.Struct(
    *EXTENSION.subcons,
    "option" / c.Int8ub,
    c.Padding(1),
    "payload_len" / c.Int32ub,
)

FRAGMENT_EXTENSION = c.Struct(
    "protocol" / c.Int8ub,
    c.Padding(1),
    c.BitStruct("fragment_offset" / c.BitsInteger(13), c.Padding(2), "more_fragments" / c.Bit),
    "id" / c.Int32ub,
)

PORTS = c.Struct("src_port" / c.Int16ub, "dst_port" / c.Int16ub)

# Up to the flags, which is all that the old default snap length of 68 leaves over IPv6.
TCP = c.Struct(
    *PORTS.subcons,
    "seq" / c.Int32ub,
    "ack" / c.Int32ub,
    c.BitStruct("header_words" / c.Nibble, "flags" / c.BitsInteger(12)),
)

TCP_WINDOW = c.Struct(*TCP.subcons, "window" / c.Int16ub)

TCP_OPTION = c.Struct("kind" / c.Int8ub, "size" / c.Int8ub)

TCP_OPTIONS_START = c.Struct("word" / c.Int32ub)

TCP_MSS = c.Struct(*TCP_OPTION.subcons, "_tcp_mss" / c.Int16ub)

TCP_SCALE = c.Struct(*TCP_OPTION.subcons, "_tcp_scale" / c.Int8ub)

TCP_SACK = c.Struct(*TCP_OPTION.subcons, "_sack_left" / c.Int32ub, "_sack_right" / c.Int32ub)

TLS_RECORD = c.Struct("type" / c.Int8ub, "version" / c.Int16ub, "length" / c.Int16ub)

# Only a long header has the version.
QUIC = c.Struct(c.BitStruct("long" / c.Bit, "fixed" / c.Bit, c.Padding(6)), "version" / c.Int32ub)

UDP = c.Struct(*PORTS.subcons, "len" / c.Int16ub, c.Padding(2))

ICMP = c.Struct(
    "type" / c.Int8ub, "code" / c.Int8ub, c.Padding(2), "id" / c.Int16ub, "seq" / c.Int16ub
)

DNS = c.Struct("id" / c.Int16ub, c.BitStruct("reply" / c.Bit, c.Padding(15)), c.Padding(8))

GRE = c.Struct(
    c.BitStruct(
        "has_checksum" / c.Bit,
        "has_routing" / c.Bit,
        "has_key" / c.Bit,
        "has_seq" / c.Bit,
        c.Padding(4),
        "has_ack" / c.Bit,
        c.Padding(4),
        "version" / c.BitsInteger(3),
    ),
    "ether_type" / c.Int16ub,
)

GRE_KEY = c.Struct("key" / c.Int32ub)

ERSPAN_III = c.Struct(
    c.Padding(10),
    c.BitStruct(c.Padding(1), "frame_type" / c.BitsInteger(5), c.Padding(9), "has_more" / c.Bit),
)

GTP = c.Struct(
    c.BitStruct(
        "version" / c.BitsInteger(3),
        "is_gtp" / c.Bit,
        c.Padding(1),
        "has_extension" / c.Bit,
        "has_numbers" / c.BitsInteger(2),
    ),
    "type" / c.Int8ub,
    c.Padding(6),
)

# An extension's type is the last byte of whatever precedes it.
GTP_EXTENSION = c.Struct("type" / c.Int8ub, "words" / c.Int8ub)

_NETWORK_ID = c.BitStruct("network" / c.BitsInteger(24), c.Padding(8))

VXLAN = c.Struct(
    c.BitStruct(c.Padding(4), "has_network" / c.Bit, "has_protocol" / c.Bit, c.Padding(2)),
    c.Padding(2),
    "protocol" / c.Int8ub,
    _NETWORK_ID,
)

GENEVE = c.Struct(
    c.BitStruct("version" / c.BitsInteger(2), "option_words" / c.BitsInteger(6)),
    c.Padding(1),
    "ether_type" / c.Int16ub,
    _NETWORK_ID,
)

L2TP = c.Struct(
    c.BitStruct(
        "control" / c.Bit,
        "has_length" / c.Bit,
        c.Padding(2),
        "has_sequence" / c.Bit,
        c.Padding(1),
        "has_offset" / c.Bit,
        c.Padding(5),
        "version" / c.Nibble,
    ),
    c.Padding(4),
)

L2TP_LENGTH = c.Struct("length" / c.Int16ub)

L2TP_SEQUENCE = c.Struct("sent" / c.Int16ub, "expected" / c.Int16ub)

L2TP_OFFSET = c.Struct("size" / c.Int16ub)
