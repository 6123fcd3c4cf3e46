"""Which module lay at an address, in a given process at a given time.

Each mapping is linked to the one that its process made before it. A mapping thus stands for a whole
version of an address space, which a forked child shares for free, and the first match along the
chain is the one that replaced any others. As in perf, an exec adds to the chain instead of starting
a new one: until the call returns, call chains still lead into the old program.
"""

import re
from array import array
from typing import Any

import numpy as np

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.intervals import History
from tracekit.columns.rows import lookup
from tracekit.formats.perf import constants
from tracekit.formats.perf._lookup import MappingChains
from tracekit.formats.perf.constants import Mode, Record
from tracekit.formats.perf.tasks import TaskRecords
from tracekit.formats.symbols.module import (
    GUEST_KERNEL,
    HYPERVISOR,
    KERNEL,
    XEN_CODE,
    Module,
    bracketed,
)

# Address spaces are keyed by pid, and the kernel's by a number that no pid can be.
_KERNEL_SPACE = 1 << 32
_LAST_ADDRESS = 2**64 - 1
_KERNEL_IMAGE = re.compile(r"\[(?:guest\.)?kernel\.kallsyms[^\]]*\]?(\w*)")
_ANONYMOUS = ("//anon", "/dev/zero", "/anon_hugepage", "[heap]", "[stack", "/SYSV", "[anon:")
_KSYMBOL_REMOVED = 1
# simpleperf sets this bit in the protection of each method that it saw compiled.
_SIMPLEPERF_JIT = 0x4000
# The kernel's mapping ends before its start-up code, in which every idle call chain begins.
_KERNEL_IMAGE_BYTES = 128 << 20


def module_name(module: Module) -> str:
    """Name a module as perf does: `[xen_netback]` for the kernel's, and otherwise by path."""
    return bracketed(module.path) if module.kind == "kernel_module" else module.path


class AddressSpaces:
    """Read-only once built, so any thread may use it. Modules are indices into `modules`."""

    def __init__(self, records: TaskRecords, build_ids: dict[str, str], arch: str | None) -> None:
        built = _Builder(records, build_ids)
        self._is_x86_64 = arch == "x86_64"
        self.modules = list(built.modules)
        self._chains = MappingChains(*map(np.array, (built.first, built.last, built.previous)))
        self._mapped_modules = np.array(built.mapped_modules)
        self._biases = np.append(np.array(built.biases), np.uint64(0))
        self._versions = History(*map(np.array, (built.spaces, built.times, built.versions)))
        self._unmapped = np.full(constants.MISC_MODE + 1, -1, np.int32)
        for mode, module in built.whole_modes.items():
            self._unmapped[mode] = len(self.modules)
            self.modules.append(module)

    def process_versions(self, pids: Array, times: Int64s) -> Array:
        return self._versions.at(pids, times)

    def kernel_versions(self, times: Int64s) -> Array:
        return self._versions.at(np.full(len(times), _KERNEL_SPACE), times)

    def true_modes(self, addresses: Array, modes: Array) -> Array:
        """Linux records a counter that overflows inside Xen as its own sample, or a guest's."""
        in_xen = (addresses >= XEN_CODE.start) & (addresses < XEN_CODE.stop)
        if not (self._is_x86_64 and in_xen.any()):
            return modes
        in_xen &= (modes == Mode.KERNEL) | (modes == Mode.GUEST_KERNEL)
        return np.where(in_xen, modes.dtype.type(Mode.HYPERVISOR), modes)

    def locate(
        self, addresses: Array, modes: Array, process: Array, kernel: Array
    ) -> tuple[Array, Array]:
        """Return each address's module, or -1, and its offset as `SymbolResolver` takes it."""
        modes = self.true_modes(addresses, modes)
        versions = np.where(modes == Mode.USER, process, np.where(modes == Mode.KERNEL, kernel, -1))
        mappings = self._chains.find(versions, addresses)
        modules = lookup(self._mapped_modules, mappings)
        modules = np.where(mappings < 0, self._unmapped.take(modes), modules)
        return modules, addresses + self._biases.take(mappings)


def _jit_module(mmap: Any, path: str, build_id: str) -> Module | None:
    """Return the module of code that was compiled at run time, which is named by its address.

    .NET keeps such code in a memfd. A memfd that has a build id is a copy of a program instead.
    """
    if mmap.misc & constants.MISC_MMAP_DATA:
        return None
    if path.startswith(_ANONYMOUS):
        return Module(f"/tmp/perf-{mmap.pid}.map", "jit", pid=mmap.pid)
    if mmap.protection & _SIMPLEPERF_JIT or (path.startswith("/memfd:") and not build_id):
        return Module(path, "jit", pid=mmap.pid)
    return None


class _Builder:
    """Replays the records into columns of mappings, and of each space's versions."""

    def __init__(self, records: TaskRecords, build_ids: dict[str, str]) -> None:
        self.modules: dict[Module, int] = {}
        self.first, self.last, self.biases = array("Q"), array("Q"), array("Q")
        self.previous, self.mapped_modules = array("i"), array("i")
        self.spaces, self.times, self.versions = array("q"), array("q"), array("i")
        # The module of a mode's addresses where no mapping says otherwise.
        self.whole_modes = {
            Mode.HYPERVISOR: Module(HYPERVISOR, "hypervisor"),
            Mode.GUEST_KERNEL: Module(GUEST_KERNEL, "guest_kernel"),
            Mode.KERNEL: Module(KERNEL, "kernel", build_ids.get(KERNEL)),
        }
        self._build_ids = build_ids
        self._newest: dict[int, int] = {}
        self._files: dict[tuple[str, str], int] = {}
        self._texts = records.texts
        kinds = Record.FORK, Record.MMAP, Record.MMAP2, Record.KSYMBOL
        columns = "type misc pid parent_pid start length file_offset flags protection name build_id"
        for record in records.replay(kinds, columns):
            self._add(record)

    def _add(self, record: Any) -> None:
        if record.type == Record.FORK:
            self._fork(record)
        elif record.type == Record.KSYMBOL:
            if not record.flags & _KSYMBOL_REMOVED:
                module = Module(self._texts[record.name], "kernel_module", start=record.start)
                self._map(_KERNEL_SPACE, record, record.length, self._number(module))
        else:
            build_id = self._texts[record.build_id] if record.type == Record.MMAP2 else ""
            mode = record.misc & constants.MISC_MODE
            if mode in (Mode.KERNEL, Mode.GUEST_KERNEL):
                self._map_kernel(record, mode, self._texts[record.name], build_id)
            elif mode != Mode.GUEST_USER:
                self._map_user(record, self._texts[record.name], build_id)

    def _fork(self, fork: Any) -> None:
        """A process that was running before perf has all its mappings listed, so inherits none."""
        if fork.pid != fork.parent_pid:
            inherits = not fork.misc & constants.MISC_FORK_SYNTHESIZED
            version = self._newest.get(fork.parent_pid, -1) if inherits else -1
            self._set_version(fork.pid, fork.time, version)

    def _map_kernel(self, mmap: Any, mode: int, path: str, build_id: str) -> None:
        start, length, offset = mmap.start, mmap.length, mmap.file_offset
        image = _KERNEL_IMAGE.match(path)
        # The image's name ends with a symbol, whose address stands in place of the file offset.
        anchor = (image[1], offset) if image and image[1] and offset else None
        if mode == Mode.GUEST_KERNEL:
            if image:
                known_id = build_id or self._build_ids.get(GUEST_KERNEL)
                guest = Module(GUEST_KERNEL, "guest_kernel", known_id, anchor=anchor)
                self.whole_modes[Mode.GUEST_KERNEL] = guest
            return
        if image:
            self.whole_modes.pop(Mode.KERNEL, None)
            known_id, end = build_id or self._build_ids.get(KERNEL), start + length
            module = Module(KERNEL, "kernel", known_id, anchor=anchor, end=end)
            # perf leaves the range empty if it was not allowed to see the kernel's addresses.
            length = length or _LAST_ADDRESS
            if _KERNEL_SPACE not in self._newest:
                length = max(length, _KERNEL_IMAGE_BYTES)
        else:
            module = Module(
                path, "kernel_module", build_id or self._build_ids.get(path), start=start
            )
        self._map(_KERNEL_SPACE, mmap, length, self._number(module))

    def _map_user(self, mmap: Any, path: str, build_id: str) -> None:
        build_id = build_id or self._build_ids.get(path, "")
        if module := _jit_module(mmap, path, build_id):
            self._map(mmap.pid, mmap, mmap.length, self._number(module))
            return
        if (path, build_id) not in self._files:
            module = Module(path, "user", build_id or None)
            self._files[path, build_id] = self._number(module)
        # Old kernels give the address of the vDSO as its offset.
        bias = (0 if path == "[vdso]" else mmap.file_offset) - mmap.start
        self._map(mmap.pid, mmap, mmap.length, self._files[path, build_id], bias)

    def _number(self, module: Module) -> int:
        return self.modules.setdefault(module, len(self.modules))

    def _map(self, space: int, record: Any, size: int, module: int, bias: int = 0) -> None:
        if size:
            self.first.append(record.start)
            self.last.append(min(record.start + size - 1, _LAST_ADDRESS))
            self.biases.append(bias & _LAST_ADDRESS)
            self.mapped_modules.append(module)
            self.previous.append(self._newest.get(space, -1))
            self._set_version(space, record.time, len(self.first) - 1)

    def _set_version(self, space: int, time: int, version: int) -> None:
        self._newest[space] = version
        self.spaces.append(space)
        self.times.append(time)
        self.versions.append(version)
