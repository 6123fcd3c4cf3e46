"""GRE, VXLAN and Geneve. IP in IP has no header of its own."""

import numpy as np

from tracekit.formats.pcap.protocols import layouts, numbers
from tracekit.formats.pcap.protocols.cursor import WORD_BYTES, Cursor, Steps, kept
from tracekit.formats.pcap.protocols.findings import Findings
from tracekit.formats.pcap.protocols.numbers import Header
from tracekit.model.arrays import Array

PPTP_VERSION = 1
# Switches mirror traffic as Ethernet behind an ERSPAN header. Type I has no header at all, and is
# told from type II by having no sequence number.
ERSPAN_TYPE_II, ERSPAN_WORDS = 0x88BE, 2

_GRE_TYPES = {**numbers.ETHER_TYPES, ERSPAN_TYPE_II: Header.ETHERNET}


def gre(cursor: Cursor, found: Findings) -> Steps:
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


def vxlan(cursor: Cursor, found: Findings) -> Steps:
    header, rest = cursor.read(layouts.VXLAN), cursor.past(layouts.VXLAN)
    protocols = np.where(header["has_protocol"], header["protocol"], numbers.VXLAN_ETHERNET)
    return rest.branch(protocols, numbers.VXLAN_PROTOCOLS)


def geneve(cursor: Cursor, found: Findings) -> Steps:
    header = cursor.read(layouts.GENEVE)
    rest = cursor.past(layouts.GENEVE).skip(header["option_words"] * WORD_BYTES)
    return rest.branch(header["ether_type"], numbers.ETHER_TYPES)


def tunnel_steps(cursor: Cursor, ports: Array) -> Steps:
    """Send UDP payloads on to a tunnel, if both their port and their first byte say so.

    The port alone would also catch the replies to any client that happened to pick it.
    """
    for header, rest in cursor.branch(ports, numbers.UDP_TUNNELS):
        if header is Header.VXLAN:
            fits = rest.holds(layouts.VXLAN) & (rest.read(layouts.VXLAN)["has_network"] == 1)
        else:
            fits = rest.holds(layouts.GENEVE) & (rest.read(layouts.GENEVE)["version"] == 0)
        yield header, rest.where(fits)
