"""Kinds of loss, damage and guess, and the log that counts them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

Severity = Literal["info", "warning", "error"]


@dataclass(frozen=True)
class Problem:
    """A kind of diagnostic. `template` says what happened and what to do, with `str.format` slots.

    The slot `{count}` receives the total over all reports; other slots come from the first report.
    """

    code: str
    severity: Severity
    template: str


@dataclass
class Diagnostic:
    """Every report of one problem in one source, or in the whole trace when `source` is None."""

    problem: Problem
    source: str | None
    details: dict[str, object]
    count: int = 0

    @property
    def message(self) -> str:
        return self.problem.template.format(count=self.count, **self.details)

    def __str__(self) -> str:
        return f"{self.source}: {self.message}" if self.source else self.message


def warnings_among(diagnostics: Iterable[Diagnostic]) -> list[str]:
    """Word all but mere information."""
    return [str(entry) for entry in diagnostics if entry.problem.severity != "info"]


class DiagnosticLog:
    """Keeps one entry for each problem and source, in order of first report."""

    def __init__(self) -> None:
        self._entries: dict[tuple[str | None, str], Diagnostic] = {}

    def report(
        self, problem: Problem, count: int = 1, source: str | None = None, **details: object
    ) -> None:
        """Add `count` occurrences. A count of zero adds nothing, so callers need not check."""
        if count:
            first = Diagnostic(problem, source, details)
            self._entries.setdefault((source, problem.code), first).count += int(count)

    def forget(self, source: str) -> None:
        self._entries = {key: entry for key, entry in self._entries.items() if key[0] != source}

    def __iter__(self) -> Iterator[Diagnostic]:
        return iter(list(self._entries.values()))
