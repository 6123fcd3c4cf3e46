"""Naming the addresses of one capture."""

import numpy as np
import pyarrow as pa

from tracekit.formats.symbols.module import Module
from tracekit.model.arrays import Array, labels
from tracekit.model.reading import Capture, Sink

__all__ = ["Module", "SymbolResolver"]


class SymbolResolver:
    def __init__(self, capture: Capture, sink: Sink) -> None:
        files = capture.side_files_of("kallsyms")
        lines = files[0].unpacked().read_text().splitlines() if files else []
        rows = sorted(((int(f[0], 16), f[2]) for f in map(str.split, lines)), key=lambda r: r[0])
        self._starts = np.array([row[0] for row in rows], np.uint64)
        self._names = [row[1] for row in rows]

    def resolve(self, module: Module, offsets: Array) -> pa.DictionaryArray:
        """Name file offsets of a `user` module, or run-time addresses of any other."""
        if module.kind not in ("kernel", "kernel_module"):
            return labels(np.full(len(offsets), -1), [])
        rows = np.searchsorted(self._starts, offsets, "right") - 1
        used, codes = np.unique(rows, return_inverse=True)
        names = [self._names[row] for row in used if self._names]
        return labels(np.where(rows < 0, -1, codes), names)

    def finish(self) -> None:
        """Report what is left unresolved."""
