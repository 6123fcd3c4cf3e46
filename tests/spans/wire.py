"""TCP conversations written packet by packet, which a test may then reorder, repeat or lose."""

import json
import struct

import tracekit
from tests.pcap import craft

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
STEP_US = 10


class Wire:
    """`packets` are Ethernet frames. Each is captured `STEP_US` after the one before."""

    def __init__(self):
        self.packets = []
        self._connections = self._taken = 0

    def connect(self, port=8080, client="10.0.0.1", server="10.0.0.2", seq=None, handshake=True):
        self._connections += 1
        number = self._connections
        seq = number * 2654435761 % 2**32 if seq is None else seq
        connection = Connection(
            End(self, client, 30000 + number % 30000, seq), End(self, server, port, seq ^ 0x5A5A5A)
        )
        if handshake:
            connection.open()
        return connection

    def take(self, header=False, snap_len=None):
        """Remove the packets so far, and return them as the records of a pcap."""
        records = [
            craft.record(packet, index * STEP_US, snap_len)
            for index, packet in enumerate(self.packets, self._taken)
        ]
        self._taken += len(records)
        self.packets = []
        return craft.pcap(records) if header else b"".join(records)

    def load(self, folder, snap_len=None, **options):
        (folder / "wire.pcap").write_bytes(self.take(header=True, snap_len=snap_len))
        return tracekit.load(folder / "wire.pcap", **options)


class End:
    def __init__(self, wire, address, port, seq):
        self.wire, self.address, self.port, self.seq = wire, address, port, seq
        self.peer = None

    def send(self, data, flags=ACK, size=None):
        """Return the indices in `wire.packets` of the segments that carry `data`."""
        first, size = len(self.wire.packets), size or len(data) or 1
        for start in range(0, len(data) or 1, size):
            part, ack = data[start : start + size], self.peer.seq if flags & ACK else 0
            numbers = self.port, self.peer.port, self.seq % 2**32, ack % 2**32
            segment = struct.pack(">HHIIHH4x", *numbers, 0x5000 | flags, 65535) + part
            packet = craft.ipv4(6, segment, self.address, self.peer.address)
            self.wire.packets.append(craft.ethernet(0x0800, packet))
            self.seq += len(part) + bool(flags & (SYN | FIN))
        return range(first, len(self.wire.packets))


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


def spans_of(trace, kind="client"):
    """Return the spans of one kind in time order, with their attributes parsed."""
    rows = trace.sql(f"from spans where kind = '{kind}' order by ts, name").to_pylist()
    return [row | {"attributes": json.loads(row["attributes"])} for row in rows]


def outcomes(trace):
    return [(s["name"], s["attributes"].get("http.response.status_code")) for s in spans_of(trace)]


def last_packet(span):
    """Return the index of the packet at which a span ends."""
    return (span["ts"] + span["dur"] - craft.EPOCH * 10**9) // (STEP_US * 1000)


def problems(trace):
    return {row["code"]: row["count"] for row in trace.table("diagnostics").to_pylist()}


def warnings(trace):
    return trace.sql("select message from diagnostics where severity != 'info'").to_pylist()
