"""HPACK, for a reader that may have missed the start of a connection or of any block.

hpack's own decoder refuses both, and decodes cookies and credentials too. This one uses its
tables, and decodes only the values that it is asked for.
"""

from collections import deque
from functools import lru_cache

from hpack.exceptions import HPACKDecodingError
from hpack.hpack import decode_integer
from hpack.huffman_table import decode_huffman
from hpack.table import HeaderTable

from tracekit.formats.pcap import limits
from tracekit.formats.pcap.messages.http1 import OTHER_ID_HEADERS

Fields = dict[bytes, bytes]

_WANTED = {
    *(b":method", b":scheme", b":path", b":authority", b":status", b"host", b"content-type"),
    *(b"grpc-status", b"traceparent", *OTHER_ID_HEADERS),
}
# A field that is not wanted, or was sent before the capture.
_OTHER = b"", b""
_STATIC = [_OTHER, *(f if f[0] in _WANTED else _OTHER for f in HeaderTable.STATIC_TABLE)]
# A field's first byte tells its form, and leaves the rest of its bits for a number.
_INDEXED, _ADDED, _RESIZED, _IS_HUFFMAN = 0x80, 0x40, 0x20, 0x80
# RFC 7541's default table holds 4,096 bytes, and an entry counts as at least 32.
_DEFAULT_ENTRIES, _ENTRY_BYTES = 128, 32
# nginx's limit on a request line. A longer value is not read, which also bounds a table.
_LONGEST_VALUE = 8192
# No wanted name is longer.
_LONGEST_NAME = 32
_INTEGER_BYTES = 6


class HeaderBlocks:
    """One direction's blocks. Indices count from the newest entry, so those we saw are right.

    For the same reason, it does no harm to keep an entry after the sender has evicted it.
    """

    def __init__(self) -> None:
        self._table: deque[tuple[bytes, bytes]] = deque(maxlen=_DEFAULT_ENTRIES)

    def forget(self) -> None:
        """Note that a block may have been missed, which could have shifted every index."""
        self._table.clear()

    def decode(self, block: bytes) -> Fields:
        """Return the wanted fields that can be known, up to any cut or damage."""
        fields: Fields = {}
        at, size, table, static = 0, len(block), self._table, len(_STATIC)
        try:
            while at < size:
                first = block[at]
                bits = 7 if first & _INDEXED else 6 if first & _ADDED else 4 + (first >= _RESIZED)
                index, at = first & (mask := (1 << bits) - 1), at + 1
                if index == mask:
                    index, at = _integer(block, at - 1, bits)
                if bits == 5:
                    table = self._resized(index)
                    continue
                if index < static:
                    field = _STATIC[index]
                else:
                    field = table[index - static] if index - static < len(table) else _OTHER
                if bits != 7:
                    field, at = _literal(block, at, field[0] if index else None)
                    if bits == 6:
                        table.appendleft(field)
                fields[field[0]] = field[1]
        except (HPACKDecodingError, IndexError):
            self.forget()
        return fields

    def _resized(self, size: int) -> deque[tuple[bytes, bytes]]:
        entries = min(size // _ENTRY_BYTES, limits.MAX_HEADER_TABLE_ENTRIES)
        if entries > (self._table.maxlen or 0):
            self._table = deque(self._table, entries)
        return self._table


def _integer(block: bytes, at: int, bits: int) -> tuple[int, int]:
    value, size = decode_integer(block[at : at + _INTEGER_BYTES], bits)
    return value, at + size


def _literal(block: bytes, at: int, name: bytes | None) -> tuple[tuple[bytes, bytes], int]:
    if name is None:
        name, at = _string(block, at, _LONGEST_NAME)
    if name not in _WANTED:
        return _OTHER, _string(block, at, -1)[1]
    value, at = _string(block, at, _LONGEST_VALUE)
    return (name, value), at


def _string(block: bytes, at: int, longest: int) -> tuple[bytes, int]:
    """Return a string, or nothing if it is longer than wanted; and where it ends."""
    first = block[at]
    length, at = (first & 0x7F, at + 1) if ~first & 0x7F else _integer(block, at, 7)
    if at + length > len(block):
        raise IndexError(at + length)
    if length > longest:
        return b"", at + length
    text = block[at : at + length]
    return _huffman(text) if first & _IS_HUFFMAN else text, at + length


_huffman = lru_cache(maxsize=1024)(decode_huffman)
