"""A file among the inputs, seen through its compression, and watched while it is read."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from tracekit.errors import InputError, writing_temporary_files
from tracekit.formats.binary.chunks import TAIL_BYTES
from tracekit.inputs.workspace import Workspace, decompress, decompressed_head, decompressor_for
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import HEAD_BYTES

MAX_COMPRESSION_LAYERS = 3

_CAUSE = "it shrank or was overwritten while it was read"
_ADVICE = "read a copy of it, or stop the recorder first"
CHANGED = Problem("input_changed", "warning", f"{_CAUSE}, so records may be missing; {_ADVICE}")


def display_name(path: str | os.PathLike[str]) -> str:
    """Spell a path as text. Bytes that are not UTF-8 stay visible, as `\\xff`."""
    return os.fsencode(path).decode("utf-8", "backslashreplace")


def unreadable(name: str, error: OSError) -> InputError:
    missing = isinstance(error, FileNotFoundError | NotADirectoryError)
    cause = "no such file or folder" if missing else f"cannot be read ({error.strerror})"
    return InputError(name, cause, "check the path" if missing else "check its permissions")


def why_unread(error: InputError) -> str:
    """Word the error for a place that names the file already."""
    place = "" if error.offset is None else f"at offset {error.offset}, "
    return f"{place}{error.cause}; {error.advice}"


class InputFile:
    """A file that may be compressed. `head` is the start of its plain content."""

    def __init__(self, path: Path, name: str, workspace: Workspace) -> None:
        self.path = path
        self.name = name
        self._workspace = workspace
        self._current = path
        self._layers = 0
        self.head = self._peek()
        self.is_compressed = self._opener is not None
        while self._opener is not None and decompressor_for(self.head):
            self._unwrap()

    def unpacked(self) -> Path:
        """Return the path of the plain content."""
        while self._opener is not None:
            self._unwrap()
        return self._current

    def _peek(self) -> bytes:
        try:
            with self._current.open("rb") as file:
                head = file.read(HEAD_BYTES)
        except OSError as error:
            raise unreadable(self.name, error) from error
        self._opener = decompressor_for(head)
        if self._opener is None:
            return head
        return decompressed_head(self._current, self._opener, HEAD_BYTES)

    def _unwrap(self) -> None:
        assert self._opener is not None
        self._layers += 1
        if self._layers > MAX_COMPRESSION_LAYERS:
            cause = f"it is compressed over {MAX_COMPRESSION_LAYERS} times, the nesting limit"
            raise InputError(self.name, cause, "unpack it yourself")
        self._current = decompress(self._current, self._opener, self.name, self._workspace)
        self.head = self._peek()


def saved_stream(stream: BinaryIO, name: str, workspace: Workspace) -> Path:
    """Copy a pipe to a file, since readers need to seek."""
    with writing_temporary_files():
        path = workspace.new_path(name)
        with path.open("wb") as file:
            shutil.copyfileobj(stream, file, 1 << 20)
    return path


@contextmanager
def watching(
    source: str, files: Sequence[Path], report: Callable[[Problem], None]
) -> Iterator[None]:
    """Report if a file loses its last bytes during the block. Growing is no change.

    Its size would not tell: a recorder that writes on after a truncation leaves a hole of zeros.
    """
    before = [(file, status := file.stat(), _tail(file, status.st_size)) for file in files]

    def changed() -> bool:
        return any(_has_changed(*each) for each in before)

    try:
        yield
    except Exception as error:
        # A reader's second pass relies on what its first one found.
        if changed():
            raise InputError(source, _CAUSE, _ADVICE) from error
        raise
    if changed():
        report(CHANGED)


def _has_changed(path: Path, status: os.stat_result, tail: bytes) -> bool:
    """A file that was removed or renamed stays whole for the reader that has it open."""
    try:
        return os.path.samestat(path.stat(), status) and _tail(path, status.st_size) != tail
    except FileNotFoundError:
        return False


def _tail(path: Path, end: int) -> bytes:
    with path.open("rb") as file:
        return file.read(end - file.seek(max(0, end - TAIL_BYTES)))
