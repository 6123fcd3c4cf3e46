"""Choosing, by evidence, the file that names a kernel, a guest's kernel, Xen or a module."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns.arrow import Array, Mask
from tracekit.formats.symbols.binaries import module_name
from tracekit.formats.symbols.kernel_files import KernelFile, KernelFiles
from tracekit.formats.symbols.module import Module
from tracekit.formats.symbols.problems import (
    AMBIGUOUS,
    UNCHECKED,
    Refusals,
    SymbolDiagnostics,
    UnusableError,
)
from tracekit.formats.symbols.search_path import SearchPath
from tracekit.formats.symbols.table import PAGE_BYTES, Namer, SymbolTable, moved

# perf ends the kernel's mapping at one of these, depending on its version.
_END_SYMBOLS = ("_etext", "_edata")
# A distribution's kernel maps under 100 MB, so a larger mapping reaches beyond it.
_MAX_KERNEL_BYTES = 256 << 20


@dataclass(frozen=True)
class _Fit:
    """A file that nothing rules out, and what speaks for it."""

    file: KernelFile
    # How far above the file's addresses the kernel ran.
    shift: int
    has_recorded_size: bool
    is_named_for_role: bool

    def evidence(self, addresses: Array) -> tuple[bool, bool, bool, bool, int]:
        covered = _within(addresses - np.uint64(self.shift % 2**64), self.file.symbols.core)
        return (
            self.file.proven,
            self.is_named_for_role,
            self.has_recorded_size,
            self.shift == 0,
            int(covered.sum()),
        )

    def namer(self) -> Namer:
        symbols = self.file.symbols
        if self.shift == 0:
            return symbols.table.names_at
        # Modules do not move with the kernel.
        return moved(_limited(symbols.table, symbols.core), self.shift)


class Kernels:
    def __init__(self, search: SearchPath, diagnostics: SymbolDiagnostics) -> None:
        self._files = KernelFiles(search)
        self._diagnostics = diagnostics
        # The files that fit the host's kernel, best first, and those that are of another build.
        self._host_files: list[KernelFile] = []
        self._foreign: set[str] = set()

    def find_kernel(self, module: Module, addresses: Array) -> Namer | None:
        """Choose a file. `addresses` are some of those to be named, and settle a tie."""
        refusals = Refusals()
        files = self._files.supplied(module, refusals)
        fits = self._fits(module, files, refusals)
        fits = fits or self._fits(module, self._files.local(module), Refusals())
        self._diagnostics.add_refusals(refusals, found_better=bool(fits))
        if not fits:
            return None
        fits.sort(key=lambda fit: fit.evidence(addresses), reverse=True)
        if module.kind == "kernel":
            self._host_files = [fit.file for fit in fits if _same_build(fit, fits[0])]
        self._note_doubts(module, fits, addresses)
        return fits[0].namer()

    def find_module(self, module: Module) -> Namer | None:
        """Use a listing that has the module where it was loaded, or that fits the kernel."""
        name, start = module_name(module.file_name), module.start & -PAGE_BYTES
        others = [
            file for file in self._files.listings(Refusals()) if file.label not in self._foreign
        ]
        for file in [*self._host_files, *sorted(others, key=lambda file: file.is_named_guest)]:
            extent = file.symbols.modules.get(name)
            if extent and start in (0, extent.start):
                return _limited(file.symbols.table, extent)
        for file in self._host_files:
            if extent := file.symbols.modules.get(name):
                self._diagnostics.add(
                    UNCHECKED, f"{file.label} (its modules were loaded elsewhere)"
                )
                return moved(_limited(file.symbols.table, extent), start - extent.start)
        return None

    def _fits(self, module: Module, files: list[KernelFile], refusals: Refusals) -> list[_Fit]:
        files = [file for file in files if file.is_xen == (module.kind == "hypervisor")]
        fits = []
        for file in files:
            if not file.proven and not _may_play_role(module, file, len(files)):
                continue
            with refusals.trying(file.label):
                fits.append(_fit(module, file))
        if module.kind == "kernel":
            fitting = {fit.file.label for fit in fits}
            self._foreign |= {f.label for f in files if not f.is_named_guest} - fitting
        return fits

    def _note_doubts(self, module: Module, fits: list[_Fit], addresses: Array) -> None:
        best = fits[0]
        rivals = [
            fit.file.label
            for fit in fits[1:]
            if fit.evidence(addresses) == best.evidence(addresses) and not _same_build(fit, best)
        ]
        if best.file.proven:
            return
        if rivals:
            choice = f"{best.file.label} was used for {module.path}, and not {', '.join(rivals)}"
            self._diagnostics.add(AMBIGUOUS, choice)
        elif _anchor(module) is None:
            self._diagnostics.add(
                UNCHECKED, f"{best.file.label} (no address was recorded to check)"
            )
        elif best.shift and not best.has_recorded_size:
            self._diagnostics.add(UNCHECKED, f"{best.file.label} (moved by {best.shift:#x})")


def _may_play_role(module: Module, file: KernelFile, file_count: int) -> bool:
    """Keep a host's symbols from its guests, and theirs from it: their addresses often overlap."""
    if module.kind == "guest_kernel":
        return file.is_named_guest or (file_count > 1 and _is_at_anchor(module, file))
    if module.kind == "kernel" and file.is_named_guest:
        # perf may have run inside the guest.
        return _is_at_anchor(module, file)
    return True


def _anchor(module: Module) -> tuple[str, int] | None:
    """perf records an address of zero when the kernel hides its own."""
    return module.anchor if module.anchor and module.anchor[1] else None


def _is_at_anchor(module: Module, file: KernelFile) -> bool:
    anchor = _anchor(module)
    return anchor is not None and file.symbols.table.address_of(anchor[0]) == anchor[1]


def _fit(module: Module, file: KernelFile) -> _Fit:
    """Raise `UnusableError` if the file is evidently of another kernel."""
    is_named_for_role = file.is_named_guest == (module.kind == "guest_kernel")
    if (anchor := _anchor(module)) is None:
        return _Fit(file, 0, False, is_named_for_role)
    name, recorded = anchor
    table = file.symbols.table
    if (listed := table.address_of(name)) is None:
        raise UnusableError(f"it lacks {name}, by which the recording places the kernel")
    shift = recorded - listed
    if shift % PAGE_BYTES:
        raise UnusableError(f"it is of another kernel: {name} is at {listed:#x}, not {recorded:#x}")
    ends = [end + shift for end in map(table.address_of, _END_SYMBOLS) if end] if module.end else []
    if ends and module.end not in ends and _ends_at_symbol(recorded, module.end):
        raise UnusableError(
            f"it is of another kernel: its code has {ends[0] - recorded} bytes, "
            f"but {module.end - recorded} were recorded"
        )
    return _Fit(file, shift, module.end in ends, is_named_for_role)


def _ends_at_symbol(start: int, end: int) -> bool:
    """Old versions of perf map the kernel up to its first module, or to the last address."""
    return 0 < end - start < _MAX_KERNEL_BYTES and end % PAGE_BYTES not in (0, PAGE_BYTES - 1)


def _same_build(one: _Fit, other: _Fit) -> bool:
    """Compare two files by where they put a few symbols that lie far apart."""

    def landmarks(fit: _Fit) -> list[int | None]:
        found = map(fit.file.symbols.table.address_of, ("_stext", "schedule", "_etext"))
        return [address and address + fit.shift for address in found]

    return one is other or (any(landmarks(one)) and landmarks(one) == landmarks(other))


def _within(addresses: Array, extent: range) -> Mask:
    return (addresses >= extent.start) & (addresses < extent.stop)


def _limited(table: SymbolTable, extent: range) -> Namer:
    def names_at(addresses: Array) -> Array:
        names = table.names_at(addresses)
        names[~_within(addresses, extent)] = None
        return names

    return names_at
