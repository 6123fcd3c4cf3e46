"""Unpacking tar and zip archives, without writing outside the workspace."""

import os
import posixpath
import stat
import struct
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import IO

from tracekit.inputs.compression import DAMAGE
from tracekit.inputs.cut_zip import members_from_front
from tracekit.inputs.workspace import ExpansionGuard, Workspace
from tracekit.model.diagnostics import Problem
from tracekit.model.errors import InputError, writing_temporary_files

MAX_MEMBERS = 100_000

DAMAGED_ARCHIVE = Problem(
    "damaged_archive",
    "warning",
    "the archive is cut or corrupt in or after {member} ({cause}); "
    "what could be unpacked was read. Copy it again",
)
SKIPPED_MEMBER = Problem(
    "skipped_member",
    "warning",
    "{count} members of the archive were not unpacked, such as {member}: {cause}",
)

_ARCHIVE_DAMAGE = (*DAMAGE, tarfile.TarError, zipfile.BadZipFile, struct.error, ValueError)
_TAR_MAGIC_OFFSET = 257
_ZIP_NAME_IS_UTF8 = 0x800
_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class _Member:
    """A file, or a link to the member named `link`."""

    name: str
    blocks: Iterable[bytes] = ()
    link: str | None = None


def is_archive(head: bytes) -> bool:
    return _is_zip(head) or head.startswith(b"ustar", _TAR_MAGIC_OFFSET)


def _is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def unpack_archive(
    plain: Path, head: bytes, name: str, packed_size: int, workspace: Workspace
) -> Path:
    """Unpack an uncompressed tar, or a zip, and return the folder that holds its members."""
    with writing_temporary_files():
        root = workspace.new_path("members")
        root.mkdir()
    unpacker = _Unpacker(root, name, ExpansionGuard(name, packed_size), workspace)
    unpacker.unpack(_zip_members(plain) if _is_zip(head) else _tar_members(plain))
    return root


class _Unpacker:
    def __init__(self, root: Path, name: str, guard: ExpansionGuard, workspace: Workspace) -> None:
        self._root = root
        self._name = name
        self._guard = guard
        self._report = partial(workspace.log.report, source=name)

    def unpack(self, members: Iterator[_Member]) -> None:
        links, latest = [], "its start"
        try:
            for number, member in enumerate(members):
                latest = member.name
                if number == MAX_MEMBERS:
                    cause = f"it holds over {MAX_MEMBERS} files, which is the member limit"
                    raise InputError(self._name, cause, "unpack it yourself")
                if member.link is None:
                    self._write(member)
                else:
                    links.append((member.name, member.link))
        except _ARCHIVE_DAMAGE as error:
            self._report(DAMAGED_ARCHIVE, member=latest, cause=error)
        # Links come last, so that no file is written through one.
        for name, target in links:
            self._link(name, target)

    def _write(self, member: _Member) -> None:
        path = self._path_inside(member.name)
        if path is None:
            self._report(SKIPPED_MEMBER, member=member.name, cause="its path leaves the archive")
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = path.open("wb")
        except OSError as error:
            self._report(SKIPPED_MEMBER, member=member.name, cause=error.strerror)
            return
        with writing_temporary_files(), file:
            file.writelines(self._intact_blocks(member))

    def _intact_blocks(self, member: _Member) -> Iterator[bytes]:
        try:
            for block in member.blocks:
                self._guard.admit(len(block))
                yield block
        except _ARCHIVE_DAMAGE as error:
            self._report(DAMAGED_ARCHIVE, member=member.name, cause=error)
        except RuntimeError as error:  # How zipfile refuses encryption and unknown methods.
            self._report(SKIPPED_MEMBER, member=member.name, cause=error)

    def _link(self, name: str, target: str) -> None:
        path, linked = self._path_inside(name), self._path_inside(target)
        if path is None or linked is None:
            self._report(SKIPPED_MEMBER, member=name, cause="it links outside the archive")
            return
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(linked)

    def _path_inside(self, name: str) -> Path | None:
        relative = posixpath.normpath(name.lstrip("/"))
        leaves = relative == ".." or relative.startswith("../") or "\0" in relative
        return None if leaves else self._root / relative


def _symbolic_link(name: str, target: str) -> _Member:
    return _Member(name, link=posixpath.join(posixpath.dirname(name), target))


def _tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path, "r:") as archive, path.open("rb") as raw:
        for entry in archive:
            if entry.issparse():
                yield _Member(entry.name, _sparse_blocks(archive, entry))
            elif entry.isfile():
                yield _Member(entry.name, _stored_blocks(raw, entry))
            elif entry.islnk():
                yield _Member(entry.name, link=entry.linkname)
            elif entry.issym():
                yield _symbolic_link(entry.name, entry.linkname)
        # tarfile takes a cut or corrupt header for the end, where there should be zeros.
        raw.seek(archive.offset)
        if raw.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"no header at offset {archive.offset}")


def _stored_blocks(raw: IO[bytes], entry: tarfile.TarInfo) -> Iterator[bytes]:
    """Copy the bytes directly, because tarfile drops the last block of a cut member."""
    raw.seek(entry.offset_data)
    for done in range(0, entry.size, _BLOCK_BYTES):
        wanted = min(_BLOCK_BYTES, entry.size - done)
        yield (block := raw.read(wanted))
        if len(block) < wanted:
            raise EOFError(f"it ends at offset {raw.tell()}")


def _sparse_blocks(archive: tarfile.TarFile, entry: tarfile.TarInfo) -> Iterator[bytes]:
    if content := archive.extractfile(entry):
        yield from iter(partial(content.read, _BLOCK_BYTES), b"")


def _zip_members(path: Path) -> Iterator[_Member]:
    for member in _zip_entries(path):
        name = member.name.replace("\\", "/")
        if not name.endswith("/"):
            yield replace(member, name=name)


def _zip_entries(path: Path) -> Iterator[_Member]:
    with path.open("rb") as file:
        try:
            archive = zipfile.ZipFile(file)
        except (zipfile.BadZipFile, NotImplementedError):
            file.seek(0)
            yield from starmap(_Member, members_from_front(file))
        else:
            yield from (_zip_member(archive, entry) for entry in archive.infolist())


def _zip_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> _Member:
    name, blocks = entry.filename, _zip_blocks(archive, entry)
    if not entry.flag_bits & _ZIP_NAME_IS_UTF8:
        # Unix and macOS write UTF-8 without saying so, which zipfile takes for the code page 437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    if stat.S_ISLNK(entry.external_attr >> 16):
        with suppress(RuntimeError):
            return _symbolic_link(name, os.fsdecode(next(_zip_blocks(archive, entry), b"")))
    return _Member(name, blocks)


def _zip_blocks(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    with archive.open(entry) as content:
        yield from iter(partial(content.read, _BLOCK_BYTES), b"")
