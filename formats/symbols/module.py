"""What a recording says about a piece of mapped code."""

from dataclasses import dataclass
from typing import Literal

ModuleKind = Literal["kernel", "kernel_module", "user", "jit", "guest_kernel", "hypervisor"]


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
