"""What lies in an archive, judged by the first bytes of each file."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path, PurePosixPath

from tracekit.batch.index import JOURNAL_NAME
from tracekit.errors import InputError
from tracekit.inputs.compression import COMPRESSION_SUFFIXES
from tracekit.inputs.files import InputFile, display_name, unreadable, why_unread
from tracekit.inputs.members import is_archive
from tracekit.inputs.walking import Contents, Walker, why_useless
from tracekit.inputs.workspace import Workspace
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.pipeline.registry import readers
from tracekit.store.disk.manifest import MANIFEST_NAME, is_store

_PACKED_ENDING = re.compile(rf"(\.({COMPRESSION_SUFFIXES}))+$")
_USUAL_NAME = re.compile(
    r".*\.(pcap|pcapng|cap|xentrace)\d*|perf.*\.data(\.old|\.\d+)?|xentrace[^.]*(\.bin|\.raw)?",
    re.IGNORECASE,
)
_BINARY = re.compile(rb"[\x00-\x08]")


class Kind(Enum):
    CAPTURE = auto()
    # A tar or zip.
    BUNDLE = auto()
    # Not readable, but named like a capture: skipping it would hide a loss.
    DAMAGED = auto()
    SIDE_FILE = auto()
    CONFIG = auto()
    OTHER = auto()


@dataclass
class Entry:
    """A file, or a capture that is a folder. `reason` says what is wrong with it."""

    name: PurePosixPath
    path: Path
    kind: Kind
    reason: str = ""
    is_text: bool = True
    # The size and modification time of each of its files.
    stamps: list[tuple[int, int]] = field(default_factory=list)


def survey(archive: Path, output: Path) -> list[Entry]:
    """List the archive in order of name, without looking into stores or the outputs of batches."""
    workspace = Workspace(DiagnosticLog())
    try:
        entries = _Survey(workspace, output).walk(archive)
    finally:
        workspace.remove()
    _mark_damaged(entries)
    return sorted(entries, key=lambda entry: entry.name.parts)


class _Survey:
    def __init__(self, workspace: Workspace, output: Path) -> None:
        self._workspace = workspace
        self._walker = Walker(readers(), workspace)
        self._output = output.resolve()
        self._visited: set[Path] = set()
        self._entries: list[Entry] = []

    def walk(self, archive: Path) -> list[Entry]:
        unvisited = [(archive, PurePosixPath())]
        linked: list[tuple[Path, PurePosixPath]] = []
        # Links come last, so that `latest -> day-7` does not take that folder's name.
        while unvisited or linked:
            folder, name = (unvisited or linked).pop()
            try:
                children = self._children(folder, name)
            except OSError as error:
                if not name.parts:
                    raise unreadable(display_name(archive), error) from error
                self._add_damaged(folder, name, unreadable(str(name), error))
                continue
            except InputError as error:
                self._add_damaged(folder, name, error)
                continue
            for child in children:
                place = folder / child.name, name / display_name(child.name)
                if not os.path.isdir(child):  # noqa: PTH112, as it never raises.
                    self._add_file(*place)
                else:
                    (linked if child.is_symlink() else unvisited).append(place)
        return self._entries

    def _children(self, folder: Path, name: PurePosixPath) -> list[os.DirEntry[str]]:
        """Return what is still to be visited in a folder."""
        children = sorted(os.scandir(folder), key=lambda child: child.name, reverse=True)
        if reason := self._why_skipped(folder, {child.name for child in children}):
            self._entries.append(Entry(name, folder, Kind.OTHER, reason))
        elif whole := self._walker.folder_capture(folder, name):
            stamps = [_stamp(file.path) for file in (whole.file, *whole.parts)]
            self._entries.append(Entry(name, folder, Kind.CAPTURE, stamps=stamps))
        else:
            return children
        return []

    def _why_skipped(self, folder: Path, names: set[str]) -> str | None:
        real = folder.resolve()
        if real in self._visited:
            return "it links to a folder that is read under its own name"
        self._visited.add(real)
        if real == self._output or JOURNAL_NAME in names:
            return "it is the output of a batch"
        return "it is a store" if MANIFEST_NAME in names and is_store(folder) else None

    def _add_file(self, path: Path, name: PurePosixPath) -> None:
        try:
            if path.is_file():
                self._entries.append(self._examined(path, name))
            else:
                self._entries.append(Entry(name, path, Kind.OTHER, "it is not a regular file"))
        except OSError as error:
            self._add_damaged(path, name, unreadable(str(name), error))
        except InputError as error:
            self._add_damaged(path, name, error)

    def _examined(self, path: Path, name: PurePosixPath) -> Entry:
        file, found = InputFile(path, str(name), self._workspace), Contents(name, None)
        entry = Entry(name, path, Kind.OTHER, stamps=[_stamp(path)])
        if is_archive(file.head):
            entry.kind = Kind.BUNDLE
        elif not self._walker.add(found, file, name):
            entry.reason = why_useless(file)
            entry.is_text = bool(file.head) and not _BINARY.search(file.head)
        elif found.captures:
            entry.kind = Kind.CAPTURE
        else:
            entry.kind = Kind.CONFIG if found.configs else Kind.SIDE_FILE
        return entry

    def _add_damaged(self, path: Path, name: PurePosixPath, error: InputError) -> None:
        entry = Entry(name, path, Kind.DAMAGED, why_unread(error))
        with suppress(OSError):
            entry.stamps.append(_stamp(path))
        self._entries.append(entry)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _mark_damaged(entries: list[Entry]) -> None:
    """A capture whose start is lost can be told only by its name: a usual one, or its peers'."""

    def plain_name(entry: Entry) -> PurePosixPath:
        return PurePosixPath(_PACKED_ENDING.sub("", entry.name.name))

    others = [entry for entry in entries if entry.kind is Kind.OTHER and not entry.path.is_dir()]
    if not others:
        return
    suffixes = {plain_name(entry).suffix for entry in entries if entry.kind is Kind.CAPTURE} - {""}
    for entry in others:
        name = plain_name(entry)
        # macOS leaves `._x.pcap` beside `x.pcap`, and rsync writes to a hidden name.
        if not name.name.startswith(".") and (
            _USUAL_NAME.fullmatch(name.name) or (name.suffix in suffixes and not entry.is_text)
        ):
            entry.kind = Kind.DAMAGED
            entry.reason += "; copy or record it again"
