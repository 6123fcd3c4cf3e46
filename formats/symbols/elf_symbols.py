"""The symbols of an ELF file that perf would use."""

import numpy as np

from tracekit.columns.arrow import Array, Mask
from tracekit.columns.rows import Fields, join, take
from tracekit.formats.binary.records import Records
from tracekit.formats.symbols import layouts
from tracekit.formats.symbols.elf import ElfFile, Section
from tracekit.formats.symbols.table import SymbolTable, implied_ends

# These mark where code and data alternate with symbols such as `$x` and `$d.1`.
_MACHINES_WITH_MARKERS = ("EM_ARM", "EM_AARCH64", "EM_RISCV")


def has_full_symbols(elf: ElfFile) -> bool:
    return elf.section_of_type("SHT_SYMTAB") is not None


def read_symbols(*files: ElfFile) -> SymbolTable:
    """Join the files' full tables, or else their dynamic ones."""
    parts, strings = [], b""
    for elf in files:
        if section := elf.section_of_type("SHT_SYMTAB") or elf.section_of_type("SHT_DYNSYM"):
            own_strings = elf.content(elf.linked(section)) + b"\0"
            parts.append(_read_table(elf, section, own_strings))
            parts[-1]["name"] += len(strings)
            strings += own_strings
    if not parts:
        nothing = np.empty(0, np.uint64)
        return SymbolTable(nothing, nothing, nothing, np.empty(0, np.int64), b"\0")
    rows = join(parts)
    rows = take(rows, np.argsort(rows["start"], kind="stable"))
    starts, sizes, bindings = rows["start"], rows["size"], rows["binding"]
    ends = np.where(sizes > 0, starts + sizes, implied_ends(starts))
    ranks = (bindings != layouts.STB_WEAK).astype(np.uint8) + (bindings == layouts.STB_GLOBAL)
    return SymbolTable(starts, ends, ranks, rows["name"], strings)


def _read_table(elf: ElfFile, section: Section, strings: bytes) -> Fields:
    """A kernel module's addresses start at 0."""
    symbols = elf.records(section, layouts.SYMBOL)
    symbols = Records(symbols.layout, symbols.data, symbols.offsets[_wanted(elf, symbols, strings)])
    starts = symbols["st_value"].astype(np.uint64)
    if elf.machine == "EM_ARM":
        # The low bit of a function's address selects the Thumb instruction set.
        starts[symbols["type"] == layouts.STT_FUNC] &= ~np.uint64(1)
    if elf.is_relocatable:
        starts += _module_layout(elf.sections)[symbols["st_shndx"]]
    names = symbols["st_name"].astype(np.int64)
    return {
        "start": starts,
        "size": symbols["st_size"],
        "binding": symbols["binding"],
        "name": names,
    }


def _wanted(elf: ElfFile, symbols: Records, strings: bytes) -> Mask:
    """Keep named functions, objects and visible labels, in sections that are loaded."""
    is_loaded = np.zeros(1 << 16, bool)
    takes_labels = np.zeros(1 << 16, bool)
    for index, section in enumerate(elf.sections[: layouts.SHN_LORESERVE]):
        is_loaded[index] = (
            _is_module_code(section) if elf.is_relocatable else section.flags & layouts.SHF_ALLOC
        )
        takes_labels[index] = "text" in section.name or "data" in section.name

    kinds, homes, names = symbols["type"], symbols["st_shndx"], symbols["st_name"]
    is_typed = np.isin(kinds, (layouts.STT_FUNC, layouts.STT_GNU_IFUNC, layouts.STT_OBJECT))
    is_hidden = np.isin(symbols["visibility"], (layouts.STV_INTERNAL, layouts.STV_HIDDEN))
    is_label = (kinds == layouts.STT_NOTYPE) & ~is_hidden & takes_labels[homes]
    initials = np.frombuffer(strings, np.uint8).take(names, mode="clip")
    is_named = (initials != 0) & (names < len(strings))
    if elf.machine in _MACHINES_WITH_MARKERS:
        is_named &= initials != ord("$")
    wanted: Mask = (is_typed | is_label) & is_named & is_loaded[homes]
    return wanted


def _is_module_code(section: Section) -> bool:
    return bool(section.flags & layouts.SHF_EXECINSTR) and not section.name.startswith(".init")


def _module_layout(sections: list[Section]) -> Array:
    """Place a module's code as the kernel's loader does: in the file's order, each aligned."""
    places = np.zeros(len(sections), np.uint64)
    free = 0
    for index, section in enumerate(sections):
        if _is_module_code(section):
            free += -free % max(section.alignment, 1)
            places[index] = free % 2**64
            free += section.size
    return places
