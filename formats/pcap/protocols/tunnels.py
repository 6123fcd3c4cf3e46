"""GRE, ERSPAN, VXLAN, Geneve, L2TP and GTP-U. IP in IP has no header of its own."""

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.binary.layout import size_of
from tracekit.formats.pcap.protocols import layouts, numbers
from tracekit.formats.pcap.protocols.columns import PacketColumns
from tracekit.formats.pcap.protocols.cursor import WORD_BYTES, Cursor, Steps, kept
from tracekit.formats.pcap.protocols.numbers import Header

PPTP_VERSION = 1
# Switches mirror traffic as Ethernet behind an ERSPAN header. Type I has no header at all, and is
# told from type II by having no sequence number.
ERSPAN_TYPE_II, ERSPAN_WORDS = 0x88BE, 2
ERSPAN_TYPE_III = 0x22EB
# NVGRE carries Ethernet, and the last byte of its key differs from flow to flow.
NVGRE_TYPE, NVGRE_FLOW_BITS = 0x6558, 8
GTP_PACKET = 255

_GRE_TYPES = {
    **numbers.ETHER_TYPES,
    ERSPAN_TYPE_II: Header.ETHERNET,
    ERSPAN_TYPE_III: Header.ERSPAN_III,
}

# The fields that show a UDP payload to be a tunnelled packet.
_MARKS = {
    Header.VXLAN: (layouts.VXLAN, {"has_network": 1}),
    Header.GENEVE: (layouts.GENEVE, {"version": 0}),
    Header.L2TP: (layouts.L2TP, {"version": 2, "control": 0}),
    Header.GRE: (layouts.GRE, {"version": 0, "has_routing": 0}),
    Header.GTP: (layouts.GTP, {"version": 1, "is_gtp": 1, "type": GTP_PACKET}),
}


def gre(cursor: Cursor, found: PacketColumns) -> Steps:
    header = cursor.read(layouts.GRE)
    types, versions, has_seq = header["ether_type"], header["version"], header["has_seq"]
    words = header["has_checksum"] + header["has_key"] + has_seq
    words += header["has_ack"] * (versions == PPTP_VERSION)
    words += has_seq * (types == ERSPAN_TYPE_II) * ERSPAN_WORDS
    rest = cursor.past(layouts.GRE).skip(words * WORD_BYTES)
    # A bare PPTP acknowledgement carries nothing.
    readable = (versions <= PPTP_VERSION) & (header["has_routing"] == 0)
    yield Header.UNOPENED, rest.where(~readable)
    readable &= rest.at != rest.stated_end
    keys = cursor.past(layouts.GRE).read(layouts.GRE_KEY, header["has_checksum"] * WORD_BYTES)
    networks = keys["key"] >> (types == NVGRE_TYPE) * NVGRE_FLOW_BITS
    # PPTP's key holds a length and a call's id, which name no network.
    found.put_network(cursor, networks * header["has_key"] * (versions == 0))
    yield from rest.where(readable).unwrap(kept(types, readable), _GRE_TYPES)


def erspan_iii(cursor: Cursor, found: PacketColumns) -> Steps:
    header = cursor.read(layouts.ERSPAN_III)
    rest = cursor.past(layouts.ERSPAN_III).skip(header["has_more"] * ERSPAN_WORDS * WORD_BYTES)
    return rest.unwrap(header["frame_type"], numbers.ERSPAN_FRAME_TYPES)


def gtp(cursor: Cursor, found: PacketColumns) -> Steps:
    """Any of three flags adds a word. The tunnel's id differs by direction, so it is not kept."""
    header = cursor.read(layouts.GTP)
    extended = header["has_extension"] == 1
    rest = cursor.past(layouts.GTP).skip((extended | (header["has_numbers"] != 0)) * WORD_BYTES)
    yield Header.IP, rest.where(~extended)
    yield Header.GTP_EXTENSION, rest.skip(-1).where(extended)


def gtp_extension(cursor: Cursor, found: PacketColumns) -> Steps:
    header = cursor.read(layouts.GTP_EXTENSION)
    is_last = header["type"] == 0
    yield Header.IP, cursor.skip(1).where(is_last)
    yield Header.GTP_EXTENSION, cursor.skip(header["words"] * np.int64(WORD_BYTES)).where(~is_last)


def vxlan(cursor: Cursor, found: PacketColumns) -> Steps:
    header, rest = cursor.read(layouts.VXLAN), cursor.past(layouts.VXLAN)
    protocols = np.where(header["has_protocol"], header["protocol"], numbers.VXLAN_ETHERNET)
    found.put_network(cursor, header["network"])
    return rest.unwrap(protocols, numbers.VXLAN_PROTOCOLS)


def geneve(cursor: Cursor, found: PacketColumns) -> Steps:
    header = cursor.read(layouts.GENEVE)
    rest = cursor.past(layouts.GENEVE).skip(header["option_words"] * WORD_BYTES)
    found.put_network(cursor, header["network"])
    return rest.unwrap(header["ether_type"], numbers.ETHER_TYPES)


def l2tp(cursor: Cursor, found: PacketColumns) -> Steps:
    header = cursor.read(layouts.L2TP)
    optional = header["has_length"] * size_of(layouts.L2TP_LENGTH)
    optional += header["has_sequence"] * size_of(layouts.L2TP_SEQUENCE)
    rest = cursor.past(layouts.L2TP).skip(optional)
    padding = rest.read(layouts.L2TP_OFFSET)["size"] + np.int64(size_of(layouts.L2TP_OFFSET))
    yield Header.PPP, rest.skip(header["has_offset"] * padding)


def tunnel_steps(cursor: Cursor, src_ports: Array, dst_ports: Array) -> Steps:
    """Send UDP payloads on to a tunnel, if both their port and their first bytes say so.

    The port alone would also catch the replies to any client that happened to pick it.
    """
    # Only L2TP answers from its port to whichever port the peer used.
    from_l2tp, ports = src_ports == numbers.L2TP_PORT, dst_ports
    if from_l2tp.any():
        ports = np.where(from_l2tp & ~np.isin(ports, list(numbers.UDP_TUNNELS)), src_ports, ports)
    for tunnel, rest in cursor.branch(ports, numbers.UDP_TUNNELS):
        layout, marks = _MARKS[tunnel]
        header, fits = rest.read(layout), rest.holds(layout)
        for field, value in marks.items():
            fits &= header[field] == value
        yield tunnel, rest.where(fits)
