"""What one input holds: its captures, its side files and its options."""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter
from pathlib import Path, PurePosixPath

from tracekit.errors import InputError, UsageError
from tracekit.inputs.archives import MAX_ARCHIVE_LAYERS, Unpacker
from tracekit.inputs.files import InputFile, display_name, saved_stream, unreadable, why_unread
from tracekit.inputs.walking import Finder, Found, FoundCapture, Kind
from tracekit.inputs.workspace import Workspace
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import HEAD_BYTES, Reader, SideFile
from tracekit.model.suffixes import ARCHIVE, stem

STDIN = "-"

IGNORED = Problem("ignored_file", "info", "ignored: {reason}")
IGNORED_MORE = Problem("ignored_files", "info", "{count} more files were ignored")
UNREADABLE = Problem("unreadable_file", "error", "not read: {reason}")
PART_OF_FOLDER = Problem(
    "part_of_folder",
    "warning",
    "this is only the first file of a recording; name its folder to read the rest",
)

_MOST_IGNORED_LISTED = 50


@dataclass
class Contents:
    """What one input holds. Paths are relative to `folder`, which is None for a single file.

    `location` is the full path that the folder has, or would have if unpacked in place.
    """

    location: PurePosixPath
    folder: Path | None
    is_archive: bool = False
    captures: list[FoundCapture] = field(default_factory=list)
    side_files: dict[PurePosixPath, SideFile] = field(default_factory=dict)
    configs: list[InputFile] = field(default_factory=list)
    # The stores and archives in the folder, which are read only as inputs of their own.
    unopened: list[PurePosixPath] = field(default_factory=list)
    # Every file that is of use.
    paths: list[Path] = field(default_factory=list)


class Walker:
    """Looks into inputs, and reports what it cannot use.

    `failures` are the unreadable files, and `pipes` says where each pipe was saved.
    """

    def __init__(self, readers: Sequence[Reader], workspace: Workspace) -> None:
        self.readers = readers
        self._finder = Finder(readers, workspace)
        self._workspace = workspace
        self._ignored = 0
        self.failures: list[InputError] = []
        self.pipes: dict[str | os.PathLike[str], Path] = {}

    def contents_of(self, given: str | os.PathLike[str]) -> Contents:
        """Look into a file, folder, archive or pipe. A file that is of no use is an error here."""
        path, name = self._seekable(given)
        location = PurePosixPath(display_name(os.path.abspath(name)))  # noqa: PTH100
        own_name = PurePosixPath(location.name)
        if path.is_dir():
            if whole := self._finder.folder(path, own_name):
                return self._filled(Contents(location.parent, None), [whole])
            return self._filled(Contents(location, path), self._finder.under(path))
        found = self._finder.file(file := InputFile(path, name, self._workspace), own_name)
        if found.kind is Kind.ARCHIVE:
            return self._unpacked(file, location.with_name(stem(location.name, ARCHIVE)))
        if found.kind is Kind.OTHER:
            raise InputError(name, found.reason, self.what_is_read())
        if found.capture and found.capture.reader.folder_entry == path.name:
            around = self._finder.folder(path.parent, PurePosixPath(location.parent.name))
            if around and around.kind is Kind.CAPTURE:
                self._workspace.log.report(PART_OF_FOLDER, source=location.name)
        return self._filled(Contents(location.parent, None), [found])

    def what_is_read(self) -> str:
        formats = ", ".join(dict.fromkeys(reader.format for reader in self.readers))
        return f"tracekit reads these formats: {formats}"

    def why_empty(self, contents: Contents) -> str:
        """Advise on an input that holds no capture."""
        if not contents.unopened:
            return self.what_is_read()
        step = "unpack it and name" if contents.is_archive else "name"
        return f"{step} the stores or archives in it, such as {contents.unopened[0]}"

    def _seekable(self, given: str | os.PathLike[str]) -> tuple[Path, str]:
        if given == STDIN:
            if sys.stdin is None or sys.stdin.isatty():
                raise UsageError("`-` reads a capture from standard input, but nothing is piped in")
            self.pipes[given] = saved_stream(sys.stdin.buffer, "stdin", self._workspace)
            return self.pipes[given], "stdin"
        path, name = Path(given), display_name(given)
        try:
            os.stat(given)  # noqa: PTH116, as Path takes "" for the current folder.
            if path.is_dir() or path.is_file():
                return path, name
            if path.is_char_device():
                raise InputError(name, "it is a device, not a capture", self.what_is_read())
            with path.open("rb") as pipe:
                self.pipes[given] = saved_stream(pipe, path.name, self._workspace)
                return self.pipes[given], name
        except OSError as error:
            raise unreadable(name, error) from error

    def _unpacked(self, archive: InputFile, location: PurePosixPath) -> Contents:
        """Look into an archive. While it shows no capture, the archives in it become folders."""
        unpacker = Unpacker(archive, self._workspace)
        everything = list(self._finder.under(unpacker.folder))
        for layer in count(1):
            inner = [f for f in everything if f.kind is Kind.ARCHIVE and not f.path.is_symlink()]
            if not inner or any(found.kind is Kind.CAPTURE for found in everything):
                break
            if layer == MAX_ARCHIVE_LAYERS:
                cause = f"it has archives over {MAX_ARCHIVE_LAYERS} deep, the nesting limit"
                raise InputError(archive.name, cause, "unpack it yourself")
            everything = [found for found in everything if found.kind is not Kind.ARCHIVE]
            for found in inner:
                folder = unpacker.unpack_inner(*found.files)
                name = found.relative.with_name(display_name(folder.name))
                everything += self._finder.under(folder, name)
        contents = self._filled(Contents(location, unpacker.folder, True), everything)
        damage = [entry for entry in self._workspace.log if entry.source == archive.name]
        if damage and not contents.paths:
            raise InputError(archive.name, "no capture could be unpacked", damage[0].message)
        return contents

    def _filled(self, contents: Contents, everything: Iterable[Found]) -> Contents:
        for found in everything:
            try:
                self._add(contents, found)
            except InputError as error:
                self.failures.append(error)
                self._workspace.log.report(UNREADABLE, source=error.file, reason=why_unread(error))
        contents.captures = sorted(self._distinct(contents.captures), key=attrgetter("relative"))
        return contents

    def _add(self, contents: Contents, found: Found) -> None:
        if found.error:
            raise found.error
        if not found.reason:
            contents.paths += [file.path for file in found.files]
        if found.capture:
            contents.captures.append(found.capture)
        elif found.side_file:
            contents.side_files[found.relative] = found.side_file
        elif found.kind is Kind.CONFIG:
            contents.configs += found.files
        else:
            self._ignore(found.relative, found.reason)
            if found.kind in (Kind.STORE, Kind.ARCHIVE):
                contents.unopened.append(found.relative)
            if found.files and len(found.files[0].head) < HEAD_BYTES:
                # Reports a stream that was cut too early to show what it held.
                found.files[0].unpacked()

    def _distinct(self, captures: Sequence[FoundCapture]) -> list[FoundCapture]:
        """Drop the links to captures that are there already, such as `latest.pcap`."""
        distinct: dict[Path, FoundCapture] = {}
        for capture in captures:
            first = distinct.setdefault(capture.file.path.resolve(), capture)
            if first is not capture:
                self._ignore(capture.relative, f"it is the same file as {first.relative}")
        return list(distinct.values())

    def _ignore(self, relative: PurePosixPath, reason: str) -> None:
        self._ignored += 1
        if self._ignored <= _MOST_IGNORED_LISTED:
            self._workspace.log.report(IGNORED, source=str(relative), reason=reason)
        else:
            self._workspace.log.report(IGNORED_MORE)
