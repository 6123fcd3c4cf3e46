"""Names for the stubs of the procedure linkage table, which have no symbols: `puts@plt`."""

from collections.abc import Iterator

import numpy as np

from tracekit.columns.arrow import Array
from tracekit.formats.binary.layout import size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.symbols import layouts
from tracekit.formats.symbols.elf import ElfFile, Section
from tracekit.formats.symbols.table import SymbolTable, demangled, string_at

_SECTIONS = (".plt", ".plt.sec", ".plt.got")
_USUAL_STUB_BYTES = 16
# The sizes of the table's header and of each stub, where the section does not tell them.
_SHAPES = {
    "EM_386": (16, 16),
    "EM_ARM": (20, 12),
    "EM_AARCH64": (32, 16),
    "EM_LOONGARCH": (32, 16),
    "EM_RISCV": (32, 16),
    "EM_SPARC": (48, 12),
    "EM_SPARCV9": (128, 32),
}


class Plt:
    """Each stub jumps through a slot, and the relocation that fills the slot names the callee."""

    def __init__(self, elf: ElfFile, symbols: SymbolTable) -> None:
        self._machine = elf.machine
        self._symbols = symbols
        self._code = {
            section: elf.content(section)
            for section in elf.sections
            if section.name in _SECTIONS and section.type == "SHT_PROGBITS"
        }
        self._relocations = {
            section.name: elf.records(section, layout)
            for prefix, layout in ((".rela", layouts.RELA), (".rel", layouts.REL))
            for section in elf.sections
            if section.name in (f"{prefix}.plt", f"{prefix}.dyn") and self._code
        }
        self._imports: Array = np.empty(0, np.uint32)
        self._strings = b""
        if self._code and (dynamic := elf.section_of_type("SHT_DYNSYM")):
            self._imports = elf.records(dynamic, layouts.SYMBOL)["st_name"]
            self._strings = elf.content(elf.linked(dynamic))

    def rename(self, addresses: Array, names: Array) -> None:
        """Overwrite the names of addresses in stubs: `_init` has no size, and so covers them."""
        for section, code in self._code.items():
            offsets = addresses - np.uint64(section.address)
            for row in np.flatnonzero(offsets < len(code)):
                slot = self._slot(section, int(offsets[row]))
                callee = next(self._callees(slot), None) if slot is not None else None
                names[row] = f"{callee}@plt" if callee else section.name

    def _slot(self, section: Section, offset: int) -> int | None:
        size = section.entry_size or _USUAL_STUB_BYTES
        if self._machine == "EM_X86_64":
            return _slot_jumped_through(section, self._code[section], offset, size)
        # Elsewhere, stubs are in the order of their slots.
        header, size = _SHAPES.get(self._machine, (size, size))
        index = (offset - (header if section.name == ".plt" else 0)) // size
        table = self._relocations.get(".rela.plt") or self._relocations.get(".rel.plt")
        if section.name == ".plt.got" or table is None or not 0 <= index < len(table):
            return None
        return int(np.sort(table["r_offset"])[index])

    def _callees(self, slot: int) -> Iterator[str]:
        for name, table in self._relocations.items():
            match = Records(table.layout, table.data, table.offsets[table["r_offset"] == slot])
            for row, symbol in enumerate(match["symbol"].tolist()):
                if 0 < symbol < len(self._imports):
                    yield demangled(string_at(self._strings, int(self._imports[symbol])))
                elif name.startswith(".rela"):
                    # An indirect function is known only by the address of its resolver.
                    yield self._symbols.names_at(match["r_addend"].astype(np.uint64))[row]


def _slot_jumped_through(section: Section, code: bytes, offset: int, size: int) -> int | None:
    if section.name == ".plt" and not section.entry_size:
        size = 8  # A static binary's stubs only jump.
    stub = offset - offset % size
    jump = code.find(layouts.X86_64_JUMP_OPCODE, stub, stub + size)
    after = jump + size_of(layouts.X86_64_JUMP)
    if jump < 0 or after > len(code):
        return None
    return section.address + after + int(layouts.X86_64_JUMP.parse(code[jump:after]).displacement)
