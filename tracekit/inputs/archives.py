"""Unpacking tar and zip archives, without writing outside the workspace."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from tracekit.errors import InputError, writing_temporary_files
from tracekit.inputs.members import ARCHIVE_DAMAGE, Member, members_of
from tracekit.inputs.workspace import ExpansionGuard, Workspace
from tracekit.model.diagnostics import Problem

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
REPEATED_MEMBER = Problem(
    "repeated_member",
    "warning",
    "{count} members of the archive, such as {member}, were passed over for another of the same "
    "name; to read both, unpack them into different folders",
)


def unpack_archive(
    plain: Path, head: bytes, name: str, packed_size: int, workspace: Workspace
) -> Path:
    """Unpack an uncompressed tar, or a zip, and return the folder that holds its members."""
    with writing_temporary_files():
        root = workspace.new_path("members")
        root.mkdir()
    unpacker = _Unpacker(root, name, ExpansionGuard(name, packed_size), workspace)
    unpacker.unpack(members_of(plain, head))
    return root


class _Unpacker:
    def __init__(self, root: Path, name: str, guard: ExpansionGuard, workspace: Workspace) -> None:
        self._root = root
        self._name = name
        self._guard = guard
        self._report = partial(workspace.log.report, source=name)

    def unpack(self, members: Iterator[Member]) -> None:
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
