"""A tracepoint's `format` file: where its fields lie, and what their values are called."""

import ast
import operator
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

from tracekit.formats.binary.interning import decode_name

_HEADING = re.compile(r"name: *(.+)\nID: *(\d{1,9})\n")
_FIELD = re.compile(
    r"^\s?field:([^;\n]{1,512});\s*offset:(\d{1,5});\s*size:(\d{1,5});(?:\s*signed:(\d);)?", re.M
)
_DECLARATION = re.compile(r"(.*?)\s*\b(\w+)(?:\[(.*)\])?")
_SIZED_TYPE = re.compile(r"\b_*(?:[us]|u?int|[bl]e)(8|16|32|64)(?:_t)?\b")
_C_TYPE_SIZES = {"long long": 8, "short": 2, "char": 1, "bool": 1, "int": 4, "pid_t": 4}
_NUMBER_SIZES = (1, 2, 4, 8)

_ENTRY = re.compile(r'\s*,\s*\{([^{},"]*),\s*"([^"]*)"\s*\}')
_LITERAL_SUFFIX = re.compile(r"\b(0x[0-9a-f]+|\d+)[ul]+\b", re.I)
# The kernel's longest constant, a mask of task states, has about 150 characters.
_LONGEST_EXPRESSION = 1000
_WORD = 1 << 64
_OPERATORS: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.LShift: lambda value, shift: value << shift % 64,
}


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
    """`name` is `system:event`. `code` is the kernel's id for it, where the capture gives one."""

    name: str
    code: int | None = None
    fields: dict[str, TraceField] = field(default_factory=dict)
    print_format: str = ""


def parse_formats(
    ftrace: Iterable[bytes], systems: Iterable[Any], long_size: int
) -> dict[int, Tracepoint]:
    """Return the tracepoints by id, given ftrace's own formats and `layouts.SYSTEMS`."""
    named = [(decode_name(system.name), system.formats) for system in systems]
    tracepoints = {}
    for system, formats in [("ftrace", ftrace), *named]:
        for text in map(decode_name, formats):
            if heading := _HEADING.match(text):
                code, printed = int(heading[2]), text.partition("\nprint fmt: ")[2]
                fields = parse_fields(text, long_size)
                tracepoints[code] = Tracepoint(f"{system}:{heading[1]}", code, fields, printed)
    return tracepoints


def parse_fields(text: str, long_size: int) -> dict[str, TraceField]:
    fields = {}
    for declaration, offset, size, signed in _FIELD.findall(text):
        if parts := _DECLARATION.fullmatch(declaration.strip()):
            fields[parts[2]] = _field(parts, int(offset), int(size), signed == "1", long_size)
    return fields


def _field(parts: re.Match[str], offset: int, size: int, signed: bool, long: int) -> TraceField:
    kind, name, count = parts.groups()
    place: Literal["inline", "tail", "absolute", "relative"] = "inline" if size else "tail"
    if kind.startswith("__data_loc"):
        place = "absolute"
    elif kind.startswith("__rel_loc"):
        place = "relative"
    if place == "inline" and count is None and size in _NUMBER_SIZES:
        return TraceField(name, offset, size, signed, "number", place, size)
    if re.search(r"\bchar\b", kind) and not re.search(r"unsigned|\*", kind):
        return TraceField(name, offset, size, signed, "text", place, 1)
    item_size = _size_of_type(kind, long)
    if size and count and count.isdecimal() and int(count) and size / int(count) in _NUMBER_SIZES:
        item_size = size // int(count)
    return TraceField(name, offset, size, signed, "list", place, item_size)


def _size_of_type(kind: str, long_size: int) -> int:
    """A type that we do not know is read as bytes."""
    if "*" in kind or re.findall(r"\blong\b", kind) == ["long"]:
        return long_size if long_size in _NUMBER_SIZES else 1
    if sized := _SIZED_TYPE.search(kind):
        return int(sized[1]) // 8
    return next((n for word, n in _C_TYPE_SIZES.items() if re.search(rf"\b{word}\b", kind)), 1)


@lru_cache(maxsize=64)
def value_names(print_format: str, name: str) -> dict[int, str]:
    """Return the table that `__print_symbolic` or `__print_flags` is given for a field.

    Entries whose value the kernel left as the name of an enumerator are omitted.
    """
    call = re.search(
        rf'__print_(?:symbolic|flags)(?:_u64)?\(\W*REC->{name}\b[^,]*(?:,\s*"[^"]*")?', print_format
    )
    names = {}
    position = call.end() if call else len(print_format)
    while entry := _ENTRY.match(print_format, position):
        if (value := _constant(entry[1])) is not None:
            names[value] = entry[2]
        position = entry.end()
    return names


def _constant(expression: str) -> int | None:
    """Evaluate a C constant. Python parses these operators with the same precedence."""
    expression = _LITERAL_SUFFIX.sub(r"\1", expression).strip()
    if len(expression) > _LONGEST_EXPRESSION or re.search(r"[^\s\da-fA-Fx()|&<+-]", expression):
        return None
    try:
        return _evaluate(ast.parse(expression, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError):
        return None


def _evaluate(node: ast.AST) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left), _evaluate(node.right)) % _WORD
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_evaluate(node.operand)
    raise ValueError("not a constant")
