"""Naming the addresses of one capture."""

from collections import Counter

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, labels, to_numpy
from tracekit.formats.symbols.binaries import BinaryFinder
from tracekit.formats.symbols.kernels import Kernels
from tracekit.formats.symbols.listings import read_perf_map
from tracekit.formats.symbols.module import Module, id_spellings
from tracekit.formats.symbols.problems import MISSING, Refusals, SymbolDiagnostics
from tracekit.formats.symbols.search_path import SearchPath
from tracekit.formats.symbols.table import Namer, moved, no_names
from tracekit.model.reading import Capture, Sink

__all__ = ["Module", "SymbolResolver"]

_KERNEL_FILES = {
    "kernel": "the machine's /proc/kallsyms or vmlinux",
    "guest_kernel": "the guest's /proc/kallsyms, as guest.kallsyms, or its vmlinux",
    "hypervisor": "xen-syms or xen-syms.map",
}


class SymbolResolver:
    """Looks for a module's files when the first of its addresses needs a name.

    Resolve a kernel before its modules: a listing from another boot names a module only once it
    is known to fit the kernel.
    """

    def __init__(self, capture: Capture, sink: Sink) -> None:
        self._sink = sink
        self._search = SearchPath(capture)
        self._diagnostics = SymbolDiagnostics()
        self._kernels = Kernels(self._search, self._diagnostics)
        self._namers: dict[Module, Namer | None] = {}
        self._unnamed: Counter[Module] = Counter()

    def resolve(self, module: Module, offsets: Array) -> pa.DictionaryArray:
        """Name file offsets of a `user` module, or run-time addresses of any other."""
        distinct, which = np.unique(np.asarray(offsets, np.uint64), return_inverse=True)
        if len(distinct) and module not in self._namers:
            self._namers[module] = self._find(module, distinct)
        namer = self._namers.get(module) or no_names
        names = pa.array(namer(distinct).tolist(), pa.string()).dictionary_encode()
        self._unnamed[module] += names.null_count
        return labels(to_numpy(names.indices)[which], names.dictionary)

    def finish(self) -> None:
        """Report which files would name what is left, and which were refused."""
        for module, _ in (+self._unnamed).most_common():
            was_found = self._namers[module] is not None
            # An address between a kernel's symbols is in code that no file describes.
            if module.kind == "user" or not was_found:
                self._diagnostics.add(MISSING, _wanted_file(module, was_found))
        self._unnamed.clear()
        self._diagnostics.report(self._sink)

    def _find(self, module: Module, addresses: Array) -> Namer | None:
        if module.kind == "jit":
            return self._find_perf_map(f"perf-{module.pid}.map")
        if module.kind in _KERNEL_FILES:
            return self._kernels.find_kernel(module, addresses)
        if module.kind == "kernel_module" and (namer := self._kernels.find_module(module)):
            return namer
        binary = BinaryFinder(module, self._search, self._diagnostics).run()
        if binary is None:
            return None
        if module.kind == "kernel_module":
            return moved(binary.symbols.names_at, module.start)
        return binary.names_at_offsets

    def _find_perf_map(self, name: str) -> Namer | None:
        """This machine's /tmp is never searched: nothing shows that a map is of the same run."""
        candidates = [
            file for file in self._search.side_files("perf-map") if file.name.startswith(name)
        ]
        candidates += self._search.in_folders([f"tmp/{name}", name])
        refusals, namer = Refusals(), None
        for candidate in candidates:
            if namer is None and candidate.supplied:
                with refusals.trying(candidate.label):
                    namer = read_perf_map(candidate.locate()).names_at
        self._diagnostics.add_refusals(refusals, found_better=namer is not None)
        return namer


def _wanted_file(module: Module, was_found: bool) -> str:
    if module.kind == "jit":
        return f"/tmp/perf-{module.pid}.map"
    wanted = _KERNEL_FILES.get(module.kind, module.path)
    if was_found:
        wanted = f"the debug file of {wanted}"
    build_id = module.known_id
    return f"{wanted} (build id {id_spellings(build_id)[-1]})" if build_id else wanted
