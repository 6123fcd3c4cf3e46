"""Reading a zip from its front. zipfile needs the directory at the end, which a cut removes."""

import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import construct as c

LOCAL_HEADER = c.Struct(
    c.Const(b"PK\x03\x04"),
    "version" / c.Int16ul,
    "flags" / c.FlagsEnum(c.Int16ul, encrypted=0x1, sizes_follow=0x8),
    "method" / c.Int16ul,
    "modified" / c.Int32ul,
    "crc" / c.Int32ul,
    "packed_size" / c.Int32ul,
    "size" / c.Int32ul,
    "name_length" / c.Int16ul,
    "extra_length" / c.Int16ul,
    "name" / c.Bytes(c.this.name_length),
    c.Bytes(c.this.extra_length),
)

_LONGEST_DESCRIPTOR = 24
_PACKED_BLOCK_BYTES = 16 << 10


def members_from_front(file: IO[bytes]) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield each member's name and content, which must be read before the next. Always raises."""
    while True:
        offset = file.tell()
        try:
            header = LOCAL_HEADER.parse_stream(file)
        except c.ConstructError as error:
            raise zipfile.BadZipFile(f"no member or directory at offset {offset}") from error
        is_deflated = header.method == zipfile.ZIP_DEFLATED
        is_sized = header.method == zipfile.ZIP_STORED and not header.flags.sizes_follow
        if header.flags.encrypted or not (is_deflated or is_sized):
            raise zipfile.BadZipFile(f"the member at offset {offset} needs the lost directory")
        name = header.name.decode("utf-8", "backslashreplace")
        yield name, _inflated(file) if is_deflated else _stored(file, header.size)
        if header.flags.sizes_follow:
            start = file.tell()
            file.seek(start + max(0, file.read(_LONGEST_DESCRIPTOR + 4).find(b"PK\x03\x04")))


def _stored(file: IO[bytes], size: int) -> Iterator[bytes]:
    while size and (block := file.read(min(size, _PACKED_BLOCK_BYTES))):
        size -= len(block)
        yield block


def _inflated(file: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (block := file.read(_PACKED_BLOCK_BYTES)):
        yield inflater.decompress(block)
    file.seek(file.tell() - len(inflater.unused_data))
