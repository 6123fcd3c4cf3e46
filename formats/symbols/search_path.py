"""Where symbol files may be: among the side files, under the symbol folders, or on this machine."""

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from tracekit.errors import InputError
from tracekit.formats.symbols.elf import ElfFile
from tracekit.formats.symbols.module import Module, id_spellings
from tracekit.formats.symbols.problems import UnusableError
from tracekit.model.reading import Capture, SideFile, SideKind

LOCAL_ROOT = Path("/")

# Files here look regular, but reading one may block or act on a device.
_PSEUDO_FILE_SYSTEMS = ("/proc", "/sys", "/dev")
_COMPRESSION_SUFFIXES = (".gz", ".xz", ".zst")


@dataclass(frozen=True)
class Candidate:
    """A file that may hold symbols. One that the user did not supply must prove its build id."""

    label: str
    locate: Callable[[], Path]
    supplied: bool = True

    @property
    def name(self) -> str:
        return plain_name(posixpath.basename(self.label))


def plain_name(name: str) -> str:
    stem, suffix = posixpath.splitext(name)
    return stem if suffix in _COMPRESSION_SUFFIXES else name


class SearchPath:
    """Lists the candidates that exist, and opens each ELF file once."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._opened: dict[Path, ElfFile] = {}

    def side_files(self, kind: SideKind) -> list[Candidate]:
        return [Candidate(file.name, _unpacker(file)) for file in self._capture.side_files_of(kind)]

    def in_folders(self, paths: Iterable[str]) -> Iterator[Candidate]:
        """Look for each of `paths` in each symbol folder."""
        for path in paths:
            for folder in self._capture.symbol_folders:
                yield from self._as_named(folder, path)

    def matching(self, patterns: Iterable[str], local: bool = False) -> Iterator[Candidate]:
        """Look for our own glob patterns in each symbol folder, or on this machine."""
        for pattern in patterns:
            for folder in [LOCAL_ROOT] if local else self._capture.symbol_folders:
                for path in sorted(folder.glob(pattern)):
                    relative = str(path.relative_to(folder))
                    if local:
                        yield from _under(folder, relative, supplied=False)
                    else:
                        yield from self._as_named(folder, relative)

    def _as_named(self, folder: Path, path: str) -> Iterator[Candidate]:
        name = self._capture.symbol_folders[folder]
        for found in _under(folder, path):
            yield replace(found, label=str(name / Path(found.label).relative_to(folder)))

    def on_this_machine(self, paths: Iterable[str]) -> Iterator[Candidate]:
        for path in paths:
            yield from _under(LOCAL_ROOT, path, supplied=False)

    def cached(self, module: Module, leaves: Iterable[str], local: bool) -> Iterator[Candidate]:
        """Look in perf's build-id cache, which `perf archive` packs without its `.debug`."""
        paths = [
            posixpath.join(entry, leaf)
            for build_id in (id_spellings(module.known_id) if module.known_id else [])
            for entry in (
                f".build-id/{build_id[:2]}/{build_id[2:]}",
                # The first is a link to this, and links do not survive every copy.
                f"{_cache_name(module)}/{build_id}",
            )
            for leaf in leaves
        ]
        if not local:
            return self.in_folders(f"{cache}/{path}" for cache in (".debug", "") for path in paths)
        cache = Path(os.path.expanduser("~/.debug"))  # noqa: PTH111 (pathlib fails with no home)
        return (found for path in paths for found in _under(cache, path, supplied=False))

    def elf(self, candidate: Candidate) -> ElfFile:
        path = candidate.locate()
        if path not in self._opened:
            self._opened[path] = ElfFile(path)
        return self._opened[path]


def _cache_name(module: Module) -> str:
    """A kernel is recorded as `[kernel.kallsyms]_text`, and cached without the symbol."""
    name, bracket, _ = module.clean_path.partition("]")
    return name + bracket if name.startswith("[") else module.clean_path


def _unpacker(file: SideFile) -> Callable[[], Path]:
    def locate() -> Path:
        try:
            return file.unpacked().resolve()
        except InputError as error:
            raise UnusableError(f"it cannot be unpacked ({error})") from error

    return locate


def _under(folder: Path, path: str, supplied: bool = True) -> Iterator[Candidate]:
    """Yield the regular file at `path`, if there is one. `..` stops at the folder."""
    named = folder / posixpath.normpath("/" + path).lstrip("/")
    try:
        if named.is_symlink() and (target := named.readlink()).is_absolute():
            # In a copy of a file system, such a link means the copy's root.
            rerooted = folder / posixpath.normpath(target).lstrip("/")
            named = rerooted if rerooted.is_file() else named
        if not named.is_file():
            return
        real = named.resolve()
    except (OSError, ValueError):
        return
    # A link that leads out of the folder leads to a file of this machine.
    supplied = supplied and real.is_relative_to(folder.resolve())
    if supplied or not any(map(real.is_relative_to, _PSEUDO_FILE_SYSTEMS)):
        yield Candidate(str(named), lambda: real, supplied)
