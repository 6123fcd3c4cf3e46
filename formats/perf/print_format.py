"""Names for a field's values, from the C expression that the kernel prints a tracepoint with."""

import ast
import operator
import re
from collections.abc import Callable
from functools import lru_cache

_ENTRY = re.compile(r'\s*,\s*\{([^{},"]*),\s*"([^"]*)"\s*\}')
_LITERAL_SUFFIX = re.compile(r"\b(0x[0-9a-f]+|\d+)[ul]+\b", re.I)
_LONGEST_EXPRESSION = 1000
_WORD = 1 << 64
_OPERATORS: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.LShift: lambda value, shift: value << shift % 64,
}


@lru_cache(maxsize=64)
def value_names(print_format: str, field: str) -> dict[int, str]:
    """Return the table that `__print_symbolic` or `__print_flags` is given for a field.

    Entries whose value the kernel left as the name of an enumerator are omitted.
    """
    call = re.search(
        rf'__print_(?:symbolic|flags)\(\W*REC->{field}\b[^,]*(?:,\s*"[^"]*")?', print_format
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
    raise ValueError("not a constant")
