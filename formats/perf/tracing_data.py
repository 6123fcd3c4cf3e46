"""The descriptions of tracepoints, which perf copies from the recording kernel."""

import re
from dataclasses import dataclass
from typing import Literal

from tracekit.formats.binary.interning import decode_name
from tracekit.formats.binary.layout import in_byte_order
from tracekit.formats.binary.records import parse
from tracekit.formats.perf import layouts

_HEADING = re.compile(r"name: *(.+)\nID: *(\d{1,9})\n")
_FIELD = re.compile(
    r"^\s?field:([^;\n]{1,512});\s*offset:(\d{1,5});\s*size:(\d{1,5});(?:\s*signed:(\d);)?", re.M
)
_DECLARATION = re.compile(r"(.*?)\s*\b(\w+)(?:\[(.*)\])?")
_PRINT_FORMAT = re.compile(r"^print fmt: (.*)", re.M | re.S)
_SIZED_TYPE = re.compile(r"\b_*(?:[us]|u?int|[bl]e)(8|16|32|64)(?:_t)?\b")
_C_TYPE_SIZES = {"long long": 8, "short": 2, "char": 1, "bool": 1, "int": 4, "pid_t": 4}
NUMBER_SIZES = (1, 2, 4, 8)


@dataclass(frozen=True)
class TraceField:
    """A field of a tracepoint's raw data.

    `place` says where the content is: in the field, from the field to the end of the data, or
    where the field points, counting from the start of the data or from the field's end.
    """

    name: str
    offset: int
    size: int
    signed: bool
    shape: Literal["number", "text", "list"]
    place: Literal["inline", "tail", "absolute", "relative"]
    item_size: int


@dataclass(frozen=True)
class Tracepoint:
    name: str
    fields: dict[str, TraceField]
    print_format: str


def parse_tracing_data(content: bytes, big_endian: bool, offset: int) -> dict[int, Tracepoint]:
    """Return the tracepoints by id."""
    layout = in_byte_order(layouts.TRACING_DATA, big_endian)
    parsed = parse(layout, content, "the description of tracepoints", offset)
    systems = [(decode_name(system.name), system.formats) for system in parsed.systems]
    tracepoints = {}
    for system, formats in [("ftrace", parsed.ftrace_formats), *systems]:
        for text in map(decode_name, formats):
            if heading := _HEADING.match(text):
                name = f"{system}:{heading[1]}"
                tracepoints[int(heading[2])] = parse_format(name, text, parsed.long_size)
    return tracepoints


def parse_format(name: str, text: str, long_size: int) -> Tracepoint:
    """Read the content of a tracepoint's `format` file."""
    fields = {}
    for declaration, offset, size, signed in _FIELD.findall(text):
        if parts := _DECLARATION.fullmatch(declaration.strip()):
            fields[parts[2]] = _field(parts, int(offset), int(size), signed == "1", long_size)
    printed = _PRINT_FORMAT.search(text)
    return Tracepoint(name, fields, printed[1] if printed else "")


def _field(parts: re.Match[str], offset: int, size: int, signed: bool, long: int) -> TraceField:
    kind, name, count = parts.groups()
    place: Literal["inline", "tail", "absolute", "relative"] = "inline" if size else "tail"
    if kind.startswith("__data_loc"):
        place = "absolute"
    elif kind.startswith("__rel_loc"):
        place = "relative"
    if place == "inline" and count is None and size in NUMBER_SIZES:
        return TraceField(name, offset, size, signed, "number", place, size)
    if re.search(r"\bchar\b", kind) and not re.search(r"unsigned|\*", kind):
        return TraceField(name, offset, size, signed, "text", place, 1)
    item_size = _size_of_type(kind, long)
    if size and count and count.isdecimal() and int(count) and size / int(count) in NUMBER_SIZES:
        item_size = size // int(count)
    return TraceField(name, offset, size, signed, "list", place, item_size)


def _size_of_type(kind: str, long_size: int) -> int:
    """A type that we do not know is read as bytes."""
    if "*" in kind or re.findall(r"\blong\b", kind) == ["long"]:
        return long_size if long_size in NUMBER_SIZES else 1
    if sized := _SIZED_TYPE.search(kind):
        return int(sized[1]) // 8
    return next((n for word, n in _C_TYPE_SIZES.items() if re.search(rf"\b{word}\b", kind)), 1)
