"""GRE, VXLAN, Geneve and L2TP. IP in IP has no header of its own."""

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

_GRE_TYPES = {**numbers.ETHER_TYPES, ERSPAN_TYPE_II: Header.ETHERNET}

# The fields that show a UDP payload to be a tunnelled packet.
_MARKS = {
    Header.VXLAN: (layouts.VXLAN, {"has_network": 1}),
    Header.GENEVE: (layouts.GENEVE, {"version": 0}),
    Header.L2TP: (layouts.L2TP, {"version": 2, "control": 0}),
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
    readable &= rest.at != rest.stated_end
    return rest.where(readable).branch(kept(types, readable), _GRE_TYPES)


def vxlan(cursor: Cursor, found: PacketColumns) -> Steps:
    header, rest = cursor.read(layouts.VXLAN), cursor.past(layouts.VXLAN)
    protocols = np.where(header["has_protocol"], header["protocol"], numbers.VXLAN_ETHERNET)
    return rest.branch(protocols, numbers.VXLAN_PROTOCOLS)


def geneve(cursor: Cursor, found: PacketColumns) -> Steps:
    header = cursor.read(layouts.GENEVE)
    rest = cursor.past(layouts.GENEVE).skip(header["option_words"] * WORD_BYTES)
    return rest.branch(header["ether_type"], numbers.ETHER_TYPES)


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
