"""Headers that the corpus lacks, and the private columns."""

import gzip
import ipaddress
import random
import struct

import pytest

from tests.pcap import tshark
from tests.pcap.reading import column, diagnostics
from tests.support import internals, pcaps
from tests.support.environment import run_peer
from tests.support.pcaps import DATAGRAM, FRAME, MACS, ethernet, ipv4, ipv6, tcp, udp

SEGMENT6 = ipv6(6, tcp())
SNAP = bytes.fromhex("aaaa03 000000 0800") + DATAGRAM
VXLAN = bytes.fromhex("08000000 00002a00")
L2TP = struct.pack(">HHHH4xH3x", 0x4A02, 19 + len(DATAGRAM), 1, 1, 3)
ADDRESSES = bytes(2) + MACS + MACS[:6] + bytes(2)
WIFI = b"\x08\x01" + ADDRESSES + SNAP


def over_ipv4(protocol, body, **fields):
    return ethernet(0x0800, ipv4(protocol, body, "192.0.2.1", "192.0.2.2", **fields))


def gtp(flags, body):
    return over_ipv4(17, udp(struct.pack(">BBHI", flags, 255, len(body), 9) + body, dst=2152))


# Each is a link type and a packet that ends in TCP or UDP to port 40002.
STACKS = {
    "three tags": (1, ethernet(0x88A8, bytes.fromhex("00018100 00028100 00030800") + DATAGRAM)),
    "two labels": (1, ethernet(0x8847, bytes.fromhex("00010040 00020140") + SEGMENT6)),
    "802.3 with SNAP": (1, ethernet(len(SNAP), SNAP)),
    "IPv4 options": (1, over_ipv4(6, tcp(), options=b"\1" * 8)),
    "AH over IPv4": (1, over_ipv4(51, bytes([6, 4]) + bytes(22) + tcp())),
    "bytes after UDP": (1, over_ipv4(17, udp() + b"surplus")),
    "IPv6 in IPv4": (1, over_ipv4(41, SEGMENT6)),
    "IPv4 in IPv6": (1, ethernet(0x86DD, ipv6(4, DATAGRAM))),
    "GRE with every field": (1, over_ipv4(47, b"\xb0\0\x65\x58" + bytes(12) + FRAME)),
    "ERSPAN I": (1, over_ipv4(47, b"\0\0\x88\xbe" + FRAME)),
    "ERSPAN II": (1, over_ipv4(47, b"\x10\0\x88\xbe" + bytes(4) + b"\x10" + bytes(7) + FRAME)),
    "ERSPAN III": (1, over_ipv4(47, b"\x10\0\x22\xeb" + bytes(4) + b"\x20" + bytes(11) + FRAME)),
    "ERSPAN III with a platform's header": (
        1,
        over_ipv4(
            47, b"\x10\0\x22\xeb" + bytes(4) + b"\x20" + bytes(10) + b"\1" + bytes(8) + FRAME
        ),
    ),
    "GRE in UDP": (1, over_ipv4(17, udp(b"\0\0\x08\0" + DATAGRAM, dst=4754))),
    "GTP-U": (1, gtp(0x30, DATAGRAM)),
    "GTP-U with a number": (1, gtp(0x32, b"\0\1\0\0" + SEGMENT6)),
    "GTP-U with extensions": (1, gtp(0x34, b"\0\0\0\x40\1\0\0\x85\1\x10\1\0" + DATAGRAM)),
    "VN-Tag": (1, ethernet(0x8926, bytes(4) + b"\x08\0" + DATAGRAM)),
    "PPTP": (1, over_ipv4(47, b"\x30\x81\x88\x0b\0\x22" + bytes(10) + b"\x21" + DATAGRAM)),
    "L2TP with every field": (1, over_ipv4(17, udp(L2TP + b"\0\x21" + DATAGRAM, src=1701))),
    "VXLAN-GPE": (1, over_ipv4(17, udp(b"\x0c\0\0\x02" + bytes(4) + SEGMENT6, dst=4790))),
    "a tunnel in a tunnel": (
        1,
        over_ipv4(4, ipv4(17, udp(VXLAN + ethernet(0x86DD, SEGMENT6), dst=4789))),
    ),
    "loop": (108, struct.pack(">I", 24) + SEGMENT6),
    "big-endian null": (0, struct.pack(">I", 2) + DATAGRAM),
    "FreeBSD null": (0, struct.pack("<I", 28) + SEGMENT6),
    "raw IPv4": (228, DATAGRAM),
    "PPP without address": (9, b"\0\x57" + SEGMENT6),
    "PPP in HDLC": (50, b"\xff\x03\0\x21" + DATAGRAM),
    "bare PPPoE": (51, struct.pack(">BxHHH", 0x11, 1, len(DATAGRAM) + 2, 0x21) + DATAGRAM),
    "Cisco HDLC": (104, b"\x0f\0\x08\0" + DATAGRAM),
    "Wi-Fi": (105, WIFI),
    "Wi-Fi with every field": (105, b"\x88\x83" + ADDRESSES + MACS[:6] + bytes(6) + SNAP),
    "A-MSDU": (105, b"\x88\x01" + ADDRESSES + b"\x80\0" + ethernet(len(SNAP), SNAP)),
    "radiotap": (127, struct.pack("<xxHI", 8, 0) + WIFI),
    "padded radiotap": (
        127,
        struct.pack("<xxHII12xB", 25, 0x80000003, 0, 0x20)
        + b"\x88\x01"
        + ADDRESSES
        + bytes(4)
        + SNAP,
    ),
    "PPI": (192, struct.pack("<xxHI", 8, 105) + WIFI),
}


def rows_of(folder, *packets, link_type=1, snap_len=None):
    records = [pcaps.record(packet, snap_len=snap_len) for packet in packets]
    trace = pcaps.load(folder, pcaps.pcap(records, link_type))
    return [row for batch in trace._tables.batches("packets") for row in batch.to_pylist()], trace


def test_every_stack_equals_tsharks(tmp_path):
    blocks = [pcaps.interface(link_type=link_type) for link_type, _ in STACKS.values()]
    for number, (_, packet) in enumerate(STACKS.values()):
        blocks.append(pcaps.enhanced(number, number=number, packet=packet))
    trace = pcaps.load(tmp_path, pcaps.section() + b"".join(blocks))
    rows = trace.table("packets").select(tshark.COLUMNS).to_pylist()
    expected = tshark.packets(tmp_path / "test.pcap")
    assert dict(zip(STACKS, rows, strict=True)) == dict(zip(STACKS, expected, strict=True))
    assert {row["inner_dst_port"] or row["dst_port"] for row in rows} == {40002}
    assert not diagnostics(trace)


@pytest.mark.parametrize("name", STACKS)
def test_a_short_snap_length_leaves_fields_null_but_never_wrong(name, tmp_path):
    link_type, packet = STACKS[name]
    records = [pcaps.record(packet, snap_len=size) for size in range(len(packet) + 1)]
    trace = pcaps.load(tmp_path, pcaps.pcap(records, link_type))
    *cut, whole = trace.table("packets").select(tshark.LAYER_COLUMNS).to_pylist()
    assert len(cut) == len(packet)
    for row in cut:
        # The protocol number is that of the last header that was reached.
        wrong = {column for column, value in row.items() if value not in (None, whole[column])}
        assert wrong <= {"ip_proto"}
    assert diagnostics(trace)["pcap_bad_header"]["severity"] == "info"


def test_later_fragments_and_quoted_packets_give_no_ports(tmp_path):
    unreachable = over_ipv4(1, b"\x03\x03" + bytes(6) + DATAGRAM)
    pieces = over_ipv4(17, udp(), fragment=0x2000), over_ipv4(17, udp(), fragment=185)
    rows, _ = rows_of(tmp_path, *pieces, unreachable, ethernet(0x0806, bytes(28)))
    columns = ("protocol", "src", "src_port", "inner_src", "_fragment_offset")
    assert [tuple(row[column] for column in columns) for row in rows] == [
        ("UDP", "192.0.2.1", 40001, None, 0),
        ("IPv4", "192.0.2.1", None, None, 1480),
        ("ICMP", "192.0.2.1", None, None, None),
        ("ARP", None, None, None, None),
    ]


def test_encrypted_wifi_is_not_decoded(tmp_path):
    [row], _ = rows_of(tmp_path, b"\x08\x41" + WIFI[2:], link_type=105)
    assert (row["protocol"], row["src"]) == ("802.11", None)


def test_what_is_left_unopened_is_counted(tmp_path):
    wrapped = over_ipv4(50, bytes(40)), over_ipv4(47, b"\0\0\x89\x4f" + FRAME)
    _, trace = rows_of(tmp_path, *wrapped, ethernet(0x88E5, FRAME), ethernet(0x88CC, b""), FRAME)
    assert diagnostics(trace)["pcap_unopened"]["count"] == 3


def with_options(options, flags=pcaps.SYN):
    segment = bytearray(tcp(options, flags=flags))
    segment[12] = 0x50 + (len(options) << 2)
    return over_ipv4(6, bytes(segment), ttl=9)


def test_tcp_options_equal_tsharks(tmp_path):
    stamp, sack = b"\x08\x0a" + bytes(8), struct.pack(">BB4I", 5, 18, 2**32 - 1, 7, 8, 9)
    syn = with_options(b"\2\4\x05\xb4\4\2" + stamp + b"\1\3\3\7")
    packets = [syn, MACS + b"\x88\xa8\xe0\x05\x81\0\0\6" + syn[12:], with_options(b"")]
    packets += [with_options(b"\3\3\0\0\2\4\1\1"), with_options(b"\x63\0\3\3\7\1\1\1")]
    packets.append(with_options(b"\1\1" + stamp + b"\1\1" + sack, pcaps.ACK))
    fields = {
        "vlan": "vlan.id",
        "ttl": "ip.ttl",
        "tcp_window": "tcp.window_size_value",
        "_tcp_mss": "tcp.options.mss_val",
        "_tcp_scale": "tcp.options.wscale.shift",
        "_sack_left": "tcp.options.sack_le",
        "_sack_right": "tcp.options.sack_re",
    }
    rows, _ = rows_of(tmp_path, *packets)
    options = ["-otcp.relative_sequence_numbers:FALSE", "-Tfields", "-Eoccurrence=f"]
    options += [f"-e{field}" for field in fields.values()]
    lines = run_peer("tshark", "-nr", tmp_path / "test.pcap", *options).splitlines()
    expected = [[int(text) if text else None for text in line.split("\t")] for line in lines]
    # tshark has another field for an 802.1ad tag.
    expected[1][0] = 5
    assert [[row[name] for name in fields] for row in rows] == expected
    [cut], _ = rows_of(tmp_path, syn, snap_len=68)
    assert (cut["_tcp_mss"], cut["_tcp_scale"]) == (1460, -1)


def test_tls_and_quic_are_marked(tmp_path):
    segments = b"\x17\3\3\x40\x11", b"\x17\3\3\xff\xff", b"\x17\3"
    datagrams = [(b"\xc3\0\0\0\1", 8443), (b"\x41", 443), (b"\x41", 8443), (b"\x80\0\0\0\1", 5004)]
    packets = [over_ipv4(6, tcp(body)) for body in segments]
    packets += [over_ipv4(17, udp(body + bytes(30), dst=port)) for body, port in datagrams]
    rows, _ = rows_of(tmp_path, *packets)
    records = [(row["_tls_type"], row["_tls_length"]) for row in rows[:3]]
    assert records == [(23, 16401), (None, None), (None, None)]
    assert [row["_quic"] for row in rows[3:]] == [True, True, None, None]


def tagged(frame, vlan):
    return MACS + struct.pack(">HH", 0x8100, vlan) + frame[12:]


def in_vxlan(frame, network):
    return over_ipv4(17, udp(struct.pack(">II", 8 << 24, network << 8) + frame, dst=4789))


@pytest.mark.parametrize("wrap", [tagged, in_vxlan])
@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
def test_ids_tell_flows_apart_unless_one_spans_them(tmp_path, monkeypatch, wrap, chunk_bytes):
    internals.patch(monkeypatch, pcap_chunk_bytes=chunk_bytes)

    def exchange(seq):
        flow = pcaps.Flow()
        return flow.tcp(seq, 50, b"ask"), flow.reverse().tcp(50, seq + 3, b"answer")

    (a, b), (c, d), (e, f), (g, h) = map(exchange, (100, 200, 300, 400))
    tenants = wrap(a, 1), wrap(c, 2), wrap(b, 1), wrap(d, 2)
    one_way, seen_twice = (wrap(e, 3), wrap(f, 4)), (g, wrap(g, 5), wrap(h, 5), h)
    rows, _ = rows_of(tmp_path, *tenants, *one_way, *seen_twice)
    assert [row["_segment"] for row in rows] == [1, 2, 1, 2, 3, 3, 0, 0, 0, 0]


def test_an_unknown_link_type_keeps_time_and_length(tmp_path):
    [row], trace = rows_of(tmp_path, FRAME, link_type=147)
    assert (row["raw_ts"], row["len"], row["protocol"]) == (pcaps.EPOCH * 10**9, len(FRAME), None)
    assert "147" in diagnostics(trace)["pcap_unknown_link_type"]["message"]


def test_nesting_is_decoded_up_to_its_limit(tmp_path):
    def nested(count):
        return MACS + b"\x81\0\0\1" * count + b"\x08\0" + DATAGRAM

    rows, trace = rows_of(tmp_path, nested(61), nested(62), nested(5000))
    assert [row["protocol"] for row in rows] == ["UDP", "IPv4", "VLAN"]
    assert diagnostics(trace)["pcap_too_many_headers"]["count"] == 2


def test_the_fingerprint_survives_nat_tunnels_and_snap_lengths(tmp_path):
    body = bytes(range(200))
    plain = over_ipv4(17, udp(body))
    translated = ethernet(0x86DD, ipv6(17, udp(body, src=5)))
    tunnelled = over_ipv4(17, udp(VXLAN + plain, dst=4789))
    other = over_ipv4(17, udp(body[:23] + b"x" + body[24:]))
    rows, _ = rows_of(tmp_path, plain, translated, tunnelled, other, snap_len=128)
    *same, different = [row["_fingerprint"] for row in rows]
    assert len(set(same)) == 1
    assert different not in (None, same[0])
    [just_enough], _ = rows_of(tmp_path, plain, snap_len=42 + 24)
    [too_short], _ = rows_of(tmp_path, plain, snap_len=42 + 23)
    assert (just_enough["_fingerprint"], too_short["_fingerprint"]) == (same[0], None)


def test_columns_for_matching(tmp_path):
    ping = ethernet(0x0800, ipv4(1, struct.pack(">B3xHH", 8, 0xABCD, 9), ttl=3))
    answer = udp(struct.pack(">HH8x", 0x1234, 0x8180), src=53, dst=4789)
    (echo, dns), _ = rows_of(
        tmp_path, over_ipv4(17, udp(VXLAN + ping, dst=4789)), over_ipv4(17, answer)
    )
    assert [echo[name] for name in ("_icmp_type", "_echo_id", "_echo_seq")] == [8, 0xABCD, 9]
    assert (echo["_ttl"], echo["_link_len"], echo["_dns_id"]) == (3, 14, None)
    assert (echo["_src_mac"], echo["_dst_mac"]) == (0x020000000001, 0x020000000002)
    assert (dns["protocol"], dns["_dns_id"], dns["_dns_reply"]) == ("UDP", 0x1234, True)


def test_address_text(tmp_path):
    generator = random.Random(1)
    four = [str(ipaddress.IPv4Address(generator.getrandbits(32))) for _ in range(2000)]
    six = ["::", "::1", "1::", "1:0:0:2::3", "1:0:2:3:4:5:6:7", "::ffff:1.2.3.4"]
    packets = [ipv4(17, udp(), src) for src in four] + [ipv6(17, udp(), src) for src in six]
    rows, _ = rows_of(tmp_path, *packets, link_type=101)
    assert [row["src"] for row in rows] == four + six


@pytest.mark.parametrize(
    ("name", "interface"),
    [("vif1.0.pcap.gz", "vif1.0"), ("eth0.100", "eth0.100"), ("é 0.PCAP3", "é 0")],
)
def test_the_interface_is_named_after_the_file(name, interface, tmp_path):
    trace = pcaps.load(tmp_path, gzip.compress(pcaps.pcap([pcaps.record(FRAME)])), name)
    assert column(trace, "interface") == [interface]
