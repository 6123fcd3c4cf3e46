"""Finding and reading the files that may describe a kernel or a hypervisor."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from tracekit.formats.symbols import search_path as locations
from tracekit.formats.symbols.binaries import check_id
from tracekit.formats.symbols.elf_symbols import read_symbols
from tracekit.formats.symbols.listings import KernelSymbols, read_kallsyms
from tracekit.formats.symbols.module import Module
from tracekit.formats.symbols.problems import Refusals, UnusableError
from tracekit.formats.symbols.search_path import Candidate, SearchPath
from tracekit.formats.symbols.table import PAGE_BYTES

_LISTINGS = ("kallsyms", "proc/kallsyms", "System.map*", "boot/System.map*", "xen-syms*.map")
_IMAGES = (
    "vmlinux*",
    "boot/vmlinux*",
    "usr/lib/debug/boot/vmlinux*",
    "usr/lib/debug/lib/modules/*/vmlinux",
    "lib/modules/*/build/vmlinux",
    "xen-syms*",
    "boot/xen-syms*",
    "usr/lib/debug/xen-syms*",
    "usr/lib/debug/boot/xen-syms*",
)
_KERNEL_SECTIONS = (".init.text", ".head.text")
# The part of every x86-64 address space that Xen keeps for itself.
_XEN_ADDRESSES = range(0xFFFF_8000_0000_0000, 0xFFFF_8800_0000_0000)


@dataclass(frozen=True)
class KernelFile:
    candidate: Candidate
    symbols: KernelSymbols
    # Whether it is known to be of the recorded build.
    proven: bool = False

    @property
    def label(self) -> str:
        return self.candidate.label

    @property
    def is_named_guest(self) -> bool:
        return "guest" in self.candidate.name.lower()

    @cached_property
    def is_xen(self) -> bool:
        if self.symbols.core.start in _XEN_ADDRESSES:
            return True
        return self.symbols.table.address_of("do_xen_version") is not None


class KernelFiles:
    """Reads each file once, however many kernels it is tried for."""

    def __init__(self, search: SearchPath) -> None:
        self._search = search
        self._read: dict[Path, KernelFile] = {}

    def listings(self, refusals: Refusals) -> list[KernelFile]:
        """Read the listings that the user supplied."""
        candidates = [*self._search.side_files("kallsyms"), *self._search.matching(_LISTINGS)]
        return list(self._listings([file for file in candidates if file.supplied], refusals))

    def supplied(self, module: Module, refusals: Refusals) -> list[KernelFile]:
        search = self._search
        images = [*filter(self._is_image, search.side_files("elf"))]
        images += [file for file in search.matching(_IMAGES) if not file.name.endswith(".map")]
        images += search.cached(module, ["elf", "debug"], local=False)
        cached = self._listings(list(search.cached(module, ["kallsyms"], local=False)), refusals)
        return [
            *self._images(images, module, refusals),
            *(replace(file, proven=True) for file in cached),
            *self.listings(refusals),
        ]

    def local(self, module: Module) -> list[KernelFile]:
        """Read this machine's files of the recorded build."""
        if module.known_id is None:
            return []
        search, unreported = self._search, Refusals()
        listings = [*search.cached(module, ["kallsyms"], local=True), *_running(module.known_id)]
        images = [*search.cached(module, ["elf"], local=True), *search.matching(_IMAGES, True)]
        return [
            *(replace(file, proven=True) for file in self._listings(listings, unreported)),
            *self._images(images, module, unreported),
        ]

    def _listings(self, candidates: list[Candidate], refusals: Refusals) -> Iterator[KernelFile]:
        seen = set()
        for candidate in candidates:
            with refusals.trying(candidate.label):
                if (path := candidate.locate()) not in seen:
                    seen.add(path)
                    if path not in self._read:
                        self._read[path] = KernelFile(candidate, read_kallsyms(path))
                    yield self._read[path]

    def _images(
        self, candidates: list[Candidate], module: Module, refusals: Refusals
    ) -> Iterator[KernelFile]:
        for candidate in candidates:
            with refusals.trying(candidate.label, candidate.supplied):
                elf = self._search.elf(candidate)
                proven = check_id(elf, module.known_id, candidate.supplied)
                table = read_symbols(elf)
                if not len(table):
                    raise UnusableError("it is stripped")
                # Per-CPU variables are numbered from zero, far below the code.
                first = min((s.address for s in elf.sections if "text" in s.name), default=0)
                core = range(first, int(table.starts[-1]) + 2 * PAGE_BYTES)
                yield KernelFile(candidate, KernelSymbols(table, core), proven)

    def _is_image(self, candidate: Candidate) -> bool:
        if candidate.name.startswith(("vmlinux", "xen-syms")):
            return True
        with suppress(UnusableError, OSError):
            elf = self._search.elf(candidate)
            return not elf.is_relocatable and any(map(elf.section, _KERNEL_SECTIONS))
        return False


def _running(build_id: str) -> Iterator[Candidate]:
    """Yield this machine's kallsyms if its kernel's notes hold the build id."""
    kallsyms = locations.LOCAL_ROOT / "proc/kallsyms"
    with suppress(OSError):
        if bytes.fromhex(build_id) in (locations.LOCAL_ROOT / "sys/kernel/notes").read_bytes():
            yield Candidate(str(kallsyms), lambda: kallsyms, supplied=False)
