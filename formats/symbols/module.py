"""What a recording says about a piece of mapped code."""

import posixpath
import re
from dataclasses import dataclass
from typing import Literal

ModuleKind = Literal["kernel", "kernel_module", "user", "jit", "guest_kernel", "hypervisor"]

KERNEL = "[kernel.kallsyms]"
GUEST_KERNEL = "[guest.kernel.kallsyms]"
HYPERVISOR = "[hypervisor]"
# On x86-64, every Xen keeps its code in this 1 TiB of each address space, which Linux never uses.
XEN_CODE = range(0xFFFF_8200_0000_0000, 0xFFFF_8300_0000_0000)

_MODULE_FILE = re.compile(r"([^/]+)\.ko(?:\.\w+)?$")
# perf stores 20 bytes of a build id: it cuts a longer one and pads a shorter one with zeros.
_ID_DIGITS = 40


@dataclass(frozen=True)
class Module:
    """Code that addresses fall in. `path` is as recorded, and so not to be trusted."""

    path: str
    kind: ModuleKind
    # In hex, perhaps padded with zeros.
    build_id: str | None = None
    # The process that owns anonymous executable memory.
    pid: int | None = None
    # A kernel's reference symbol, such as `_text`, and its recorded address.
    anchor: tuple[str, int] | None = None
    # Where a kernel module was loaded.
    start: int = 0
    # Where a kernel's mapping ends, which tells one build from another. 0 if unknown.
    end: int = 0

    @property
    def clean_path(self) -> str:
        """The path from the root, which no `..` can climb above."""
        return posixpath.normpath("/" + self.path.removesuffix(" (deleted)")).lstrip("/")

    @property
    def file_name(self) -> str:
        return posixpath.basename(self.clean_path)

    @property
    def known_id(self) -> str | None:
        return padded_id(self.build_id)


def bracketed(path: str) -> str:
    """Turn the path of a kernel module's file into its name, such as `[xen_netback]`."""
    file = _MODULE_FILE.search(path)
    return f"[{file[1].replace('-', '_')}]" if file else path


def padded_id(build_id: str | None) -> str | None:
    """Put a build id in the form in which ids are compared. One of all zeros is no id."""
    if not build_id or not re.fullmatch("0*[1-9a-f][0-9a-f]*", build_id.lower()):
        return None
    return build_id.lower()[:_ID_DIGITS].ljust(_ID_DIGITS, "0")


def id_spellings(build_id: str) -> list[str]:
    """List what a padded id may be called in a path: linkers make ids of 20, 16 and 8 bytes."""
    return [
        build_id[:digits] for digits in (_ID_DIGITS, 32, 16) if not build_id[digits:].strip("0")
    ]
