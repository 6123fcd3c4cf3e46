"""The sections that only Android's simpleperf writes."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array
from tracekit.columns.strings import name_values
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.binary.records import MalformedError, parse
from tracekit.formats.perf import layouts
from tracekit.formats.perf.constants import EventType, Feature
from tracekit.formats.symbols.resolver import Module, SymbolResolver
from tracekit.formats.symbols.table import demangled

# The kind of file whose symbols are placed by ELF address. Others are placed as `offsets` are.
_ELF = 2
_WORD = 1 << 64


def tracepoint_names(meta_info: bytes) -> dict[int, str]:
    """Find tracepoints' names by id, among keys and values that each end with a NUL."""
    listed = re.search(r"\bevent_type_info\0([^\0]*)", decode_name(meta_info))
    events = re.findall(r"^(.+),(\d{1,9}),(\d{1,9})$", listed[1] if listed else "", re.M)
    return {int(config): name for name, kind, config in events if int(kind) == EventType.TRACEPOINT}


@dataclass(frozen=True)
class _File:
    path: bytes
    kind: int
    lowest_address: int
    its_file_offset: int | None
    # The address, size and name of each symbol.
    symbols: list[tuple[int, int, bytes]]


class EmbeddedSymbols:
    """The symbols that simpleperf looked up while it recorded, so that no binaries are needed."""

    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def add(self, feature: int, content: bytes, offset: int) -> None:
        read = _read_file if feature == Feature.SIMPLEPERF_FILE else _read_protobuf_file
        for entry in parse(layouts.SIMPLEPERF_FILES, content, "the symbol list", offset):
            file = read(entry, offset)
            if file.symbols:
                self._files[decode_name(file.path)] = file

    def resolve(
        self, module: Module, offsets: Array, otherwise: SymbolResolver
    ) -> pa.DictionaryArray:
        file = self._files.get(module.path)
        if file is None or module.kind == "kernel_module":
            return otherwise.resolve(module, offsets)
        if file.kind == _ELF and module.kind != "jit":
            if file.its_file_offset is None:  # Early versions did not record it.
                return otherwise.resolve(module, offsets)
            offsets = offsets + np.uint64((file.lowest_address - file.its_file_offset) % _WORD)
        starts, sizes, names = zip(*sorted(file.symbols), strict=True)
        first, size = np.array(starts, np.uint64), np.array(sizes, np.uint64)
        found = np.searchsorted(first, offsets, "right") - 1
        found[offsets - first[found] >= size[found]] = -1
        return name_values(found, lambda at: demangled(decode_name(names[at])) if at >= 0 else None)


def _read_file(entry: bytes, offset: int) -> _File:
    file = parse(layouts.SIMPLEPERF_FILE, entry, "the symbol list", offset)
    symbols = [(symbol.address, symbol.size, symbol.name) for symbol in file.symbols]
    return _File(file.path, file.kind, file.lowest_address, file.its_file_offset, symbols)


def _read_protobuf_file(entry: bytes, offset: int) -> _File:
    def message(content: bytes, **numbered: tuple[int, Any]) -> dict[str, list[Any]]:
        """Given each field's number and default, list its values after the default."""
        found = parse(layouts.PROTOBUF_FIELDS, content, "the symbol list", offset)
        fields = {}
        for name, (number, default) in numbered.items():
            fields[name] = [default, *(each.value for each in found if each.tag >> 3 == number)]
            for value in fields[name]:
                if type(value) is not type(default) or (isinstance(value, int) and value >= _WORD):
                    raise MalformedError("the symbol list is malformed", offset)
        return fields

    file = message(entry, path=(1, b""), kind=(2, 0), lowest=(3, 0), symbols=(4, b""), elf=(6, b""))
    elf = message(file["elf"][-1], offset=(1, 0))
    symbols = [message(each, at=(1, 0), size=(2, 0), name=(3, b"")) for each in file["symbols"][1:]]
    listed = [(each["at"][-1], each["size"][-1], each["name"][-1]) for each in symbols]
    return _File(file["path"][-1], file["kind"][-1], file["lowest"][-1], elf["offset"][-1], listed)
