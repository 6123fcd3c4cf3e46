"""Which kind of side file a file is."""

import re

from tracekit.formats.binary.text import decode_text
from tracekit.formats.sidefiles import ps
from tracekit.model.reading import SideKind

_ELF_MAGIC = b"\x7fELF"

# A JIT's map says which process it belongs to only in its name.
_PERF_MAP_NAME = re.compile(r"perf-\d+\.map(\.\w+)?")

# Xen's map writes `0x`, and some kernels print a hidden address as `(null)`.
_ADDRESS = r"((0x)?[0-9a-fA-F]{8,16}|\(null\))"

# Searched for on any line, as saved output may start with a prompt or a warning.
_TEXT_SIGNS: tuple[tuple[SideKind, re.Pattern[str]], ...] = (
    ("kallsyms", re.compile(rf"^[ \t]*{_ADDRESS}[ \t]+[A-Za-z?][ \t]+\S+", re.MULTILINE)),
    ("xl-vcpu-list", re.compile(r"^\s*Name\s+ID\s+VCPU\s+CPU\s", re.MULTILINE)),
    ("xl-list", re.compile(r"^\s*Name\s+ID\s+Mem\s+VCPUs\s", re.MULTILINE)),
    ("xl-info", re.compile(r"^\s*(cpu_mhz|xen_major|xen_version)\s*:", re.MULTILINE)),
    ("ps", ps.HEADING),
    ("tap-owners", ps.TAP_OWNER),
)


def identify_side_file(file_name: str, head: bytes) -> SideKind | None:
    if head.startswith(_ELF_MAGIC):
        return "elf"
    if _PERF_MAP_NAME.fullmatch(file_name):
        return "perf-map"
    text = decode_text(head)
    return next((kind for kind, sign in _TEXT_SIGNS if sign.search(text)), None)
