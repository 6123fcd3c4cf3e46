"""Checking and tidying what jobs have written."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tracekit.store.disk.atomic import is_partial
from tracekit.store.disk.manifest import is_store


def total_bytes(outputs: Iterable[Path]) -> int | None:
    """Sum the sizes of files and stores. None if one is missing."""
    try:
        return sum(map(_size, outputs))
    except OSError:
        return None


def _size(path: Path) -> int:
    try:
        return sum(part.stat().st_size for part in os.scandir(path))
    except NotADirectoryError:
        return path.stat().st_size


def remove_outputs(outputs: Iterable[Path]) -> None:
    """A folder that is no store is somebody else's."""
    for path in outputs:
        if is_store(path) or not os.path.isdir(path):  # noqa: PTH112, as it never raises.
            _remove(path)


def remove_partial_outputs(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            for name in filter(is_partial, os.listdir(folder)):  # noqa: PTH208
                _remove(folder / name)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()
