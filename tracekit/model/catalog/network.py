"""Tables of packets, as captured on an interface."""

from tracekit.model.schema import INSTANT, INT32, INT64, ORIGIN, TEXT, UINT64, Column, Table


def _ip_layer(prefix: str, layer: str) -> tuple[Column, ...]:
    return (
        Column(f"{prefix}src", TEXT, f"The source address of {layer}"),
        Column(f"{prefix}dst", TEXT, "Its destination address"),
        Column(f"{prefix}ip_proto", INT32, "Its protocol number, after any IPv6 extension headers"),
        Column(f"{prefix}ip_id", INT64, "Its IPv4 id or IPv6 fragment id"),
        Column(f"{prefix}src_port", INT32, "Its TCP or UDP source port"),
        Column(f"{prefix}dst_port", INT32, "Its TCP or UDP destination port"),
        Column(f"{prefix}tcp_seq", INT64, "Its raw TCP sequence number"),
        Column(f"{prefix}tcp_ack", INT64, "Its raw TCP acknowledgement number"),
        Column(f"{prefix}tcp_flags", INT32, "Its TCP flag bits"),
        Column(f"{prefix}payload_len", INT32, "Bytes after its transport header, captured or not"),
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
        Column("protocol", TEXT, "The last header decoded, such as `TCP`, `ICMPv6` or `ARP`"),
        *_ip_layer("", "the outermost IP layer"),
        *_ip_layer("inner_", "the packet inside a tunnel"),
        Column("_fingerprint", UINT64, "A hash of the start of the innermost transport payload"),
        *ORIGIN,
    ),
)

TABLES = (PACKETS,)
