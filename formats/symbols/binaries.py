"""Finding the ELF files of a program, library or kernel module, and naming addresses with them."""

import posixpath
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.symbols.elf import ElfFile
from tracekit.formats.symbols.elf_symbols import has_full_symbols, read_symbols
from tracekit.formats.symbols.module import Module, id_spellings
from tracekit.formats.symbols.plt import Plt
from tracekit.formats.symbols.problems import UNCHECKED, Refusals, SymbolDiagnostics, UnusableError
from tracekit.formats.symbols.search_path import Candidate, SearchPath, plain_name
from tracekit.formats.symbols.table import SymbolTable

# An old cache's entry is the file itself; a newer one's is a folder.
_CACHE_LEAVES = ("elf", "debug", "vdso", "")


@dataclass(frozen=True)
class Binary:
    """One usable file."""

    label: str
    elf: ElfFile
    symbols: SymbolTable
    plt: Plt
    # Whether its build id is the recorded one.
    proven: bool

    def names_at_offsets(self, offsets: Array) -> Array:
        addresses = np.zeros_like(offsets)
        is_mapped = np.zeros(len(offsets), bool)
        for segment in reversed(self.elf.segments):
            within = offsets - np.uint64(segment.offset % 2**64)
            inside = within < segment.size
            addresses[inside] = within[inside] + np.uint64(segment.address)
            is_mapped |= inside
        names = self.symbols.names_at(addresses)
        self.plt.rename(addresses, names)
        names[~is_mapped] = None
        return names


def check_id(elf: ElfFile, wanted: str | None, supplied: bool) -> bool:
    """Tell whether a file is proven to be the one wanted. Raise if it must not be used."""
    if wanted and elf.build_id and elf.build_id != wanted:
        found, wanted = id_spellings(elf.build_id)[-1], id_spellings(wanted)[-1]
        raise UnusableError(f"its build id is {found}, but {wanted} was recorded")
    proven = wanted is not None and elf.build_id == wanted
    if not (proven or supplied):
        raise UnusableError("it has no build id to compare")
    return proven


class BinaryFinder:
    """Finds one module's binary and, if that is stripped, its debug file."""

    def __init__(self, module: Module, search: SearchPath, diagnostics: SymbolDiagnostics) -> None:
        self._module = module
        self._search = search
        self._diagnostics = diagnostics
        self._refusals = Refusals()

    def run(self) -> Binary | None:
        """Return the binary, with the fullest symbols that belong to it."""
        binary = self._find_binary()
        is_complete = binary is not None and has_full_symbols(binary.elf)
        if binary and not is_complete:
            debug = self._find_debug(binary)
            is_complete = debug is not None
            if symbols := debug.symbols if debug else self._with_mini_debug_info(binary):
                binary = replace(binary, symbols=symbols, plt=Plt(binary.elf, symbols))
        self._diagnostics.add_refusals(self._refusals, is_complete)
        if binary and not binary.proven:
            lacking = "the file" if self._module.known_id else "the recording"
            self._diagnostics.add(UNCHECKED, f"{binary.label} ({lacking} has no build id)")
        return binary

    def _find_binary(self) -> Binary | None:
        """Prefer a proven file, then one with code: a debug file alone is the last resort."""
        wanted = self._module.known_id
        usable = []
        for candidate in self._candidates(wanted, self._module.file_name + ".debug"):
            with self._refusals.trying(candidate.label, candidate.supplied):
                binary = self._load(candidate, wanted)
                if binary.elf.has_code and (binary.proven or not wanted):
                    return binary
                usable.append(binary)
        return max(usable, key=lambda found: (found.proven, found.elf.has_code), default=None)

    def _find_debug(self, binary: Binary) -> Binary | None:
        name, crc = self._module.file_name + ".debug", None
        with self._refusals.trying(binary.label):
            name, crc = binary.elf.debug_link() or (name, crc)
        for candidate in self._candidates(binary.elf.build_id, posixpath.basename(name)):
            with self._refusals.trying(candidate.label, candidate.supplied):
                elf = self._search.elf(candidate)
                if has_full_symbols(elf) and (candidate.supplied or binary.proven):
                    debug = self._load(candidate, binary.elf.build_id)
                    if not debug.proven and crc is not None and crc != elf.crc():
                        raise UnusableError(f"its checksum is not that in {binary.label}")
                    return debug
        return None

    def _with_mini_debug_info(self, binary: Binary) -> SymbolTable | None:
        with self._refusals.trying(f"the .gnu_debugdata of {binary.label}"):
            if inner := binary.elf.mini_debug_info():
                return read_symbols(binary.elf, inner)
        return None

    def _load(self, candidate: Candidate, wanted: str | None) -> Binary:
        elf = self._search.elf(candidate)
        proven = check_id(elf, wanted, candidate.supplied)
        if elf.is_relocatable != (self._module.kind == "kernel_module"):
            raise UnusableError("it is the wrong type of ELF file")
        symbols = read_symbols(elf)
        return Binary(candidate.label, elf, symbols, Plt(elf, symbols), proven)

    def _candidates(self, build_id: str | None, debug_name: str) -> Iterator[Candidate]:
        """Yield the likeliest places first: the later ones cost more to search."""
        module, search = self._module, self._search
        paths = _usual_paths(module, build_id, debug_name)
        names = (plain_name(module.file_name), debug_name)
        side_files = search.side_files("elf")
        yield from search.in_folders([*paths, module.file_name, debug_name])
        yield from search.cached(module, _CACHE_LEAVES, local=False)
        yield from (file for file in side_files if _same_name(file.name, names))
        if build_id:
            yield from (file for file in side_files if self._id_of(file) == build_id)
        if module.known_id:
            yield from search.on_this_machine(paths)
            yield from search.cached(module, _CACHE_LEAVES, local=True)

    def _id_of(self, candidate: Candidate) -> str | None:
        with suppress(UnusableError, OSError):
            return self._search.elf(candidate).build_id
        return None


def module_name(file_name: str) -> str:
    """Turn `xen-netback.ko.xz` or `[xen_netback]` into the name that kallsyms has."""
    return plain_name(file_name).removesuffix(".ko").strip("[]").replace("-", "_")


def _same_name(name: str, wanted: tuple[str, ...]) -> bool:
    if name.endswith(".ko"):
        return module_name(name) == module_name(wanted[0])
    return name in wanted


def _usual_paths(module: Module, build_id: str | None, debug_name: str) -> list[str]:
    """List where a file system keeps a binary and its debug file."""
    path = module.clean_path
    folder = posixpath.dirname(path)
    # Where /lib is a link to /usr/lib, debug packages use either spelling.
    folders = (folder, folder.removeprefix("usr/"), f"usr/{folder}")
    return [
        *dict.fromkeys((path, plain_name(path))),
        f"{folder}/{debug_name}",
        f"{folder}/.debug/{debug_name}",
        *(
            f"{root}/.build-id/{spelling[:2]}/{spelling[2:]}.debug"
            for spelling in (id_spellings(build_id) if build_id else [])
            for root in ("usr/lib/debug", ".debug", "")
        ),
        *(
            f"usr/lib/debug/{place}/{name}"
            for place in dict.fromkeys(folders)
            for name in (debug_name, plain_name(module.file_name))
        ),
    ]
