"""Output that appears whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import TracekitError

# Unnamed files stay open until the folder is complete, and a process may hold only so many.
_MOST_UNNAMED_FILES = 200

_PARTIAL_PREFIX, _PARTIAL_SUFFIX = ".tracekit-", ".partial"


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` if the block succeeds. A device or pipe is just written."""
    with _explained(path):
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
            return
        path = path.resolve()
        staged = _sibling(path)
        try:
            unnamed = _open_unnamed(path.parent)
            with unnamed or staged.open("xb") as file:
                yield file
                if unnamed:
                    _give_name(unnamed, staged)
            _inherit_mode(staged, path)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


class StagedFolder:
    """The files of a folder that is not in place yet."""

    def __init__(self, staged: Path, open_files: ExitStack) -> None:
        self._staged = staged
        self._open_files = open_files
        self._unnamed: dict[str, BinaryIO] = {}

    @contextmanager
    def file(self, name: str) -> Iterator[BinaryIO]:
        has_room = len(self._unnamed) < _MOST_UNNAMED_FILES
        if has_room and (unnamed := _open_unnamed(self._staged.parent)):
            self._unnamed[name] = self._open_files.enter_context(unnamed)
            yield unnamed
        else:
            self._staged.mkdir(exist_ok=True)
            with (self._staged / name).open("xb") as named:
                yield named

    def assemble(self) -> None:
        self._staged.mkdir(exist_ok=True)
        for name, file in self._unnamed.items():
            _give_name(file, self._staged / name)


@contextmanager
def whole_folder(path: Path) -> Iterator[StagedFolder]:
    """Yield a folder that replaces `path`, and all that is in it, if the block succeeds."""
    with _explained(path), ExitStack() as open_files:
        path = path.resolve()
        staged, retired = _sibling(path), _sibling(path)
        try:
            folder = StagedFolder(staged, open_files)
            yield folder
            folder.assemble()
            _inherit_mode(staged, path)
            if path.exists():
                path.rename(retired)
            staged.rename(path)
        finally:
            if retired.exists() and not path.exists():
                retired.rename(path)
            shutil.rmtree(staged, ignore_errors=True)
            shutil.rmtree(retired, ignore_errors=True)


def is_partial(name: str) -> bool:
    """Tell whether a file or folder is still being written, or was when its writer was killed."""
    return name.startswith(_PARTIAL_PREFIX) and name.endswith(_PARTIAL_SUFFIX)


def _inherit_mode(staged: Path, old: Path) -> None:
    """An output that was made private stays so. Not every file system has modes."""
    with suppress(OSError):
        shutil.copymode(old, staged)


def _sibling(path: Path) -> Path:
    return path.with_name(_PARTIAL_PREFIX + os.urandom(8).hex() + _PARTIAL_SUFFIX)


def _open_unnamed(folder: Path) -> BinaryIO | None:
    """Open a file that even `kill -9` cannot leave behind, where the system has them."""
    if not hasattr(os, "O_TMPFILE") or not Path("/proc/self/fd").is_dir():
        return None
    try:
        return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
            return None
        raise


def _give_name(file: BinaryIO, path: Path) -> None:
    file.flush()
    # Passing a folder makes Python call linkat, which alone follows the link in /proc.
    folder = os.open(path.parent, os.O_PATH)
    try:
        os.link(f"/proc/self/fd/{file.fileno()}", path.name, dst_dir_fd=folder)
    finally:
        os.close(folder)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        advice = {
            errno.ENOENT: "create its folder first",
            errno.ENOSPC: "free some space, or write elsewhere",
        }.get(error.errno or 0, "choose another output")
        raise TracekitError(f"cannot write {path}: {error.strerror or error}; {advice}") from error
