from pathlib import Path

import numpy as np
import pytest

from tracekit.formats.sidefiles.identify import identify_side_file
from tracekit.formats.symbols.resolver import SymbolResolver
from tracekit.model.diagnostics import DiagnosticLog
from tracekit.model.reading import HEAD_BYTES, Capture, SideFile


class Machine:
    """A resolver with these side files and symbol folders."""

    def __init__(self, *files, folders=()):
        side_files = [
            SideFile(identify_side_file(f.name, f.read_bytes()[:HEAD_BYTES]), f.name, f.resolve)
            for f in files
        ]
        folders = {folder: str(folder) for folder in folders}
        capture = Capture("perf.data", Path(), side_files=side_files, symbol_folders=folders)
        self._log = DiagnosticLog()
        self._resolver = SymbolResolver(capture, self._log)

    def names(self, module, *offsets):
        return self._resolver.resolve(module, np.array(offsets, np.uint64)).to_pylist()

    def messages(self):
        self._resolver.finish()
        return {entry.problem.code: entry.message for entry in self._log}


@pytest.fixture
def machine():
    return Machine
