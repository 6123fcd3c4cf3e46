"""Pcaps of constructed traffic. dpkt builds the headers, so our layouts have no say in them."""

import ipaddress
import struct
from collections import defaultdict

import dpkt

CLIENT, SERVER = "192.0.2.2", "192.0.2.10"
CLIENT6, SERVER6 = "2001:db8::2", "2001:db8::10"
START_NS = 1_700_000_000 * 10**9
US, MS, S = 10**3, 10**6, 10**9
SYN, PSH, ACK = dpkt.tcp.TH_SYN, dpkt.tcp.TH_PUSH, dpkt.tcp.TH_ACK


class Flow:
    """One direction. IPv4 ids count up unless one is given."""

    def __init__(self, src=CLIENT, dst=SERVER, src_port=40000, dst_port=9000, first_id=1):
        self._ends, self._ports, self._next_id = (src, dst), (src_port, dst_port), first_id

    def reverse(self):
        return Flow(*self._ends[::-1], *self._ports[::-1], first_id=30000)

    def udp(self, payload, **ip):
        sport, dport = self._ports
        datagram = dpkt.udp.UDP(sport=sport, dport=dport, ulen=8 + len(payload), data=payload)
        return self._frame(17, datagram, **ip)

    def dns(self, number, reply=False):
        return self.udp(bytes(dpkt.dns.DNS(id=number, op=0x8180 if reply else 0x0100)))

    def echo(self, number, reply=False):
        body = dpkt.icmp.ICMP.Echo(id=7, seq=number, data=bytes(16))
        return self._frame(1, dpkt.icmp.ICMP(type=0 if reply else 8, data=body))

    def tcp(self, seq, ack, length=0, flags=ACK, **ip):
        sport, dport = self._ports
        numbers = {"seq": seq % 2**32, "ack": ack % 2**32, "flags": flags}
        return self._frame(
            6, dpkt.tcp.TCP(sport=sport, dport=dport, data=bytes(length), **numbers), **ip
        )

    def _frame(self, protocol, data, ip_id=None):
        src, dst = (ipaddress.ip_address(end).packed for end in self._ends)
        if len(src) == 16:
            packet = dpkt.ip6.IP6(
                src=src, dst=dst, nxt=protocol, hlim=64, plen=len(data), data=data
            )
            return bytes(dpkt.ethernet.Ethernet(type=0x86DD, data=packet))
        ip_id = self._next_id % 2**16 if ip_id is None else ip_id
        self._next_id += 1
        packet = dpkt.ip.IP(src=src, dst=dst, p=protocol, id=ip_id, data=data)
        return bytes(dpkt.ethernet.Ethernet(data=packet))


class Wire:
    """Collects what each point sees. A point is an interface of one machine, or `machine/name`."""

    def __init__(self, folder):
        self._folder = folder
        self._seen = defaultdict(list)

    def see(self, frame, **times):
        """Times are in ns from the start. None means that the point did not see it."""
        for point, time in times.items():
            if time is not None:
                self._seen[point].append((START_NS + time, frame))

    def write(self, **snap_lengths):
        for point, frames in self._seen.items():
            path = self._folder / f"{point}.pcap"
            path.parent.mkdir(exist_ok=True)
            snap = snap_lengths.get(point, 65535)
            records = [
                struct.pack("<4I", *divmod(time, S), len(frame[:snap]), len(frame)) + frame[:snap]
                for time, frame in sorted(frames, key=lambda seen: seen[0])
            ]
            header = struct.pack("<IHH4I", 0xA1B23C4D, 2, 4, 0, 0, snap, 1)
            path.write_bytes(header + b"".join(records))
        return self._folder


def numbered(number, rest=b""):
    return struct.pack("!I", number) + rest.ljust(60)
