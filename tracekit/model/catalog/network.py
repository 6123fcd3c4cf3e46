"""Tables of packets, as captured on an interface."""

from enum import IntFlag

from tracekit.model.schema import (
    BOOL,
    INSTANT,
    INT8,
    INT16,
    INT32,
    INT64,
    ORIGIN,
    TEXT,
    UINT64,
    Column,
    Table,
)

# Few enough to survive a snap length of 96 behind Ethernet, IPv4 and TCP with timestamps.
FINGERPRINT_BYTES = 24
# The hash is shorter than the bytes, so that a store does not give them away.
LEAD_BYTES, LEAD_BITS = 4, 16

PROTOCOLS = {
    "TCP": "a TCP segment",
    "UDP": "a UDP datagram",
    "ICMP": "an ICMP message",
    "ICMPv6": "an ICMPv6 message",
    "ARP": "an ARP message, which has no IP layer",
    "IPv4": "a later fragment, or another protocol over IPv4",
    "IPv6": "the same over IPv6",
    **{
        name: f"{header} with nothing decoded after it"
        for name, header in {
            "GRE": "a GRE header",
            "VXLAN": "a VXLAN header",
            "Geneve": "a Geneve header",
            "L2TP": "an L2TP data header",
            "ERSPAN": "an ERSPAN III header",
            "GTP-U": "a GTP-U header",
            "Ethernet": "an Ethernet header",
            "VLAN": "a VLAN tag",
            "LLC": "an 802.2 header",
            "MPLS": "an MPLS label",
            "PPPoE": "a PPPoE session header",
            "PPP": "a PPP header",
            "HDLC": "a Cisco HDLC header",
            "802.11": "a Wi-Fi header",
            "SLL": "a Linux cooked header",
            "Loopback": "a BSD loopback header",
            "NFLOG": "a netfilter log header",
        }.items()
    },
}


def _ip_layer(prefix: str, layer: str) -> tuple[Column, ...]:
    return (
        Column(f"{prefix}src", TEXT, f"The source address of {layer}"),
        Column(f"{prefix}dst", TEXT, "Its destination address"),
        Column(f"{prefix}ip_proto", INT32, "Its protocol number, after any extension headers"),
        Column(f"{prefix}ip_id", INT64, "Its IPv4 id or IPv6 fragment id"),
        Column(f"{prefix}src_port", INT32, "Its TCP or UDP source port"),
        Column(f"{prefix}dst_port", INT32, "Its TCP or UDP destination port"),
        Column(f"{prefix}tcp_seq", INT64, "Its raw TCP sequence number"),
        Column(f"{prefix}tcp_ack", INT64, "Its raw TCP acknowledgement number"),
        Column(f"{prefix}tcp_flags", INT32, "Its TCP flag bits"),
        Column(f"{prefix}payload_len", INT32, "Bytes after its transport header, captured or not"),
    )


INNER_COLUMNS = _ip_layer("inner_", "the innermost packet in a tunnel")

# These describe the tunnelled packet where there is one, and otherwise the only one.
INNERMOST_COLUMNS = (
    Column(
        "_fingerprint",
        UINT64,
        f"A hash of the first {FINGERPRINT_BYTES} bytes of the transport payload, or of all of a "
        "shorter one; null if they were not captured. For a later fragment or an unknown protocol, "
        "of the IP payload",
    ),
    Column(
        "_lead",
        INT32,
        f"A positive {LEAD_BITS}-bit hash of the first {LEAD_BYTES} of those bytes, where requests "
        "and their replies often share an id; null unless there are so many",
    ),
    Column("tcp_window", INT32, "The innermost TCP header's window field, before any scaling"),
    Column("_tcp_scale", INT8, "A SYN's window scale; -1 if the snap length cut its options"),
    Column("_tcp_mss", INT32, "A SYN's maximum segment size"),
    Column("_sack_left", INT64, "The first sequence number of the first SACK block"),
    Column("_sack_right", INT64, "The one after that block's last"),
    Column("_tls_type", INT8, "The type of a TLS record whose header seems to start the payload"),
    Column("_tls_length", INT16, "That record's length, without its header"),
    Column("_quic", BOOL, "True if the datagram is recognisably QUIC, else null"),
    Column("_ttl", INT32, "The time to live or hop limit"),
    Column("_fragment_offset", INT32, "Where a fragment belongs, in bytes; null if it is whole"),
    Column("_icmp_type", INT32, "The ICMP or ICMPv6 type"),
    Column("_rejected_port", INT32, "The source port that a `destination unreachable` quotes"),
    Column("_echo_id", INT32, "The identifier of an echo request or reply"),
    Column("_echo_seq", INT32, "Its sequence number"),
    Column("_dns_id", INT32, "The id of a DNS message on UDP port 53"),
    Column("_dns_reply", BOOL, "That message is a reply"),
)

CONNECTION = Column("connection", INT64, "Its row in `connections`")
# The columns of `packets` that the pass over connections fills.
CONNECTION_COLUMNS = ("connection", "_marks")


class Mark(IntFlag):
    """What a packet is to its connection: the bits of `packets._marks`."""

    # A TCP segment that was sent again.
    RESENT = 1
    # The capture has shown all of its bytes before.
    SEEN = 2
    # It was sent again because the receiver lacked it.
    REPAIR = 4
    # A keep-alive, or a probe of a zero window.
    PROBE = 8
    # The capture showed this very packet at another interface, or at this one.
    COPY = 16
    MIRRORED = 32
    REORDERED = 64
    # Its payload is part of no request or reply: a TLS alert, or what a server sent unasked.
    ASIDE = 128


SEGMENT = Column(
    "_segment",
    INT64,
    "Tells equal addresses on different VLANs or tunnels apart, within one capture. It is the same "
    "in both directions, and 0 without either",
)

PACKETS = Table(
    "packets",
    "a packet at one capture point",
    (
        *INSTANT,
        Column("interface", TEXT, "The interface named in the file, else the file's own name"),
        Column(
            "direction",
            TEXT,
            "Which way it went, where the file says",
            {"in": "received", "out": "sent"},
        ),
        Column("frame", INT64, "Its number in the file, from 1"),
        Column("len", INT64, "Its length on the wire, in bytes"),
        Column("cap_len", INT64, "How many of those were captured"),
        Column("protocol", TEXT, "The last header decoded, inside any tunnel", PROTOCOLS),
        *_ip_layer("", "the outermost IP layer"),
        *INNER_COLUMNS,
        Column("ttl", INT32, "The time to live or hop limit of the outermost IP layer"),
        Column("vlan", INT32, "The id in the outermost VLAN tag"),
        *INNERMOST_COLUMNS,
        SEGMENT,
        Column("_src_mac", INT64, "The outermost source MAC address, from Ethernet or SLL"),
        Column("_dst_mac", INT64, "The outermost destination MAC address, from Ethernet"),
        Column("_link_len", INT32, "Bytes before the outermost IP header"),
        *ORIGIN,
        CONNECTION,
        Column("_marks", INT32, "What it is to that connection, as bits"),
    ),
)

TABLES = (PACKETS,)
