"""Reading the members of a tar or zip, as far as it is intact."""

import os
import posixpath
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

import construct as c

from tracekit.inputs.workspace import DAMAGE

ARCHIVE_DAMAGE = (*DAMAGE, tarfile.TarError, zipfile.BadZipFile, struct.error, ValueError)
_TAR_MAGIC_OFFSET = 257
_ZIP_NAME_IS_UTF8 = 0x800
_BLOCK_BYTES = 1 << 20

_ZIP_LOCAL_HEADER = c.Struct(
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


@dataclass(frozen=True)
class Member:
    """A file, or a link to the member named `link`."""

    name: str
    blocks: Iterable[bytes] = ()
    link: str | None = None


def is_archive(head: bytes) -> bool:
    return _is_zip(head) or head.startswith(b"ustar", _TAR_MAGIC_OFFSET)


def _is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def members_of(plain: Path, head: bytes) -> Iterator[Member]:
    """Read each one's `blocks` before asking for the next. Either may raise `ARCHIVE_DAMAGE`."""
    return _zip_members(plain) if _is_zip(head) else _tar_members(plain)


def _symbolic_link(name: str, target: str) -> Member:
    return Member(name, link=posixpath.join(posixpath.dirname(name), target))


def _tar_members(path: Path) -> Iterator[Member]:
    """Read on past the zeros that end a tar, since `cat a.tar b.tar` puts another there."""
    with path.open("rb") as raw:
        while _skip_zero_blocks(raw):
            with tarfile.open(fileobj=raw, mode="r:") as archive:
                yield from filter(None, (_tar_member(archive, raw, entry) for entry in archive))
            # tarfile takes a cut or corrupt header for the end, where there should be zeros.
            raw.seek(archive.offset)
            if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no header at offset {archive.offset}")


def _skip_zero_blocks(raw: IO[bytes]) -> bool:
    """Tell whether anything follows them."""
    while block := raw.read(tarfile.BLOCKSIZE):
        if block.count(0) < len(block):
            raw.seek(-len(block), os.SEEK_CUR)
            return True
    return False


def _tar_member(archive: tarfile.TarFile, raw: IO[bytes], entry: tarfile.TarInfo) -> Member | None:
    if entry.issparse():
        return Member(entry.name, _sparse_blocks(archive, entry))
    if entry.isfile():
        return Member(entry.name, _stored_blocks(raw, entry.offset_data, entry.size))
    if entry.islnk():
        return Member(entry.name, link=entry.linkname)
    return _symbolic_link(entry.name, entry.linkname) if entry.issym() else None


def _stored_blocks(raw: IO[bytes], start: int, size: int) -> Iterator[bytes]:
    """Copy the bytes directly, because tarfile drops the last block of a cut member."""
    raw.seek(start)
    for done in range(0, size, _BLOCK_BYTES):
        wanted = min(_BLOCK_BYTES, size - done)
        yield (block := raw.read(wanted))
        if len(block) < wanted:
            raise EOFError(f"it ends at offset {raw.tell()}")


def _sparse_blocks(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Iterator[bytes]:
    if content := archive.extractfile(entry):
        yield from iter(partial(content.read, _BLOCK_BYTES), b"")


def _zip_members(path: Path) -> Iterator[Member]:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
            members: Iterator[Member] = (_zip_member(archive, each) for each in archive.infolist())
        except (zipfile.BadZipFile, NotImplementedError):
            file.seek(0)
            members = _members_from_front(file)
        for member in members:
            if not (name := member.name.replace("\\", "/")).endswith("/"):
                yield replace(member, name=name)


def _zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Member:
    name, blocks = entry.filename, _zip_blocks(archive, entry)
    if not entry.flag_bits & _ZIP_NAME_IS_UTF8:
        # Unix and macOS write UTF-8 without saying so, which zipfile takes for the code page 437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    if stat.S_ISLNK(entry.external_attr >> 16):
        with suppress(RuntimeError):
            return _symbolic_link(name, os.fsdecode(next(_zip_blocks(archive, entry), b"")))
    return Member(name, blocks)


def _zip_blocks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(entry) as content:
        yield from iter(partial(content.read, _BLOCK_BYTES), b"")


def _members_from_front(file: IO[bytes]) -> Iterator[Member]:
    """Read a zip that a cut has robbed of its directory, which zipfile needs. Always raises."""
    while True:
        offset = file.tell()
        try:
            header = _ZIP_LOCAL_HEADER.parse_stream(file)
        except c.ConstructError as error:
            raise zipfile.BadZipFile(f"no member or directory at offset {offset}") from error
        is_deflated = header.method == zipfile.ZIP_DEFLATED
        is_sized = header.method == zipfile.ZIP_STORED and not header.flags.sizes_follow
        if header.flags.encrypted or not (is_deflated or is_sized):
            raise zipfile.BadZipFile(f"the member at offset {offset} needs the lost directory")
        name = header.name.decode("utf-8", "backslashreplace")
        blocks = _inflated(file) if is_deflated else _stored_blocks(file, file.tell(), header.size)
        yield Member(name, blocks)
        if header.flags.sizes_follow:
            start = file.tell()
            file.seek(start + max(0, file.read(_LONGEST_DESCRIPTOR + 4).find(b"PK\x03\x04")))


def _inflated(file: IO[bytes]) -> Iterator[bytes]:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof and (block := file.read(_PACKED_BLOCK_BYTES)):
        yield inflater.decompress(block)
    file.seek(file.tell() - len(inflater.unused_data))
