"""Constructed packet captures, packed with `struct` so that the reader's layouts have no say.

From the bottom up: headers, the records and blocks of a file, a `Flow` of frames, a `Wire` that
several points see at chosen times, and a `Tap` of TCP connections that keep their own numbers.
"""

import socket
import struct
from collections import defaultdict

import tracekit

US, MS, S = 10**3, 10**6, 10**9
EPOCH = 1_700_000_000
START_NS = EPOCH * S
MACS = bytes.fromhex("020000000002 020000000001")
CLIENT, SERVER = "192.0.2.2", "192.0.2.10"
CLIENT6, SERVER6 = "2001:db8::2", "2001:db8::10"
FIN, SYN, RST, PSH, ACK = 0x01, 0x02, 0x04, 0x08, 0x10


def ethernet(ether_type, body):
    return MACS + struct.pack(">H", ether_type) + body


def ipv4(protocol, body, src="10.0.0.1", dst="10.0.0.2", fragment=0, options=b"", ttl=64, ip_id=7):
    size = 20 + len(options)
    fields = 0x40 | size // 4, size + len(body), ip_id, fragment, ttl, protocol
    addresses = socket.inet_aton(src) + socket.inet_aton(dst)
    return struct.pack(">BxHHHBBxx", *fields) + addresses + options + body


def ipv6(protocol, body, src="2001:db8::1", dst="2001:db8::2"):
    addresses = b"".join(socket.inet_pton(socket.AF_INET6, each) for each in (src, dst))
    return struct.pack(">IHBB", 6 << 28, len(body), protocol, 64) + addresses + body


def udp(body=b"hello", src=40001, dst=40002):
    return struct.pack(">HHHxx", src, dst, 8 + len(body)) + body


def tcp(
    body=b"hello", src=40001, dst=40002, seq=0xF0000001, ack=0xF0000002, flags=PSH | ACK, sack=None
):
    options = struct.pack(">4B2I", 1, 1, 5, 10, *sack) if sack else b""
    fields = src, dst, seq % 2**32, ack % 2**32, 5 + len(options) // 4 << 12 | flags, 65535
    return struct.pack(">HHIIHH4x", *fields) + options + body


DATAGRAM = ipv4(17, udp())
FRAME = ethernet(0x0800, DATAGRAM)


def record(packet, ticks=0, snap_len=None, ticks_per_second=10**6):
    """A record of a pcap, `ticks` after `EPOCH`."""
    seconds, fraction = divmod(ticks, ticks_per_second)
    kept = packet[:snap_len]
    return struct.pack("<IIII", EPOCH + seconds, fraction, len(kept), len(packet)) + kept


def pcap(records, link_type=1, snap_len=0, ticks_per_second=10**6):
    magic = {10**6: 0xA1B2C3D4, 10**9: 0xA1B23C4D}[ticks_per_second]
    return struct.pack("<IHH8xII", magic, 2, 4, snap_len, link_type) + b"".join(records)


def padded(data):
    return data + bytes(-len(data) % 4)


def block(kind, body, options=()):
    """A block of a pcapng. Each option is a code and its bytes."""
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


def load(folder, content, name="test.pcap", **options):
    (folder / name).write_bytes(content)
    return tracekit.load(folder / name, **options)


class Flow:
    """Makes the Ethernet frames of one direction. IPv4 ids count up unless one is given."""

    def __init__(self, src=CLIENT, dst=SERVER, src_port=40000, dst_port=9000, first_id=1):
        self._ends, self._ports, self._next_id = (src, dst), (src_port, dst_port), first_id

    def reverse(self):
        return Flow(*self._ends[::-1], *self._ports[::-1], first_id=30000)

    def udp(self, payload, **ip):
        return self._frame(17, udp(payload, *self._ports), **ip)

    def dns(self, number, reply=False):
        return self.udp(struct.pack(">HH8x", number, 0x8180 if reply else 0x0100))

    def echo(self, number, reply=False):
        return self._frame(1, struct.pack(">B3xHH16x", 0 if reply else 8, 7, number))

    def tcp(self, seq, ack, payload=b"", flags=ACK, sack=None, **ip):
        """`payload` is bytes, or a number of zeros."""
        return self._frame(6, tcp(bytes(payload), *self._ports, seq, ack, flags, sack), **ip)

    def _frame(self, protocol, body, ip_id=None):
        if ":" in self._ends[0]:
            return ethernet(0x86DD, ipv6(protocol, body, *self._ends))
        ip_id = self._next_id % 2**16 if ip_id is None else ip_id
        self._next_id += 1
        return ethernet(0x0800, ipv4(protocol, body, *self._ends, ip_id=ip_id))


def numbered(number, rest=b""):
    return struct.pack("!I", number) + rest.ljust(60)


class Wire:
    """Collects what each point sees. A point is an interface of one machine, or `machine/name`."""

    def __init__(self, folder):
        self._folder = folder
        self._seen = defaultdict(list)

    def see(self, frame, **times):
        """Times are in ns from `START_NS`. None means that the point did not see it."""
        for point, time in times.items():
            if time is not None:
                self._seen[point].append((time, frame))

    def write(self, **snap_lengths):
        for point, seen in self._seen.items():
            path, snap_len = self._folder / f"{point}.pcap", snap_lengths.get(point, 65535)
            seen.sort(key=lambda each: each[0])
            records = (record(frame, time, snap_len, ticks_per_second=S) for time, frame in seen)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(pcap(records, snap_len=snap_len, ticks_per_second=S))
        return self._folder


class Tap:
    """One point's view of TCP connections. A test may reorder, repeat or lose its `packets`."""

    # Each packet is captured this long after the one before.
    STEP_US = 10

    def __init__(self):
        self.packets = []
        self._connections = self._taken = 0

    def connect(
        self,
        port=8080,
        client="10.0.0.1",
        server="10.0.0.2",
        seq=None,
        handshake=True,
        client_port=None,
    ):
        self._connections += 1
        number = self._connections
        seq = number * 2654435761 % 2**32 if seq is None else seq
        flow = Flow(client, server, client_port or 30000 + number % 30000, port)
        connection = Connection(End(self, flow, seq), End(self, flow.reverse(), seq ^ 0x5A5A5A))
        if handshake:
            connection.open()
        return connection

    def take(self, header=False, snap_len=None):
        """Remove the packets so far, and return them as the records of a pcap."""
        records = [
            record(packet, index * self.STEP_US, snap_len)
            for index, packet in enumerate(self.packets, self._taken)
        ]
        self._taken += len(records)
        self.packets = []
        return pcap(records) if header else b"".join(records)

    def load(self, folder, snap_len=None, **options):
        return load(folder, self.take(header=True, snap_len=snap_len), "wire.pcap", **options)


class End:
    def __init__(self, tap, flow, seq):
        self.tap, self.flow, self.seq, self.peer = tap, flow, seq, None

    def send(self, data, flags=ACK, size=None):
        """Return the indices in `tap.packets` of the segments that carry `data`."""
        first, size = len(self.tap.packets), size or len(data) or 1
        for start in range(0, len(data) or 1, size):
            part, ack = data[start : start + size], self.peer.seq if flags & ACK else 0
            self.tap.packets.append(self.flow.tcp(self.seq, ack, part, flags))
            self.seq += len(part) + bool(flags & (SYN | FIN))
        return range(first, len(self.tap.packets))


class Connection:
    def __init__(self, client, server):
        self.client, self.server = client, server
        client.peer, server.peer = server, client
        self.ask, self.answer = client.send, server.send

    def open(self):
        self.client.send(b"", SYN)
        self.server.send(b"", SYN | ACK)

    def close(self):
        self.server.send(b"", FIN | ACK)
        self.client.send(b"", FIN | ACK)


def get(path, *headers, method="GET"):
    return "\r\n".join([f"{method} {path} HTTP/1.1", "Host: shop", *headers, "", ""]).encode()


def reply(code=200, body=b"fine"):
    return b"HTTP/1.1 %d X\r\nContent-Length: %d\r\n\r\n%b" % (code, len(body), body)
