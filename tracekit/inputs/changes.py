"""Noticing that a capture shrank, or was overwritten, while it was read."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tracekit.errors import InputError
from tracekit.formats.binary.chunks import TAIL_BYTES
from tracekit.model.diagnostics import Problem

_CAUSE = "it shrank or was overwritten while it was read"
_ADVICE = "read a copy of it, or stop the recorder first"
CHANGED = Problem("input_changed", "warning", f"{_CAUSE}, so records may be missing; {_ADVICE}")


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
