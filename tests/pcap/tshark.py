"""tshark's dissection of a file, in the columns of `packets`."""

import json
from decimal import Decimal

from tests.support.environment import run_peer

LAYER_COLUMNS = (
    *("src", "dst", "ip_proto", "ip_id", "src_port", "dst_port"),
    *("tcp_seq", "tcp_ack", "tcp_flags", "payload_len"),
)
COLUMNS = (
    *("raw_ts", "frame", "len", "cap_len"),
    *LAYER_COLUMNS,
    *(f"inner_{name}" for name in LAYER_COLUMNS),
)
EXTENSIONS = ("ipv6.hopopts", "ipv6.routing", "ipv6.fraghdr", "ipv6.dstopts", "ah")
FIELDS = (
    *(f"frame.{name}" for name in ("number", "time_epoch", "len", "cap_len", "protocols")),
    *(f"ip.{name}" for name in ("src", "dst", "proto", "id", "len", "hdr_len")),
    *(f"ipv6.{name}" for name in ("src", "dst", "nxt", "plen", "fraghdr.ident")),
    *(f"{name}.nxt" for name in EXTENSIONS[:-1]),
    *("ah.next_header", "udp.srcport", "udp.dstport", "udp.length", "ah.length"),
    *(f"ipv6.{name}.len_oct" for name in ("hopopts", "routing", "dstopts")),
    *(f"tcp.{name}" for name in ("srcport", "dstport", "seq_raw", "ack_raw", "flags", "len")),
)


def nanoseconds(text):
    return int(Decimal(text) * 10**9) if text else None


def dissect(path):
    """Return tshark's JSON. The sample's `reference/` holds it for each of its pcaps."""
    options = ["ip.defragment", "ipv6.defragment", "tcp.desegment_tcp_streams"]
    arguments = [f"-o{name}:FALSE" for name in options] + [f"-e{field}" for field in FIELDS]
    return run_peer("tshark", "-n", "-r", path, "-Tjson", *arguments)


def rows_in(dissection):
    return [_row(frame["_source"]["layers"]) for frame in json.loads(dissection)]


def packets(path):
    return rows_in(dissect(path))


def _row(fields):
    layers = _ip_layers(fields)
    row = dict.fromkeys(COLUMNS) | {
        "raw_ts": nanoseconds(fields["frame.time_epoch"][0]),
        "frame": _next(fields, "frame.number"),
        "len": _next(fields, "frame.len"),
        "cap_len": _next(fields, "frame.cap_len"),
    }
    for prefix, layer in zip(("", "inner_"), layers[:1] + layers[1:][-1:], strict=False):
        row |= {prefix + name: layer.get(name) for name in LAYER_COLUMNS}
    return row


def _next(fields, name):
    """Take a field's next occurrence, going inwards."""
    return int(fields[name].pop(0), 0)


def _ip_layers(fields):
    """`room` is what the IP length leaves for the headers still to come."""
    layers = []
    for name in fields["frame.protocols"][0].split(":"):
        if name in ("ip", "ipv6"):
            layers.append(_ip(fields, name))
        elif name in EXTENSIONS:
            _extension(fields, name, layers[-1])
        elif name in ("tcp", "udp"):
            _transport(fields, name, layers[-1])
        elif name in ("icmp", "icmpv6"):
            layers[-1]["payload_len"] = layers[-1]["room"] - 8
            break
    return layers


def _ip(fields, name):
    layer = {end: fields[f"{name}.{end}"].pop(0) for end in ("src", "dst")}
    if name == "ipv6":
        return layer | {"ip_proto": _next(fields, "ipv6.nxt"), "room": _next(fields, "ipv6.plen")}
    room = _next(fields, "ip.len") - _next(fields, "ip.hdr_len")
    return layer | {
        "ip_proto": _next(fields, "ip.proto"),
        "ip_id": _next(fields, "ip.id"),
        "room": room,
    }


def _extension(fields, name, layer):
    layer["ip_proto"] = _next(fields, "ah.next_header" if name == "ah" else f"{name}.nxt")
    if name == "ah":
        layer["room"] -= 4 * _next(fields, "ah.length") + 8
    elif name == "ipv6.fraghdr":
        layer["ip_id"] = _next(fields, "ipv6.fraghdr.ident")
        layer["room"] -= 8
    else:
        layer["room"] -= _next(fields, f"{name}.len_oct")


def _transport(fields, name, layer):
    layer["src_port"] = _next(fields, f"{name}.srcport")
    layer["dst_port"] = _next(fields, f"{name}.dstport")
    if name == "udp":
        layer["payload_len"] = min(_next(fields, "udp.length"), layer["room"]) - 8
        return
    layer["tcp_seq"] = _next(fields, "tcp.seq_raw")
    layer["tcp_ack"] = _next(fields, "tcp.ack_raw")
    layer["tcp_flags"] = _next(fields, "tcp.flags")
    layer["payload_len"] = _next(fields, "tcp.len")
