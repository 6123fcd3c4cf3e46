"""An ELF file's structure: its sections, segments, build id and debug link."""

import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import construct as c
import numpy as np
import pyarrow as pa

from tracekit.formats.binary.layout import in_byte_order, size_of
from tracekit.formats.binary.records import Records
from tracekit.formats.symbols.module import padded_id
from tracekit.formats.symbols.problems import UnusableError
from tracekit.formats.symbols.table import string_at

# Sections and headers are held whole, so these bound what a damaged file can ask for.
MAX_SECTION_BYTES = 512 << 20
MAX_HEADERS = 1 << 16

_MAGIC = b"\x7fELF"
_BUILD_ID_SECTIONS = (".note.gnu.build-id", ".notes", ".note")
_MAX_NOTE_BYTES = 1 << 16
# Distributions ship kernel modules compressed.
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda stream: pa.CompressedInputStream(stream, "zstd"),
}


@dataclass(frozen=True)
class Section:
    name: str
    type: str
    flags: int
    address: int
    offset: int
    size: int
    link: int
    alignment: int
    entry_size: int


@dataclass(frozen=True)
class Segment:
    offset: int
    address: int
    size: int


class ElfFile:
    """Holds the headers and reads sections on demand. Any damage raises `UnusableError`."""

    def __init__(self, path: Path, content: bytes | None = None) -> None:
        """`content` is that of an ELF file which lies inside the one at `path`."""
        self._path = path
        self._unpacked = _unpack(path) if content is None else content
        from elftools.elf.elffile import ELFFile

        with self._open() as stream, _damage_explained():
            elf = ELFFile(stream)
            self.bits: int = elf.elfclass
            self.big_endian = not elf.little_endian
            self.machine = str(elf["e_machine"])
            self.is_relocatable = bool(elf["e_type"] == "ET_REL")
            self.sections = self._read_sections(elf)
            programs = _headers(elf, elf.structs.Elf_Phdr, "ph", elf.num_segments())
            self.build_id = self._read_build_id(elf, programs)
        text = self.section(".text")
        # A separate debug file keeps the headers of the code, and none of its bytes.
        self.has_code = text is None or text.type != "SHT_NOBITS"
        loads = [header for header in programs if header.p_type == "PT_LOAD"]
        self.segments = (
            [Segment(load.p_offset, load.p_vaddr, load.p_filesz) for load in loads]
            if self.has_code
            else list(_as_linked(loads))
        )

    def section(self, name: str) -> Section | None:
        return next((section for section in self.sections if section.name == name), None)

    def section_of_type(self, kind: str) -> Section | None:
        return next((section for section in self.sections if section.type == kind), None)

    def linked(self, section: Section) -> Section:
        if section.link >= len(self.sections):
            raise UnusableError(f"its section {section.name} links to one that does not exist")
        return self.sections[section.link]

    def content(self, section: Section) -> bytes:
        return self._read(section.offset, section.size)

    def records(self, section: Section, layouts: dict[int, c.Struct]) -> Records:
        layout = in_byte_order(layouts[self.bits], self.big_endian)
        data, size = np.frombuffer(self.content(section), np.uint8), size_of(layout)
        return Records(layout, data, np.arange(len(data) // size) * size)

    def debug_link(self) -> tuple[str, int] | None:
        """Return the name and CRC-32 of the separate debug file."""
        if (section := self.section(".gnu_debuglink")) is None:
            return None
        link = self.content(section)
        return string_at(link, 0), int.from_bytes(link[-4:], "big" if self.big_endian else "little")

    def mini_debug_info(self) -> "ElfFile | None":
        """Return the xz-compressed ELF file that holds the symbols which `.dynsym` lacks."""
        if (section := self.section(".gnu_debugdata")) is None:
            return None
        with _damage_explained(), lzma.open(io.BytesIO(self.content(section))) as packed:
            return ElfFile(self._path, packed.read(MAX_SECTION_BYTES))

    def crc(self) -> int:
        crc = 0
        with self._open() as stream:
            while chunk := stream.read(1 << 20):
                crc = zlib.crc32(chunk, crc)
        return crc

    def _open(self) -> IO[bytes]:
        return self._path.open("rb") if self._unpacked is None else io.BytesIO(self._unpacked)

    def _read(self, offset: int, size: int) -> bytes:
        with self._open() as stream:
            if offset + size > stream.seek(0, io.SEEK_END):
                raise UnusableError(f"it ends before the {size} bytes at offset {offset}")
            if size > MAX_SECTION_BYTES:
                raise UnusableError(f"a section is over the limit of {MAX_SECTION_BYTES >> 20} MiB")
            stream.seek(offset)
            return stream.read(size)

    def _read_sections(self, elf: Any) -> list[Section]:
        # pyelftools' section objects would parse every hash table, which we never use.
        headers = _headers(elf, elf.structs.Elf_Shdr, "sh", elf.num_sections())
        if not headers:
            return []
        names_header = headers[elf.get_shstrndx()]
        names = self._read(names_header.sh_offset, names_header.sh_size)
        return [
            Section(
                string_at(names, header.sh_name),
                str(header.sh_type),
                header.sh_flags,
                header.sh_addr,
                header.sh_offset,
                header.sh_size,
                header.sh_link,
                header.sh_addralign,
                header.sh_entsize,
            )
            for header in headers
        ]

    def _read_build_id(self, elf: Any, programs: list[Any]) -> str | None:
        from elftools.elf.notes import iter_notes

        places = [(s.offset, s.size) for s in self.sections if s.name in _BUILD_ID_SECTIONS]
        if not self.sections:
            places = [(p.p_offset, p.p_filesz) for p in programs if p.p_type == "PT_NOTE"]
        for offset, size in places:
            for note in iter_notes(elf, offset, min(size, _MAX_NOTE_BYTES)):
                # Xen's notes, which a Linux kernel carries, use the same type numbers.
                if note["n_name"] == "GNU" and note["n_type"] == "NT_GNU_BUILD_ID":
                    return padded_id(note["n_desc"])
        return None


def _headers(elf: Any, layout: Any, table: str, count: int) -> list[Any]:
    if count > MAX_HEADERS:
        raise UnusableError(f"it has {count} headers, over the limit of {MAX_HEADERS}")
    elf.stream.seek(elf[f"e_{table}off"])
    return [layout.parse_stream(elf.stream) for _ in range(count)]


def _as_linked(loads: list[Any]) -> Iterator[Segment]:
    """Work out where a debug file's segments lay in the binary: its own offsets are rewritten.

    Linkers put each at the first free offset that equals its address modulo its alignment.
    """
    free = 0
    for load in loads:
        offset = free + (load.p_vaddr - free) % max(load.p_align, 1)
        yield Segment(offset, load.p_vaddr, load.p_memsz)
        free = offset + load.p_memsz


def _unpack(path: Path) -> bytes | None:
    """Return the content of a compressed ELF file, or None for a plain one."""
    with path.open("rb") as stream, _damage_explained():
        head = stream.read(8)
        if head.startswith(_MAGIC):
            return None
        stream.seek(0)
        for magic, decompressor in _DECOMPRESSORS.items():
            if head.startswith(magic):
                content: bytes = decompressor(stream).read(MAX_SECTION_BYTES)
                if content.startswith(_MAGIC):
                    return content
    raise UnusableError("it is not an ELF file")


@contextmanager
def _damage_explained() -> Iterator[None]:
    """On damaged input, pyelftools and the decompressors raise errors of almost every kind."""
    try:
        yield
    except UnusableError:
        raise
    except Exception as error:
        raise UnusableError(f"it is damaged ({error})") from error
