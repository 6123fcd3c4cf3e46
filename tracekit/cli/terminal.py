"""Text for a terminal. Names come from captures, so none is printed as it is."""

import sys
from collections.abc import Iterable, Sequence
from numbers import Number
from unicodedata import east_asian_width

from tracekit.model.diagnostics import Diagnostic, warnings_among
from tracekit.text import Figure, and_others, printable

_IGNORED_NAMED = 5


def print_note(text: str) -> None:
    """Print anything that is no result."""
    print(printable(text), file=sys.stderr)


def print_error(message: str) -> None:
    print_note(f"error: {message}")


def print_warnings(diagnostics: Iterable[Diagnostic]) -> int:
    """Print all but mere information to stderr, and return how many that were."""
    warnings = warnings_among(diagnostics)
    for warning in warnings:
        print_note(f"warning: {warning}")
    return len(warnings)


def print_ignored(diagnostics: Iterable[Diagnostic]) -> None:
    """Name the files of an input folder that were not read, in one line."""
    ignored = [entry for entry in diagnostics if entry.problem.code.startswith("ignored_file")]
    names = [entry.source for entry in ignored if entry.source][:_IGNORED_NAMED]
    if names:
        listed = and_others(", ".join(names), sum(entry.count for entry in ignored) - len(names))
        print_note(f"note: ignored {listed}; `tracekit info` says why")


def _table_lines(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Lay out columns without ever cutting a value. None is left blank."""
    cells = [[printable("" if v is None else str(v)) for v in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
    on_right = [
        any(isinstance(row[index], Number | Figure) for row in rows) for index in range(len(header))
    ]

    def padded(cell: str, width: int, right: bool) -> str:
        padding = " " * (width - _width(cell))
        return padding + cell if right else cell + padding

    return ["  ".join(map(padded, row, widths, on_right)).rstrip() for row in cells]


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], indent: str = "") -> None:
    heading, *lines = _table_lines(header, rows)
    print(indent + styled(heading, "dim"), *(indent + line for line in lines), sep="\n")


def print_section(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a table under its title, unless it is empty."""
    if rows:
        print(f"\n{styled(title, 'bold')}")
        print_table(header, rows, indent="  ")


def styled(text: str, style: str) -> str:
    """Apply a rich style if stdout is a terminal. `text` must be printable already."""
    if not sys.stdout.isatty():
        return text
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    with console.capture() as captured:
        console.print(text, style=style, end="")
    return captured.get()


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(1 + (east_asian_width(c) in "WF") for c in text)
