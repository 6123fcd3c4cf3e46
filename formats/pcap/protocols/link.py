"""Link layers, and the tags and labels between them and IP."""

import construct as c
import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.binary.layout import in_byte_order, offset_of, size_of
from tracekit.formats.pcap.frames import Direction
from tracekit.formats.pcap.protocols import layouts, numbers
from tracekit.formats.pcap.protocols.columns import NULL, PacketColumns
from tracekit.formats.pcap.protocols.cursor import WORD_BYTES, Cursor, Steps, kept
from tracekit.formats.pcap.protocols.numbers import Header

MAX_802_3_LENGTH = 1500
MAC_BYTES = 6
SNAP_SAPS = 0xAAAA
# The organisations whose SNAP protocols are Ethernet types: RFC 1042 and 802.1H.
ETHERNET_ORGANISATIONS = (0, 0xF8)
# The packet types below it are all received.
PACKET_OUTGOING = 4
PPP_ADDRESS = 0xFF
CISCO_ADDRESSES = (0x0F, 0x8F)
NFULA_PAYLOAD = 9

_KNOWN_ETHER_TYPES = (*numbers.ETHER_TYPES, *numbers.FINAL_ETHER_TYPES)
_FAMILIES_IN_EITHER_ORDER = {
    int.from_bytes(family.to_bytes(size_of(layouts.LOOPBACK), order)): header
    for family, header in numbers.ADDRESS_FAMILIES.items()
    for order in ("big", "little")
}


def ethernet(cursor: Cursor, found: PacketColumns) -> Steps:
    if not cursor.inside_ip:
        found.put(
            cursor.rows,
            _src_mac=_mac(cursor, layouts.ETHERNET, "src"),
            _dst_mac=_mac(cursor, layouts.ETHERNET, "dst"),
        )
    return _by_type_or_length(cursor, layouts.ETHERNET)


def vlan(cursor: Cursor, found: PacketColumns) -> Steps:
    found.put_vlan(cursor, cursor.read(layouts.VLAN)["id"])
    return _by_type_or_length(cursor, layouts.VLAN)


def vn_tag(cursor: Cursor, found: PacketColumns) -> Steps:
    return _by_type_or_length(cursor, layouts.VN_TAG)


def _by_type_or_length(cursor: Cursor, layout: c.Struct) -> Steps:
    types, rest = cursor.read(layout)["ether_type"], cursor.past(layout)
    for header, step in rest.unwrap(types, numbers.ETHER_TYPES):
        if header != Header.UNOPENED:
            yield header, step
            continue
        is_length = types <= MAX_802_3_LENGTH
        yield Header.LLC, rest.where(is_length)
        yield header, rest.where(~is_length & ~np.isin(types, _KNOWN_ETHER_TYPES))


def _mac(cursor: Cursor, layout: c.Struct, field: str) -> Array:
    return cursor.read(layouts.MAC_ADDRESS, offset_of(layout, field))["address"].view(np.int64)


def llc(cursor: Cursor, found: PacketColumns) -> Steps:
    cursor = cursor.where(cursor.read(layouts.LLC)["saps"] == SNAP_SAPS)
    cursor = found.require(cursor, cursor.holds(layouts.SNAP))
    organisations = cursor.read(layouts.SNAP)["organisation"]
    return _by_ether_type(
        cursor.where(np.isin(organisations, ETHERNET_ORGANISATIONS)), layouts.SNAP
    )


def _by_ether_type(cursor: Cursor, layout: c.Struct) -> Steps:
    return cursor.past(layout).branch(cursor.read(layout)["ether_type"], numbers.ETHER_TYPES)


def mpls(cursor: Cursor, found: PacketColumns) -> Steps:
    """Nothing says what follows the last label. Like routers, go by what would be its version."""
    bottom, rest = cursor.read(layouts.MPLS)["bottom"] == 1, cursor.past(layouts.MPLS)
    yield Header.MPLS, rest.where(~bottom)
    rest = rest.where(bottom & rest.holds(layouts.IP_VERSION))
    yield from rest.unwrap(rest.read(layouts.IP_VERSION)["version"], numbers.IP_VERSIONS)


def cooked(layout: c.Struct, cursor: Cursor, found: PacketColumns) -> Steps:
    """Either version of the header that Linux makes up for captures on `any`."""
    header = cursor.read(layout)
    kinds = header["packet_type"]
    told = cursor.where(kinds <= PACKET_OUTGOING)
    sent = kept(kinds, kinds <= PACKET_OUTGOING) == PACKET_OUTGOING
    found.put(told.rows, direction=np.where(sent, Direction.OUT, Direction.IN))
    has_mac = header["address_size"] == MAC_BYTES
    found.put(cursor.rows, _src_mac=np.where(has_mac, _mac(cursor, layout, "src"), NULL))
    if layout is layouts.SLL2:
        found.put(cursor.rows, interface_index=header["interface_index"])
    return _by_ether_type(cursor, layout)


def loopback(cursor: Cursor, found: PacketColumns) -> Steps:
    """Some systems write a header like Cisco's instead, which ends in an Ethernet type."""
    families = cursor.read(layouts.LOOPBACK)["family"]
    yield from cursor.past(layouts.LOOPBACK).branch(families, _FAMILIES_IN_EITHER_ORDER)
    yield from _by_ether_type(cursor, layouts.CISCO_HDLC)


def nflog(cursor: Cursor, found: PacketColumns) -> Steps:
    is_ip = np.isin(cursor.read(layouts.NFLOG)["family"], list(numbers.ADDRESS_FAMILIES))
    yield Header.NFLOG_ATTRIBUTE, cursor.past(layouts.NFLOG).where(is_ip)


def nflog_attribute(cursor: Cursor, found: PacketColumns) -> Steps:
    layout = in_byte_order(layouts.NFLOG_ATTRIBUTE, found.frames.big_endian)
    cursor = found.require(cursor, cursor.read(layout)["size"] >= size_of(layout))
    attribute = cursor.read(layout)
    is_packet = attribute["type"] == NFULA_PAYLOAD
    yield Header.IP, cursor.past(layout).where(is_packet)
    rest = cursor.skip(rounded_up(attribute["size"], WORD_BYTES))
    yield Header.NFLOG_ATTRIBUTE, rest.where(~is_packet & (rest.at < rest.stated_end))


def rounded_up(sizes: Array, multiple: int) -> Array:
    return -(-sizes.astype(np.int64) // multiple) * multiple


def pppoe(cursor: Cursor, found: PacketColumns) -> Steps:
    yield Header.PPP, cursor.past(layouts.PPPOE)


def ppp(cursor: Cursor, found: PacketColumns) -> Steps:
    """The address and control bytes may be left out, and so may a protocol's leading zero."""
    addresses = cursor.read(layouts.HDLC)["address"]
    is_cisco = np.isin(addresses, CISCO_ADDRESSES)
    yield Header.CISCO_HDLC, cursor.where(is_cisco)
    cursor = cursor.skip((addresses == PPP_ADDRESS) * size_of(layouts.HDLC)).where(~is_cisco)
    cursor = found.require(cursor, cursor.holds(layouts.PPP))
    protocols = cursor.read(layouts.PPP)["protocol"]
    # Only a protocol's last byte is odd.
    short = protocols >> 8 & 1
    rest = cursor.skip(size_of(layouts.PPP) - short)
    yield from rest.branch(np.where(short, protocols >> 8, protocols), numbers.PPP_PROTOCOLS)


def cisco_hdlc(cursor: Cursor, found: PacketColumns) -> Steps:
    return _by_ether_type(cursor, layouts.CISCO_HDLC)


def arp(cursor: Cursor, found: PacketColumns) -> Steps:
    """Its addresses are not those of an IP layer, so it fills no column."""
    return iter(())
