"""TLS: its detector, and what its hellos say. Nothing is decrypted."""

import re
import struct
from functools import lru_cache
from typing import Any

from tracekit.columns.arrow import Mask
from tracekit.formats.binary.layout import size_of
from tracekit.formats.pcap.messages import layouts
from tracekit.formats.pcap.messages._conversation import Piece
from tracekit.formats.pcap.messages._records import INVALID, Framing
from tracekit.formats.pcap.messages.conversation import (
    CLIENT,
    SERVER,
    Opening,
)
from tracekit.formats.pcap.messages.segments import Starts
from tracekit.formats.pcap.protocols.transport import TLS_LENGTHS, TLS_TYPES

_HANDSHAKE, _DATA, _HEARTBEAT = 22, 23, 24
_SERVER_NAME, _ALPN, _SUPPORTED_VERSIONS = 0, 16, 43
_VERSIONS = {0x300: "SSL 3.0", 0x301: "1.0", 0x302: "1.1", 0x303: "1.2", 0x304: "1.3"}
# Where a hello without a session id has the server's cipher suite, or the client's list.
_CIPHER_SUITE = slice(35, 37)
# IANA lists about 350 suites. A cut hello must not make dpkt look up 32,000.
_LONGEST_CIPHER_LIST = 1024
_LONGEST_RECORD = size_of(layouts.TLS_RECORD) + TLS_LENGTHS[-1]
RECORDS = Framing(
    layouts.TLS_RECORD,
    dict.fromkeys((*TLS_TYPES, _HEARTBEAT), 0) | {_HANDSHAKE: _LONGEST_RECORD},
    INVALID,
    _LONGEST_RECORD,
)
_RECORD_START = re.compile(rb"[\x14-\x17]\x03[\x00-\x04][\x00-\x48]")
_CLIENT_HELLO = re.compile(rb"\x16....\x01", re.DOTALL)
_HOST = re.compile(rb"[a-z0-9._-]{1,253}")
_PROTOCOL_ID = re.compile(rb"[!-+\--~]+")


def is_hello(piece: Piece) -> bool:
    return bool(_CLIENT_HELLO.match(piece.data))


def _parse(name: str, body: bytes) -> tuple[Any, dict[int, bytes]]:
    import dpkt

    try:
        hello = getattr(dpkt.ssl, name)(body)
    except (dpkt.UnpackError, struct.error):
        return None, {}
    return hello, dict(getattr(hello, "extensions", ()))


@lru_cache(maxsize=256)
def offered(body: bytes) -> tuple[str | None, str | None]:
    """Return the server's name and the protocols in a ClientHello."""
    if int.from_bytes(body[_CIPHER_SUITE]) > _LONGEST_CIPHER_LIST:
        return None, None
    _, extensions = _parse("TLSClientHello", body)
    # The name follows the list's length, its own type and its own length.
    name = extensions.get(_SERVER_NAME, b"")[5:].lower().rstrip(b".")
    return name.decode() if _HOST.fullmatch(name) else None, _protocols(extensions)


@lru_cache(maxsize=256)
def chosen(body: bytes) -> tuple[str | None, str | None]:
    """Return the version and the protocol in a ServerHello."""
    hello, extensions = _parse("TLSServerHello", body)
    if hello is None:
        return None, None
    # TLS 1.3 claims to be 1.2 here. Only it has the cipher suites from 0x1301 on.
    is_newest = _SUPPORTED_VERSIONS in extensions or body[_CIPHER_SUITE].startswith(b"\x13")
    is_cut = body[_CIPHER_SUITE] == b"\xff\xff"
    version = "1.3" if is_newest else None if is_cut else _VERSIONS.get(hello.version)
    return version, _protocols(extensions)


def _protocols(extensions: dict[int, bytes]) -> str | None:
    listed, at, names = extensions.get(_ALPN, b""), 2, []
    while at < len(listed):
        names.append(listed[at + 1 : at + 1 + listed[at]])
        at += 1 + listed[at]
    return b",".join(filter(_PROTOCOL_ID.fullmatch, names)).decode() or None


def may_open(starts: Starts) -> Mask:
    found: Mask = starts.byte_in(0, TLS_TYPES) & (starts.bytes[1] == 3) & (starts.bytes[2] <= 4)
    return found


def sender(opening: Opening) -> int | None:
    """Three bytes match by chance in any large download, so data must also fill its segment."""
    piece = opening.piece
    if not _RECORD_START.match(piece.data):
        return None
    if is_hello(piece):
        return CLIENT
    for at, size, kind in RECORDS.headers(piece.data):
        if kind != _DATA:
            break
        if at + size == piece.length:
            return CLIENT if opening.is_client else SERVER
    return None
