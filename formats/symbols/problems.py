"""What the search for symbols has to tell the user."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Sink

MISSING = Problem(
    "symbols_missing",
    "info",
    "Some addresses have no name. To name them, put these in the machine's folder or under "
    "--symfs: {items}",
)
REFUSED = Problem("symbols_refused", "warning", "Symbol files could not be used: {items}")
PASSED_OVER = Problem(
    "symbols_passed_over", "info", "Symbol files were passed over for better ones: {items}"
)
UNCHECKED = Problem(
    "symbols_unchecked",
    "info",
    "Names are right only if these files are of the build that was recorded: {items}",
)
AMBIGUOUS = Problem(
    "symbols_ambiguous",
    "warning",
    "Several symbol files fit equally well. Remove the wrong ones, or put `guest` in the name of "
    "a guest's: {items}",
)

_ITEMS_SHOWN = 8


class UnusableError(Exception):
    """A file gives no symbols. The message says why, and calls the file "it"."""


class Refusals(list[str]):
    """The files that one search turned down, each with its reason."""

    @contextmanager
    def trying(self, label: str, supplied: bool = True) -> Iterator[None]:
        """Leave the block if the file is unusable. Only files that the user supplied are listed."""
        try:
            yield
        except (UnusableError, OSError) as error:
            if supplied:
                self.append(f"{label}: {getattr(error, 'strerror', None) or error}")


class SymbolDiagnostics:
    """Gathers the files that each problem concerns, so that one diagnostic can list them."""

    def __init__(self) -> None:
        self._items: defaultdict[Problem, dict[str, None]] = defaultdict(dict)

    def add(self, problem: Problem, *items: str) -> None:
        self._items[problem].update(dict.fromkeys(items))

    def add_refusals(self, refusals: Refusals, found_better: bool) -> None:
        self.add(PASSED_OVER if found_better else REFUSED, *refusals)

    def report(self, sink: Sink) -> None:
        for problem, items in self._items.items():
            shown = list(items)[:_ITEMS_SHOWN]
            if len(items) > len(shown):
                shown.append(f"and {len(items) - len(shown)} more")
            if items:
                sink.report(problem, len(items), items="; ".join(shown))
        self._items.clear()
