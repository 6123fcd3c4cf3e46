"""The temporary folder that compressed files, archives and pipes are unpacked in."""

import shutil
import tempfile
from itertools import count
from pathlib import Path

from tracekit.errors import InputError, check_temporary_folder
from tracekit.model.diagnostics import DiagnosticLog

# Real captures shrink 3 to 50 times. Only a small file may expand further than this.
MAX_EXPANSION = 1000
FREE_EXPANSION_BYTES = 256 << 20


class Workspace:
    """Created on first use. `log` takes the damage that unpacking finds."""

    def __init__(self, log: DiagnosticLog) -> None:
        check_temporary_folder()
        self.log = log
        self._folder: Path | None = None
        self._numbers = count()

    def new_path(self, name: str) -> Path:
        """Return an unused path that ends in `name`, in a folder that exists."""
        if self._folder is None:
            self._folder = Path(tempfile.mkdtemp(prefix="tracekit-"))
        parent = self._folder / str(next(self._numbers))
        parent.mkdir()
        return parent / name

    def remove(self) -> None:
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


class ExpansionGuard:
    """Stops a decompression bomb before it fills the disk."""

    def __init__(self, name: str, packed_size: int) -> None:
        self._name = name
        self._bytes_left = max(FREE_EXPANSION_BYTES, MAX_EXPANSION * packed_size)

    def admit(self, byte_count: int) -> None:
        self._bytes_left -= byte_count
        if self._bytes_left < 0:
            raise InputError(
                self._name,
                f"it unpacks to over {MAX_EXPANSION} times its size, which is the expansion limit",
                "if it is genuine, unpack it yourself",
            )
