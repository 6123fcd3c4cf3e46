"""Symbols listed as text: kallsyms, System.map, xen-syms.map and perf-PID.map."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tracekit.columns.arrow import Int64s, Mask
from tracekit.formats.binary.interning import Interner, decode_name, distinct_keys
from tracekit.formats.binary.text import decode_text
from tracekit.formats.symbols._lines import split_lines
from tracekit.formats.symbols.problems import UnusableError
from tracekit.formats.symbols.table import PAGE_BYTES, SymbolTable, implied_ends

# A listing is held whole. A large kernel's kallsyms is under a tenth of this.
MAX_LISTING_BYTES = 256 << 20


def _letter_set(letters: bytes) -> Mask:
    return np.isin(np.arange(256), list(letters))


# perf leaves out the other types, such as absolute symbols and read-only data.
_IS_KEPT = _letter_set(b"TtWwDdBb")
_IS_CODE = _letter_set(b"TtWw")


@dataclass(frozen=True)
class KernelSymbols:
    """A kernel's symbols, and those of the modules that were loaded when they were saved."""

    table: SymbolTable
    # The addresses of the kernel itself, without modules.
    core: range
    # Each module's addresses, from the first page of its code.
    modules: dict[str, range] = field(default_factory=dict)


def read_kallsyms(path: Path) -> KernelSymbols:
    strings = _read_text(path)
    text = np.frombuffer(strings, np.uint8)
    starts, letters, names, owner_starts, owner_lengths = split_lines(text, False)
    if not len(starts) and b"(null)" not in strings:
        raise UnusableError("it has no line of the form ADDRESS TYPE NAME")
    if not starts.any():
        raise UnusableError(
            "its addresses are hidden (kernel.kptr_restrict): save /proc/kallsyms again as root"
        )
    letters = letters.astype(np.uint8)
    # Names with `$` mark where Arm code and data alternate.
    rows = np.flatnonzero(_IS_KEPT[letters] & (text[names] != ord("$")))
    rows = rows[np.argsort(starts[rows], kind="stable")]
    starts, is_code = starts[rows], _IS_CODE[letters[rows]]

    interner = Interner()
    owned = np.flatnonzero(owner_lengths[rows])
    owner_ids = interner.intern(text, owner_starts[rows[owned]], owner_lengths[rows[owned]], False)
    owners = np.full(len(rows), -1)
    owners[owned] = owner_ids
    ends = implied_ends(starts, owners)

    def extent(members: Int64s) -> range:
        code = members[is_code[members]]
        if not len(code):
            return range(0)
        return range(int(starts[code[0]]) & -PAGE_BYTES, int(ends[members[-1]]))

    modules = {
        decode_name(key).strip("[]"): extent(owned[owner_ids == owner])
        for owner, key in enumerate(distinct_keys(interner))
    }
    table = SymbolTable(starts, ends, np.zeros(len(rows), np.uint8), names[rows], strings)
    return KernelSymbols(table, extent(np.flatnonzero(owners < 0)), modules)


def read_perf_map(path: Path) -> SymbolTable:
    strings = _read_text(path)
    starts, sizes, names, _, _ = split_lines(np.frombuffer(strings, np.uint8), True)
    if not len(starts):
        raise UnusableError("it has no line of the form START SIZE NAME")
    # A compiler reuses memory, so the latest line for an address ranks highest.
    lines = np.argsort(starts, kind="stable")
    ends = starts + np.maximum(sizes, 1)
    return SymbolTable(starts[lines], ends[lines], lines, names[lines], strings)


def _read_text(path: Path) -> bytearray:
    """Read a file as UTF-8 that ends with a newline."""
    if path.stat().st_size > MAX_LISTING_BYTES:
        raise UnusableError(f"it is over the limit of {MAX_LISTING_BYTES >> 20} MiB")
    return bytearray().join((decode_text(path.read_bytes()).encode(), b"\n"))
