"""Unpacking tar and zip archives, without writing outside the workspace."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

from tracekit.errors import InputError, writing_temporary_files
from tracekit.inputs.files import InputFile
from tracekit.inputs.members import ARCHIVE_DAMAGE, Member, members_of
from tracekit.inputs.workspace import ExpansionGuard, Workspace
from tracekit.model.diagnostics import Problem
from tracekit.model.suffixes import ARCHIVE, stem

MAX_MEMBERS = 100_000
# Enough for a mail attachment that holds a bundle with an archive for each machine.
MAX_ARCHIVE_LAYERS = 3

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
REPEATED_MEMBER = Problem(
    "repeated_member",
    "warning",
    "{count} members of the archive, such as {member}, were passed over for another of the same "
    "name; to read both, unpack them into different folders",
)


class Unpacker:
    """Unpacks an archive, and any inside it. The limits count all of them together."""

    def __init__(self, archive: InputFile, workspace: Workspace) -> None:
        self._name = archive.name
        self._guard = ExpansionGuard(archive.name, archive.path.stat().st_size)
        self._report = partial(workspace.log.report, source=archive.name)
        self._numbers = count()
        with writing_temporary_files():
            self._root = workspace.new_path("members")
        self.folder = self._root
        self._unpack(archive)

    def unpack_inner(self, archive: InputFile) -> Path:
        """Unpack a member that is an archive into a new folder beside it, and return that."""
        self._root = archive.path.with_name(stem(archive.path.name, ARCHIVE))
        while os.path.lexists(self._root):
            self._root = self._root.with_name(self._root.name + "~")
        if archive.is_compressed:
            self._guard.admit(archive.unpacked().stat().st_size)
        self._unpack(archive)
        return self._root

    def _unpack(self, archive: InputFile) -> None:
        with writing_temporary_files():
            self._root.mkdir()
        members = members_of(archive.unpacked(), archive.head)
        links, latest = [], "its start"
        try:
            for member in members:
                latest = member.name
                if next(self._numbers) == MAX_MEMBERS:
                    cause = f"it holds over {MAX_MEMBERS} files, which is the member limit"
                    raise InputError(self._name, cause, "unpack it yourself")
                if member.link is None:
                    self._write(member)
                else:
                    links.append((member.name, member.link))
        except ARCHIVE_DAMAGE as error:
            self._report(DAMAGED_ARCHIVE, member=latest, cause=error)
        # Links come last, so that no file is written through one.
        for name, target in links:
            self._link(name, target)

    def _write(self, member: Member) -> None:
        path = self._path_inside(member.name)
        if path is None:
            self._report(SKIPPED_MEMBER, member=member.name, cause="its path leaves the archive")
            return
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._report(REPEATED_MEMBER, int(path.is_file()), member=member.name)
            file = path.open("wb")
        except OSError as error:
            self._report(SKIPPED_MEMBER, member=member.name, cause=error.strerror)
            return
        with writing_temporary_files(), file:
            file.writelines(self._intact_blocks(member))

    def _intact_blocks(self, member: Member) -> Iterator[bytes]:
        try:
            for block in member.blocks:
                self._guard.admit(len(block))
                yield block
        except ARCHIVE_DAMAGE as error:
            self._report(DAMAGED_ARCHIVE, member=member.name, cause=error)
        except RuntimeError as error:  # How zipfile refuses encryption and unknown methods.
            self._report(SKIPPED_MEMBER, member=member.name, cause=error)

    def _link(self, name: str, target: str) -> None:
        path, linked = self._path_inside(name), self._path_inside(target)
        if path is None or linked is None:
            self._report(SKIPPED_MEMBER, member=name, cause="it links outside the archive")
            return
        with suppress(OSError):
            # tar stores a file that it is given twice as a link to itself.
            if path.is_file() and not path.samefile(linked):
                self._report(REPEATED_MEMBER, member=name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(linked)

    def _path_inside(self, name: str) -> Path | None:
        relative = posixpath.normpath(name.lstrip("/"))
        leaves = relative == ".." or relative.startswith("../") or "\0" in relative
        return None if leaves else self._root / relative
