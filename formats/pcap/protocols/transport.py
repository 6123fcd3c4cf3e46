"""TCP, UDP and ICMP. The packet that an ICMP error quotes is payload, and gives no ports."""

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.binary.layout import size_of
from tracekit.formats.pcap.protocols import layouts
from tracekit.formats.pcap.protocols.columns import PacketColumns
from tracekit.formats.pcap.protocols.cursor import WORD_BYTES, Cursor, Steps, kept
from tracekit.formats.pcap.protocols.tunnels import tunnel_steps

MIN_TCP_BYTES = 20
DNS_PORT = 53
ICMP_ECHOES = (8, 0)
ICMPV6_ECHOES = (128, 129)


def tcp(cursor: Cursor, found: PacketColumns) -> Steps:
    _put_ports(cursor, found)
    cursor = found.require(cursor, cursor.holds(layouts.TCP))
    header = cursor.read(layouts.TCP)
    found.put_layer(cursor, tcp_seq=header["seq"], tcp_ack=header["ack"], tcp_flags=header["flags"])
    sizes = header["header_words"] * WORD_BYTES
    rest = cursor.skip(sizes)
    _put_payload(
        found.require(rest, (sizes >= MIN_TCP_BYTES) & (rest.at <= rest.stated_end)), found
    )
    return iter(())


def udp(cursor: Cursor, found: PacketColumns) -> Steps:
    src_ports, dst_ports = _put_ports(cursor, found)
    whole = cursor.holds(layouts.UDP)
    cursor = found.require(cursor, whole)
    src_ports, dst_ports = kept(src_ports, whole), kept(dst_ports, whole)
    # The UDP length is 0 in a jumbogram, and in a first fragment it covers the other pieces too.
    lengths = cursor.read(layouts.UDP)["len"]
    ends = cursor.at + lengths
    has_trailer = (ends < cursor.stated_end) & (lengths >= size_of(layouts.UDP))
    if has_trailer.any():
        cursor = cursor.ending_at(np.where(has_trailer, ends, cursor.stated_end))
    rest = cursor.past(layouts.UDP)
    _put_payload(rest, found)
    is_dns = (src_ports == DNS_PORT) | (dst_ports == DNS_PORT)
    if is_dns.any():
        _put_dns(rest.where(is_dns & rest.holds(layouts.DNS)), found)
    # A resolver may happen to ask from a tunnel's port.
    others = ~is_dns
    return tunnel_steps(rest.where(others), kept(src_ports, others), kept(dst_ports, others))


def icmp(echo_types: tuple[int, int], cursor: Cursor, found: PacketColumns) -> Steps:
    types = cursor.read(layouts.ICMP)["type"]
    found.put(cursor.rows, _icmp_type=types)
    echoes = cursor.where(np.isin(types, echo_types))
    header = echoes.read(layouts.ICMP)
    found.put(echoes.rows, _echo_id=header["id"], _echo_seq=header["seq"])
    _put_payload(cursor.past(layouts.ICMP), found)
    return iter(())


def _put_ports(cursor: Cursor, found: PacketColumns) -> tuple[Array, Array]:
    header = cursor.read(layouts.PORTS)
    src_ports, dst_ports = header["src_port"], header["dst_port"]
    found.put_layer(cursor, src_port=src_ports, dst_port=dst_ports)
    return src_ports, dst_ports


def _put_payload(cursor: Cursor, found: PacketColumns) -> None:
    found.put_layer(cursor, payload_len=found.put_payload(cursor))


def _put_dns(cursor: Cursor, found: PacketColumns) -> None:
    header = cursor.read(layouts.DNS)
    found.put(cursor.rows, _dns_id=header["id"], _dns_reply=header["reply"])
