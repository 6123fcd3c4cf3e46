"""Walking all of a chunk's packets through their headers together, one header in each round."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import construct as c
import numpy as np

from tracekit.formats.pcap import limits, problems
from tracekit.formats.pcap.frames import ALL, Frames
from tracekit.formats.pcap.protocols import ip, layouts, link, transport, tunnels, wifi
from tracekit.formats.pcap.protocols.columns import PacketColumns
from tracekit.formats.pcap.protocols.cursor import Cursor, Steps, merge
from tracekit.formats.pcap.protocols.numbers import LINK_TYPES, Header
from tracekit.model.catalog.network import PROTOCOLS


class Decoder(NamedTuple):
    """`decode` gets only packets that hold `layout`. `protocol` is their name from then on."""

    decode: Callable[[Cursor, PacketColumns], Steps]
    layout: c.Struct
    protocol: str | None = None


DECODERS = {
    Header.ETHERNET: Decoder(link.ethernet, layouts.ETHERNET, "Ethernet"),
    Header.VLAN: Decoder(link.vlan, layouts.VLAN, "VLAN"),
    Header.VN_TAG: Decoder(link.vn_tag, layouts.VN_TAG),
    Header.LLC: Decoder(link.llc, layouts.LLC, "LLC"),
    Header.MPLS: Decoder(link.mpls, layouts.MPLS, "MPLS"),
    Header.SLL: Decoder(partial(link.cooked, layouts.SLL), layouts.SLL, "SLL"),
    Header.SLL2: Decoder(partial(link.cooked, layouts.SLL2), layouts.SLL2, "SLL"),
    Header.LOOPBACK: Decoder(link.loopback, layouts.LOOPBACK, "Loopback"),
    Header.NFLOG: Decoder(link.nflog, layouts.NFLOG, "NFLOG"),
    Header.NFLOG_ATTRIBUTE: Decoder(link.nflog_attribute, layouts.NFLOG_ATTRIBUTE),
    Header.PPPOE: Decoder(link.pppoe, layouts.PPPOE, "PPPoE"),
    Header.PPP: Decoder(link.ppp, layouts.PPP, "PPP"),
    Header.CISCO_HDLC: Decoder(link.cisco_hdlc, layouts.CISCO_HDLC, "HDLC"),
    Header.RADIOTAP: Decoder(wifi.radiotap, layouts.RADIOTAP),
    Header.PPI: Decoder(wifi.ppi, layouts.PPI),
    Header.WIFI: Decoder(wifi.wifi, layouts.WIFI_CONTROL, "802.11"),
    Header.PADDED_WIFI: Decoder(partial(wifi.wifi, padded=True), layouts.WIFI_CONTROL, "802.11"),
    Header.ARP: Decoder(link.arp, layouts.ARP, "ARP"),
    Header.IP: Decoder(ip.either_version, layouts.IP_VERSION),
    Header.IPV4: Decoder(ip.ipv4, layouts.IPV4, "IPv4"),
    Header.IPV6: Decoder(ip.ipv6, layouts.IPV6, "IPv6"),
    Header.EXTENSION: Decoder(ip.extension, layouts.EXTENSION),
    Header.FRAGMENT: Decoder(ip.fragment, layouts.FRAGMENT_EXTENSION),
    Header.AUTHENTICATION: Decoder(ip.authentication, layouts.EXTENSION),
    Header.TCP: Decoder(transport.tcp, layouts.PORTS, "TCP"),
    Header.UDP: Decoder(transport.udp, layouts.PORTS, "UDP"),
    Header.ICMP: Decoder(partial(transport.icmp, transport.ICMP_ECHOES), layouts.ICMP, "ICMP"),
    Header.ICMPV6: Decoder(
        partial(transport.icmp, transport.ICMPV6_ECHOES), layouts.ICMP, "ICMPv6"
    ),
    Header.GRE: Decoder(tunnels.gre, layouts.GRE, "GRE"),
    Header.VXLAN: Decoder(tunnels.vxlan, layouts.VXLAN, "VXLAN"),
    Header.GENEVE: Decoder(tunnels.geneve, layouts.GENEVE, "Geneve"),
    Header.L2TP: Decoder(tunnels.l2tp, layouts.L2TP, "L2TP"),
    Header.ERSPAN_III: Decoder(tunnels.erspan_iii, layouts.ERSPAN_III, "ERSPAN"),
    Header.GTP: Decoder(tunnels.gtp, layouts.GTP, "GTP-U"),
    Header.GTP_EXTENSION: Decoder(tunnels.gtp_extension, layouts.GTP_EXTENSION),
}

_PROTOCOL_CODES = {name: code for code, name in enumerate(PROTOCOLS)}


def dissect(frames: Frames) -> PacketColumns:
    found = PacketColumns(frames)
    if frames.directions is not None:
        found.put(ALL, direction=frames.directions)
    steps = _merged(_link_layers(frames, found))
    for _ in range(limits.MAX_HEADERS):
        steps = _merged(step for header, cursor in steps for step in _decode(header, cursor, found))
    for _, cursor in steps:
        found.flag(problems.TOO_MANY_HEADERS, cursor.rows)
    return found


def _link_layers(frames: Frames, found: PacketColumns) -> Steps:
    # Some writers state a length on the wire that is less than what they captured.
    lengths = np.maximum(np.minimum(frames.wire_len, ip.MAX_PACKET_BYTES), frames.cap_len)
    positions = frames.starts, frames.starts + lengths, frames.starts + frames.cap_len
    for interface in frames.interfaces:
        rows = interface.rows
        if header := LINK_TYPES.get(interface.link_type):
            at, stated_end, captured_end = (position[rows] for position in positions)
            yield header, Cursor(frames.data, rows, at, stated_end, captured_end)
        else:
            found.flag(problems.UNKNOWN_LINK_TYPE, rows, link_type=interface.link_type)


def _decode(header: Header, cursor: Cursor, found: PacketColumns) -> Steps:
    if header == Header.UNOPENED:
        found.flag(problems.UNOPENED, cursor.rows)
        return iter(())
    decoder = DECODERS[header]
    cursor = found.require(cursor, cursor.holds(decoder.layout))
    if decoder.protocol:
        found.put(cursor.rows, protocol=_PROTOCOL_CODES[decoder.protocol])
    return decoder.decode(cursor, found)


def _merged(steps: Iterable[tuple[Header, Cursor]]) -> list[tuple[Header, Cursor]]:
    """Join paths that meet, so that a round's cost does not grow with the variety of packets."""
    meeting: defaultdict[tuple[Header, bool, bool], list[Cursor]] = defaultdict(list)
    for header, cursor in steps:
        if len(cursor):
            meeting[header, cursor.inside_ip, cursor.inner].append(cursor)
    return [(header, merge(cursors)) for (header, _, _), cursors in meeting.items()]
