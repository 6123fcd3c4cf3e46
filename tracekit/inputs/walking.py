"""Sorting the files of one input into captures, side files and the rest."""

import os
import re
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path, PurePosixPath

from tracekit.errors import InputError, UsageError
from tracekit.formats.sidefiles.identify import identify_side_file
from tracekit.inputs.archives import unpack_archive
from tracekit.inputs.compression import COMPRESSION_SUFFIXES
from tracekit.inputs.files import InputFile, display_name, saved_stream, unreadable, why_unread
from tracekit.inputs.members import is_archive
from tracekit.inputs.workspace import Workspace
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import HEAD_BYTES, Reader, SideKind
from tracekit.store.disk.manifest import is_store

STDIN = "-"
CONFIG_NAME = "tracekit.toml"

IGNORED = Problem("ignored_file", "info", "ignored: {reason}")
IGNORED_MORE = Problem("ignored_files", "info", "{count} more files were ignored")
UNREADABLE = Problem("unreadable_file", "error", "not read: {reason}")
PART_OF_FOLDER = Problem(
    "part_of_folder",
    "warning",
    "this is only the first file of a recording; name its folder to read the rest",
)

_MOST_IGNORED_LISTED = 50
_PARQUET_MAGIC = b"PAR1"
_TEXT = re.compile(rb"[\t\n\r -~]+")
_ARCHIVE_SUFFIXES = re.compile(
    rf"(\.(tar|tgz|txz|tzst|zip|{COMPRESSION_SUFFIXES}))+$", re.IGNORECASE
)


@dataclass(frozen=True)
class FoundCapture:
    relative: PurePosixPath
    reader: Reader
    file: InputFile
    parts: Sequence[InputFile] = ()


@dataclass(frozen=True)
class FoundSideFile:
    relative: PurePosixPath
    kind: SideKind
    file: InputFile


@dataclass
class Contents:
    """What one input holds. Paths are relative to `folder`, which is None for a single file.

    `location` is the full path that the folder has, or would have if unpacked in place.
    """

    location: PurePosixPath
    folder: Path | None
    captures: list[FoundCapture] = field(default_factory=list)
    is_archive: bool = False
    side_files: list[FoundSideFile] = field(default_factory=list)
    configs: list[InputFile] = field(default_factory=list)
    # The stores and archives in the folder, which are read only as inputs of their own.
    unopened: list[PurePosixPath] = field(default_factory=list)

    def paths(self) -> list[Path]:
        """List the files that are of use."""
        captures = [file for capture in self.captures for file in (capture.file, *capture.parts)]
        side_files = [side.file for side in self.side_files]
        return [file.path for file in (*captures, *side_files, *self.configs)]


class Walker:
    def __init__(self, readers: Sequence[Reader], workspace: Workspace) -> None:
        self._readers = readers
        self._workspace = workspace
        self._ignored = 0
        self.failures: list[InputError] = []

    def contents_of(self, given: str | os.PathLike[str]) -> Contents:
        """Look into a file, folder, archive or pipe. A file that is of no use is an error here."""
        path, name = self._seekable(given)
        location = PurePosixPath(display_name(os.path.abspath(name)))  # noqa: PTH100
        if path.is_dir():
            if whole := self.folder_capture(path, PurePosixPath(location.name)):
                return Contents(location.parent, None, [whole])
            return self._walk(Contents(location, path))
        file = InputFile(path, name, self._workspace)
        if is_archive(file.head):
            size = path.stat().st_size
            folder = unpack_archive(file.unpacked(), file.head, name, size, self._workspace)
            stem = _ARCHIVE_SUFFIXES.sub("", location.name) or location.name
            return self._walk(Contents(location.with_name(stem), folder, is_archive=True))
        contents = Contents(location.parent, None)
        if not self.add(contents, file, PurePosixPath(location.name)):
            raise InputError(name, why_useless(file), self.what_is_read())
        is_entry = any(found.reader.folder_entry == path.name for found in contents.captures)
        if is_entry and self.folder_capture(path.parent, PurePosixPath(location.parent.name)):
            self._workspace.log.report(PART_OF_FOLDER, source=location.name)
        return contents

    def what_is_read(self) -> str:
        formats = ", ".join(dict.fromkeys(reader.format for reader in self._readers))
        return f"tracekit reads these formats: {formats}"

    def why_empty(self, name: str, contents: Contents) -> str:
        """Advise on an input that holds no capture."""
        damage = [entry for entry in self._workspace.log if entry.source == name]
        if contents.is_archive and damage:
            return damage[0].message
        if not contents.unopened:
            return self.what_is_read()
        step = "unpack it and name" if contents.is_archive else "name"
        return f"{step} the stores or archives in it, such as {contents.unopened[0]}"

    def _seekable(self, given: str | os.PathLike[str]) -> tuple[Path, str]:
        if given == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("`-` reads a capture from standard input, but nothing is piped in")
            return saved_stream(sys.stdin.buffer, "stdin", self._workspace), "stdin"
        path, name = Path(given), display_name(given)
        try:
            os.stat(given)  # noqa: PTH116, as Path takes "" for the current folder.
            if path.is_dir() or path.is_file():
                return path, name
            if path.is_char_device():
                raise InputError(name, "it is a device, not a capture", self.what_is_read())
            with path.open("rb") as pipe:
                return saved_stream(pipe, path.name, self._workspace), name
        except OSError as error:
            raise unreadable(name, error) from error

    def _walk(self, contents: Contents) -> Contents:
        assert contents.folder is not None
        visited: set[Path] = set()
        unvisited = deque([(contents.folder, PurePosixPath())])
        while unvisited:
            path, relative = unvisited.pop()
            try:
                if not path.is_dir():
                    self._visit_file(contents, path, relative)
                elif (real := path.resolve()) not in visited:
                    visited.add(real)
                    for entry in reversed(self._visit_folder(contents, path, relative)):
                        # Links come last, so that what they point to keeps its own name.
                        queue = unvisited.appendleft if entry.is_symlink() else unvisited.append
                        queue((entry, relative / display_name(entry.name)))
            except OSError as error:
                self._fail(unreadable(str(relative), error))
            except InputError as error:
                self._fail(error)
        contents.captures = sorted(self._distinct(contents.captures), key=attrgetter("relative"))
        return contents

    def _distinct(self, captures: Sequence[FoundCapture]) -> list[FoundCapture]:
        """Drop the links to captures that are there already, such as `latest.pcap`."""
        distinct: dict[Path, FoundCapture] = {}
        for capture in captures:
            first = distinct.setdefault(capture.file.path.resolve(), capture)
            if first is not capture:
                self._ignore(capture.relative, f"it is the same file as {first.relative}")
        return list(distinct.values())

    def _visit_folder(self, contents: Contents, path: Path, relative: PurePosixPath) -> list[Path]:
        """Return the entries that are still to be visited."""
        if is_store(path):
            contents.unopened.append(relative)
            self._ignore(relative, "it is a store, which can only be read alone")
            return []
        if relative.parts and (whole := self.folder_capture(path, relative)):
            contents.captures.append(whole)
            return []
        return sorted(path.iterdir())

    def _visit_file(self, contents: Contents, path: Path, relative: PurePosixPath) -> None:
        if not path.is_file():
            self._ignore(relative, "it is not a regular file")
            return
        file = InputFile(path, str(relative), self._workspace)
        if not self.add(contents, file, relative):
            self._ignore(relative, why_useless(file))
            if len(file.head) < HEAD_BYTES:
                # Reports a stream that was cut too early to show what it held.
                file.unpacked()
            if is_archive(file.head):
                contents.unopened.append(relative)

    def add(self, contents: Contents, file: InputFile, relative: PurePosixPath) -> bool:
        """File it as what it is, and tell whether it is of use."""
        if relative.name == CONFIG_NAME:
            contents.configs.append(file)
        elif reader := next((r for r in self._readers if r.recognises(file.head)), None):
            contents.captures.append(FoundCapture(relative, reader, file))
        elif not is_archive(file.head) and (kind := identify_side_file(relative.name, file.head)):
            contents.side_files.append(FoundSideFile(relative, kind, file))
        else:
            return False
        return True

    def folder_capture(self, folder: Path, relative: PurePosixPath) -> FoundCapture | None:
        for reader in self._readers:
            entry = reader.folder_entry
            if entry is None or not (folder / entry).is_file():
                continue
            numbered = {
                int(path.suffix[1:]): path
                for path in folder.glob(f"{entry}.*")
                if path.stem == entry and path.suffix[1:].isdecimal() and path.is_file()
            }
            first, *parts = (
                InputFile(path, f"{relative}/{path.name}", self._workspace)
                for path in (folder / entry, *(numbered[number] for number in sorted(numbered)))
            )
            if parts and reader.recognises(first.head):
                return FoundCapture(relative, reader, first, parts)
        return None

    def _ignore(self, relative: PurePosixPath, reason: str) -> None:
        self._ignored += 1
        if self._ignored <= _MOST_IGNORED_LISTED:
            self._workspace.log.report(IGNORED, source=str(relative), reason=reason)
        else:
            self._workspace.log.report(IGNORED_MORE)

    def _fail(self, error: InputError) -> None:
        self.failures.append(error)
        self._workspace.log.report(UNREADABLE, source=error.file, reason=why_unread(error))


def why_useless(file: InputFile) -> str:
    if not file.head:
        return "its compressed data is empty or damaged" if file.is_compressed else "it is empty"
    if is_archive(file.head):
        return "it is an archive, which is read only when named as an input"
    if file.head.startswith(_PARQUET_MAGIC):
        return "it is a Parquet file, which is read only as part of its store's folder"
    if _TEXT.fullmatch(file.head):
        return "it is text, and no capture or side file"
    return f"it is no capture or side file (it starts with {file.head[:8].hex(' ')})"
