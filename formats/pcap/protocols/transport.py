"""TCP, UDP and ICMP. The packet that an ICMP error quotes is payload, and no inner layer."""

import numpy as np

from tracekit.columns.arrow import Array, Mask
from tracekit.formats.binary.layout import fields_of, size_of
from tracekit.formats.pcap.protocols import layouts
from tracekit.formats.pcap.protocols.columns import CUT_SCALE, PacketColumns
from tracekit.formats.pcap.protocols.cursor import WORD_BYTES, Cursor, Steps, kept
from tracekit.formats.pcap.protocols.tunnels import tunnel_steps

MIN_TCP_BYTES = 20
DNS_PORT = 53
FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
END_OF_OPTIONS, NO_OPERATION, WINDOW_SCALE = 0, 1, 3
TCP_OPTIONS = {2: layouts.TCP_MSS, WINDOW_SCALE: layouts.TCP_SCALE, 5: layouts.TCP_SACK}
# Two fillers and a timestamp, which are the only options of most segments.
TIMESTAMP_START, TIMESTAMP_BYTES = 0x0101080A, 12
# RFC 7323 says to read a larger scale as this.
LARGEST_SCALE = 14
# From change_cipher_spec to application_data, in SSL 3.0 to TLS 1.3, at RFC 5246's longest.
TLS_TYPES, TLS_VERSIONS, TLS_LENGTHS = range(20, 24), range(0x300, 0x305), range(1, 2**14 + 2049)
# Versions 1 and 2; and by their first two bytes, the drafts, Google's and Meta's.
QUIC_VERSIONS, QUIC_FAMILIES = (1, 0x6B3343CF), (0xFF00, 0x5130, 0xFACE)
# A short header shows too little to go by, except on HTTP/3's port. RFC 9000 gives its least size.
QUIC_PORT, SHORTEST_QUIC = 443, 21
ICMP_ECHOES = (8, 0)
ICMPV6_ECHOES = (128, 129)
UNREACHABLE, UNREACHABLE_V6, FRAGMENTATION_NEEDED = 3, 1, 4


def tcp(cursor: Cursor, found: PacketColumns) -> Steps:
    _put_ports(cursor, found)
    cursor = found.require(cursor, cursor.holds(layouts.TCP))
    header = cursor.read(layouts.TCP)
    seq, ack, flags, words = header.columns("seq", "ack", "flags", "header_words")
    found.put_layer(cursor, tcp_seq=seq, tcp_ack=ack, tcp_flags=flags)
    longer = cursor.where(cursor.holds(layouts.TCP_WINDOW))
    found.put(longer.rows, tcp_window=longer.read(layouts.TCP_WINDOW)["window"])
    sizes = words * WORD_BYTES
    rest = cursor.skip(sizes)
    sound = (sizes >= MIN_TCP_BYTES) & (rest.at <= rest.stated_end)
    start = cursor.read(layouts.TCP_OPTIONS_START, MIN_TCP_BYTES)["word"]
    usual = (sizes == MIN_TCP_BYTES + TIMESTAMP_BYTES) & (start == TIMESTAMP_START)
    if (unusual := sound & ~usual & (sizes > MIN_TCP_BYTES)).any():
        options = cursor.where(unusual).skip(MIN_TCP_BYTES).ending_at(rest.at[unusual])
        _put_options(options, flags[unusual] & SYN != 0, found)
    rest = found.require(rest, sound)
    _put_payload(rest, found)
    _put_tls(rest, found)
    return iter(())


def _put_options(cursor: Cursor, is_syn: Mask, found: PacketColumns) -> None:
    """Walk the options of many headers together, one option in each round."""
    is_cut = cursor.captured_end < cursor.stated_end
    found.put(cursor.where(is_syn & is_cut).rows, _tcp_scale=CUT_SCALE)
    while len(cursor := cursor.where(cursor.holds(layouts.TCP_OPTION))):
        option = cursor.read(layouts.TCP_OPTION)
        kinds, sizes = option["kind"], option["size"]
        for kind, layout in TCP_OPTIONS.items():
            if (chosen := kinds == kind).any():
                whole = cursor.where(chosen & (sizes >= size_of(layout)) & cursor.holds(layout))
                # The fields after the kind and the size are named as their columns are.
                values = {name: whole.read(layout)[name] for name in list(fields_of(layout))[2:]}
                if kind == WINDOW_SCALE:
                    values["_tcp_scale"] = np.minimum(values["_tcp_scale"], LARGEST_SCALE)
                found.put(whole.rows, **values)
        steps = np.where(kinds == NO_OPERATION, 1, sizes)
        cursor = cursor.skip(steps).where((kinds != END_OF_OPTIONS) & (steps > 0))


def _put_tls(cursor: Cursor, found: PacketColumns) -> None:
    types = cursor.read(layouts.TLS_RECORD)["type"]
    cursor = cursor.where(_within(types, TLS_TYPES) & cursor.holds(layouts.TLS_RECORD))
    record = cursor.read(layouts.TLS_RECORD)
    lengths = record["length"]
    fits = _within(record["version"], TLS_VERSIONS) & _within(lengths, TLS_LENGTHS)
    found.put(cursor.where(fits).rows, _tls_type=record["type"][fits], _tls_length=lengths[fits])


def _within(values: Array, bounds: range) -> Mask:
    return (values >= bounds.start) & (values < bounds.stop)


def _put_quic(cursor: Cursor, on_its_port: Mask, possible: Mask, found: PacketColumns) -> None:
    header = cursor.read(layouts.QUIC)
    is_quic = on_its_port & (header["fixed"] == 1)
    if (is_long := header["long"] == 1).any():
        versions = header["version"][is_long]
        is_quic[is_long] = np.isin(versions, QUIC_VERSIONS) | np.isin(versions >> 16, QUIC_FAMILIES)
        # An end may clear the fixed bit (RFC 9287), but so does RTP, whose counters pass 1.
        is_quic[is_long] &= (header["fixed"][is_long] == 1) | on_its_port[is_long]
    possible = possible & cursor.holds(layouts.QUIC)
    is_quic &= possible & (cursor.stated_end - cursor.at >= SHORTEST_QUIC)
    found.put(cursor.where(is_quic).rows, _quic=1)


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
    _put_quic(rest, (src_ports == QUIC_PORT) | (dst_ports == QUIC_PORT), ~is_dns, found)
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
    _put_rejected_port(cursor, types, echo_types == ICMPV6_ECHOES, found)
    return iter(())


def _put_rejected_port(cursor: Cursor, types: Array, is_v6: bool, found: PacketColumns) -> None:
    errors = cursor.where(types == (UNREACHABLE_V6 if is_v6 else UNREACHABLE))
    if is_v6:
        quoted = errors.past(layouts.ICMP).past(layouts.IPV6)
    else:
        quoted = errors.where(errors.read(layouts.ICMP)["code"] != FRAGMENTATION_NEEDED)
        quoted = quoted.past(layouts.ICMP)
        quoted = quoted.skip(WORD_BYTES * quoted.read(layouts.IPV4)["header_words"])
    quoted = quoted.where(quoted.holds(layouts.PORTS))
    found.put(quoted.rows, _rejected_port=quoted.read(layouts.PORTS)["src_port"])


def _put_ports(cursor: Cursor, found: PacketColumns) -> tuple[Array, Array]:
    src_ports, dst_ports = cursor.read(layouts.PORTS).columns("src_port", "dst_port")
    found.put_layer(cursor, src_port=src_ports, dst_port=dst_ports)
    return src_ports, dst_ports


def _put_payload(cursor: Cursor, found: PacketColumns) -> None:
    found.put_layer(cursor, payload_len=found.put_payload(cursor))


def _put_dns(cursor: Cursor, found: PacketColumns) -> None:
    header = cursor.read(layouts.DNS)
    found.put(cursor.rows, _dns_id=header["id"], _dns_reply=header["reply"])
