"""Messages of application protocols, packed with `struct` and hpack's own encoder."""

import socket
import struct

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, CONTINUATION = 0, 1, 3, 4, 6, 7, 9
END_STREAM, END_HEADERS = 1, 4
CHANGE_CIPHER, ALERT, HANDSHAKE, APPLICATION_DATA = range(20, 24)


def sized(data, width=2):
    return len(data).to_bytes(width) + data


def frame(kind, flags, stream, body=b""):
    return struct.pack(">IBI", len(body) << 8 | kind, flags, stream) + body


def headers(encoder, stream, fields, flags=0):
    return frame(HEADERS, END_HEADERS | flags, stream, encoder.encode(fields))


def asking(path, method="GET", **others):
    fields = {":method": method, ":scheme": "http", ":path": path, ":authority": "shop"}
    return fields | {name.replace("_", "-"): value for name, value in others.items()}


def command(*words):
    return b"*%d\r\n" % len(words) + b"".join(b"$%d\r\n%b\r\n" % (len(w), w) for w in words)


def postgres(kind, body=b""):
    return kind + (len(body) + 4).to_bytes(4) + body


def mysql(*contents, first=0):
    return b"".join(
        struct.pack("<I", len(content) | number % 256 << 24) + content
        for number, content in enumerate(contents, first)
    )


def tls_record(kind, body):
    """`body` is bytes, or a number of zeros."""
    return struct.pack(">BH", kind, 0x0303) + sized(bytes(body))


def _hello(kind, middle, extensions, random=bytes(32)):
    listed = b"".join(struct.pack(">H", key) + sized(value) for key, value in extensions)
    return bytes([kind]) + sized(b"\3\3" + random + b"\0" + middle + sized(listed), 3)


def client_hello(name, protocols=(b"http/1.1",), padding=100, random=bytes(32)):
    offered = sized(b"".join(sized(each, 1) for each in protocols))
    extensions = (21, bytes(padding)), (0, sized(b"\0" + sized(name))), (16, offered)
    return _hello(1, b"\0\2\x13\1\1\0", extensions, random)


def server_hello(version="1.3", random=bytes(32)):
    if version == "1.3":
        return _hello(2, b"\x13\1\0", [(43, b"\3\4")], random)
    return _hello(2, b"\xc0\x2f\0", [], random)


def dns(number, name, address=None):
    """A query for an IPv4 address or, with one, its reply."""
    question = b"".join(sized(label, 1) for label in name.split(b".")) + b"\0\0\1\0\1"
    if address is None:
        return struct.pack(">6H", number, 0x0100, 1, 0, 0, 0) + question
    alias = struct.pack(">3HI", 0xC00C, 5, 1, 30) + sized(b"\3cdn\xc0\x0c")
    answer = b"\3cdn\xc0\x0c" + struct.pack(">2HI", 1, 1, 30) + sized(socket.inet_aton(address))
    return struct.pack(">6H", number, 0x8180, 1, 2, 0, 0) + question + alias + answer
