"""Finding the stores under a folder."""

import os
from dataclasses import dataclass
from pathlib import Path

from tracekit.errors import InputError
from tracekit.store.disk.atomic import is_partial
from tracekit.store.disk.manifest import MANIFEST_NAME, STORE_SUFFIX, is_store, read_manifest


@dataclass(frozen=True)
class Store:
    """`trace` is its path below `root`, without the suffix. `tables` are those that have a file."""

    trace: str
    root: Path
    path: Path
    tables: frozenset[str]


def find_stores(folder: Path) -> list[Store]:
    """List them in order of `trace`. One that cannot be read is an error: totals would be wrong."""
    top = Path(os.path.abspath(folder))  # noqa: PTH100
    root = top.parent if is_store(top) else top
    stores: dict[str, Store] = {}
    for path in _store_paths(top):
        trace = str(path.relative_to(root)).removesuffix(STORE_SUFFIX)
        if trace in stores:
            raise InputError(str(path), f"another store is named {trace} too", "rename one")
        if not _is_utf8(str(path)):
            raise InputError(
                ascii(str(path)), "SQL cannot open a path that is not UTF-8", "rename it"
            )
        stores[trace] = Store(trace, root, path, frozenset(read_manifest(path).tables))
    if not stores:
        raise InputError(str(folder), "it holds no store", "make some with `tracekit batch`")
    return [stores[trace] for trace in sorted(stores)]


def _store_paths(top: Path) -> list[Path]:
    """Follow links, last, so that a store keeps its own name and is not counted twice."""
    found, visited = [], set()
    unvisited = [top]
    linked: list[Path] = []
    while unvisited or linked:
        path = (unvisited or linked).pop()
        try:
            status = path.stat()
            if (identity := (status.st_dev, status.st_ino)) in visited:
                continue
            visited.add(identity)
            if is_store(path) or (path.suffix == STORE_SUFFIX and (path / MANIFEST_NAME).exists()):
                found.append(path)
                continue
            for child in os.scandir(path):
                if os.path.isdir(child) and not is_partial(child.name):  # noqa: PTH112
                    (linked if child.is_symlink() else unvisited).append(path / child.name)
        except OSError as error:
            raise InputError(str(path), error.strerror or "", "name a folder of stores") from error
    return found


def _is_utf8(text: str) -> bool:
    return text == text.encode(errors="replace").decode()
