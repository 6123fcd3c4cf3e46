"""Building captures byte by byte with `struct`, independently of the reader's layouts."""

import socket
import struct

import tracekit

EPOCH = 1_700_000_000
MACS = bytes.fromhex("020000000002 020000000001")


def ethernet(ether_type, body):
    return MACS + struct.pack(">H", ether_type) + body


def ipv4(protocol, body, src="10.0.0.1", dst="10.0.0.2", fragment=0, options=b"", ttl=64):
    size = 20 + len(options)
    head = struct.pack(">BxHHHBBxx", 0x40 | size // 4, size + len(body), 7, fragment, ttl, protocol)
    return head + socket.inet_aton(src) + socket.inet_aton(dst) + options + body


def ipv6(protocol, body, src="2001:db8::1", dst="2001:db8::2"):
    addresses = b"".join(socket.inet_pton(socket.AF_INET6, each) for each in (src, dst))
    return struct.pack(">IHBB", 6 << 28, len(body), protocol, 64) + addresses + body


def udp(body=b"hello", src=40001, dst=40002):
    return struct.pack(">HHHxx", src, dst, 8 + len(body)) + body


def tcp(body=b"hello"):
    return struct.pack(">HHIIHH4x", 40001, 40002, 0xF0000001, 0xF0000002, 0x5018, 512) + body


DATAGRAM = ipv4(17, udp())
FRAME = ethernet(0x0800, DATAGRAM)


def record(packet, microseconds=0, snap_len=None):
    seconds, fraction = divmod(microseconds, 10**6)
    kept = packet[:snap_len]
    return struct.pack("<IIII", EPOCH + seconds, fraction, len(kept), len(packet)) + kept


def pcap(records, link_type=1):
    return struct.pack("<IHH8xII", 0xA1B2C3D4, 2, 4, 0, link_type) + b"".join(records)


def padded(data):
    return data + bytes(-len(data) % 4)


def block(kind, body, options=()):
    body = padded(body)
    for code, value in options:
        body += struct.pack("<HH", code, len(value)) + padded(value)
    size = struct.pack("<I", 12 + len(body))
    return struct.pack("<I", kind) + size + body + size


def section(major=1):
    return block(0x0A0D0D0A, struct.pack("<IHHq", 0x1A2B3C4D, major, 0, -1))


def interface(*options, link_type=1):
    return block(1, struct.pack("<HxxI", link_type, 0), options)


def enhanced(ticks, *options, number=0, packet=FRAME):
    head = struct.pack("<5I", number, *divmod(ticks, 1 << 32), len(packet), len(packet))
    return block(6, head + packet, options)


def statistics(*options, number=0):
    return block(5, struct.pack("<I8x", number), options)


def load(folder, content, name="test.pcap"):
    (folder / name).write_bytes(content)
    return tracekit.load(folder / name)


def column(trace, name, table="packets"):
    return trace.table(table)[name].to_pylist()


def diagnostics(trace):
    rows = trace.table("diagnostics").to_pylist()
    return {row["code"]: row for row in rows if row["code"].startswith("pcap_")}
