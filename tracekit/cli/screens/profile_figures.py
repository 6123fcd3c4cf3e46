"""The pieces that the screens of `tracekit profile` are made of."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tracekit.cli.terminal import print_table, styled
from tracekit.text import Figure, format_duration, format_quantity, printable

_BAR_CELLS = 12


@dataclass(frozen=True)
class Work:
    """How many packets, bytes or exchanges the costs are divided by."""

    unit: str
    count: int


@dataclass(frozen=True)
class Section:
    """A table with its title and footnotes."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    footnotes: Sequence[str] = ()

    def cut(self, top: int | None, flag: str) -> "Section":
        """Keep the first rows, and say which flag shows the others."""
        if top is None or len(self.rows) <= top:
            return self
        rest = f"{len(self.rows) - top:,} more: {flag}"
        return replace(self, rows=self.rows[:top], footnotes=[rest, *self.footnotes])


def print_sections(sections: Sequence[Section]) -> None:
    """Print each section, without the columns that are blank in every row."""
    for number, section in enumerate(sections):
        print("\n" * (number > 0) + styled(printable(section.title), "bold"))
        filled = [
            index
            for index in range(len(section.header))
            if any(row[index] is not None for row in section.rows)
        ]
        if filled:
            rows = [[row[index] for index in filled] for row in section.rows]
            print_table([section.header[index] for index in filled], rows, indent="  ")
        for footnote in section.footnotes if filled else ["none"]:
            print(f"  {styled(printable(footnote), 'dim')}")


def duration(ns: float | None) -> Figure | None:
    return None if ns is None else format_duration(ns)


def amount(value: float, is_time: bool) -> Figure:
    if not is_time:
        return format_quantity(value)
    return Figure(f"{value:.2g} ns") if 0 < abs(value) < 10 else format_duration(value)


def per_unit(value: float | None, work: Work | None, is_time: bool = True) -> Figure | None:
    return None if work is None or value is None else amount(value / work.count, is_time)


def per_unit_heading(work: Work | None) -> str:
    return f"per {work.unit}" if work else ""


def bar(part: float | None, whole: float) -> str | None:
    return "\N{FULL BLOCK}" * round(_BAR_CELLS * part / whole) if part and whole else None
