"""Walking a folder, and telling by its first bytes what each file in it is."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pathlib import Path, PurePosixPath

from tracekit.errors import InputError
from tracekit.formats.sidefiles.identify import identify_side_file
from tracekit.inputs.files import InputFile, display_name, unreadable
from tracekit.inputs.members import is_archive
from tracekit.inputs.workspace import Workspace
from tracekit.model.reading import Reader, SideFile
from tracekit.store.disk.manifest import is_store

CONFIG_NAME = "tracekit.toml"

_OURS = "tracekit wrote it, so it is read only when named as an input"
_PARQUET_MAGIC = b"PAR1"
_TEXT = re.compile(rb"[\t\n\r -~]+")


class Walk:
    """The paths under `top`, with their names below it, in the folders that the caller enters.

    Links come last, so that `latest -> day-7` does not take that folder's name.
    """

    def __init__(self, top: Path) -> None:
        self._unvisited = deque([(top, PurePosixPath())])
        self._visited: set[Path] = set()

    def __iter__(self) -> Iterator[tuple[Path, PurePosixPath]]:
        while self._unvisited:
            yield self._unvisited.pop()

    def is_new(self, folder: Path) -> bool:
        """Tell whether this is the first of the names that lead to a folder."""
        is_new = (real := folder.resolve()) not in self._visited
        self._visited.add(real)
        return is_new

    def enter(self, folder: Path, name: PurePosixPath) -> None:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name, reverse=True):
            queue = self._unvisited.appendleft if entry.is_symlink() else self._unvisited.append
            queue((folder / entry.name, name / display_name(entry.name)))


class Kind(Enum):
    CAPTURE = auto()
    SIDE_FILE = auto()
    CONFIG = auto()
    # A tar or zip.
    ARCHIVE = auto()
    STORE = auto()
    UNREADABLE = auto()
    OTHER = auto()


@dataclass(frozen=True)
class FoundCapture:
    relative: PurePosixPath
    reader: Reader
    file: InputFile
    parts: Sequence[InputFile] = ()


@dataclass(frozen=True)
class Found:
    """A file or folder, and what it is. `reason` says why it is not read."""

    relative: PurePosixPath
    path: Path
    kind: Kind
    reason: str = ""
    # One file, or all those of a capture that is a folder.
    files: Sequence[InputFile] = ()
    capture: FoundCapture | None = None
    side_file: SideFile | None = None
    error: InputError | None = None


@dataclass(frozen=True)
class Finder:
    """Tells what files are, unpacking no more of them than that takes."""

    readers: Sequence[Reader]
    workspace: Workspace
    # Gives the caller's own reason not to look into a folder.
    why_skipped: Callable[[Path], str | None] = lambda _: None

    def under(self, top: Path, prefix: PurePosixPath | None = None) -> Iterator[Found]:
        walk = Walk(top)
        for path, name in walk:
            relative = prefix / name if prefix else name
            try:
                if path.is_file():
                    yield self._in_folder(InputFile(path, str(relative), self.workspace), relative)
                elif not path.is_dir():
                    yield Found(relative, path, Kind.OTHER, "it is not a regular file")
                elif not walk.is_new(path):
                    reason = "it links to a folder that is read under its own name"
                    yield Found(relative, path, Kind.OTHER, reason)
                elif whole := self.folder(path, relative):
                    yield whole
                else:
                    walk.enter(path, name)
            except OSError as error:
                yield Found(relative, path, Kind.UNREADABLE, error=unreadable(str(relative), error))
            except InputError as error:
                yield Found(relative, path, Kind.UNREADABLE, error=error)

    def _in_folder(self, file: InputFile, relative: PurePosixPath) -> Found:
        """Skip our own outputs, so that a second run reads what the first did."""
        found = self.file(file, relative)
        if found.capture and found.capture.reader.is_ours(file.head):
            return Found(relative, file.path, Kind.OTHER, _OURS, [file])
        return found

    def file(self, file: InputFile, relative: PurePosixPath) -> Found:
        found = partial(Found, relative, file.path, files=[file])
        if relative.name == CONFIG_NAME:
            return found(Kind.CONFIG)
        if is_archive(file.head):
            return found(
                Kind.ARCHIVE, "it is an archive, which is read only when named as an input"
            )
        if reader := next((r for r in self.readers if r.recognises(file.head)), None):
            return found(Kind.CAPTURE, capture=FoundCapture(relative, reader, file))
        if side_kind := identify_side_file(relative.name, file.head):
            return found(Kind.SIDE_FILE, side_file=SideFile(side_kind, file.name, file.unpacked))
        return found(Kind.OTHER, _why_useless(file))

    def folder(self, folder: Path, relative: PurePosixPath) -> Found | None:
        """Return what a folder is as a whole, or None if its files count one by one."""
        if reason := self.why_skipped(folder):
            return Found(relative, folder, Kind.OTHER, reason)
        if is_store(folder):
            return Found(
                relative, folder, Kind.STORE, "it is a store, which can only be read alone"
            )
        for reader in self.readers:
            entry = reader.folder_entry
            if entry is None or not (folder / entry).is_file():
                continue
            numbered = {
                int(path.suffix[1:]): path
                for path in folder.glob(f"{entry}.*")
                if path.stem == entry and path.suffix[1:].isdecimal() and path.is_file()
            }
            files = [
                InputFile(path, f"{relative}/{path.name}", self.workspace)
                for path in (folder / entry, *(numbered[number] for number in sorted(numbered)))
            ]
            if numbered and reader.recognises(files[0].head):
                capture = FoundCapture(relative, reader, files[0], files[1:])
                return Found(relative, folder, Kind.CAPTURE, files=files, capture=capture)
        return None


def _why_useless(file: InputFile) -> str:
    if not file.head:
        return "its compressed data is empty or damaged" if file.is_compressed else "it is empty"
    if file.head.startswith(_PARQUET_MAGIC):
        return "it is a Parquet file, which is read only as part of its store's folder"
    if _TEXT.fullmatch(file.head):
        return "it is text, and no capture or side file"
    return f"it is no capture or side file (it starts with {file.head[:8].hex(' ')})"
