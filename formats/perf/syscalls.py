"""The names of system calls, whose numbers differ between architectures."""

import re
from functools import cached_property

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Int64s
from tracekit.columns.strings import name_values
from tracekit.formats.perf import problems
from tracekit.model.reading import Sink

# From what `uname -m` prints to the name of the table, where the two differ.
_TABLES = {
    r"i\d86": "i386",
    r"aarch64.*": "arm64",
    r"armv.*": "arm",
    r"ppc64.*": "powerpc64",
    r"ppc": "powerpc",
    r"mips": "mipso32",
}


class SyscallNames:
    def __init__(self, arch: str | None, sink: Sink) -> None:
        self._arch, self._sink = arch, sink

    def column(self, numbers: Int64s) -> pa.DictionaryArray:
        unknown = np.count_nonzero(~np.isin(numbers, list(self._names)))
        self._sink.report(problems.UNKNOWN_SYSCALLS, int(unknown), arch=self._arch or "its machine")
        return name_values(numbers, lambda number: self._names.get(number, f"syscall {number}"))

    @cached_property
    def _names(self) -> dict[int, str]:
        import system_calls  # type: ignore[import-untyped]

        tables, arch = system_calls.syscalls(), self._arch or ""
        arch = next(
            (name for machine, name in _TABLES.items() if re.fullmatch(machine, arch)), arch
        )
        if arch not in tables.archs():
            return {}
        return {number: name for name, number in tables.load_arch_table(arch).items()}
