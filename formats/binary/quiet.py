"""A sink for a look at a file ahead of reading it."""

from tracekit.model.clocks import StatedClock
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Columns


class QuietSink:
    """Keeps nothing: whatever is wrong with the file is reported when it is read."""

    def emit(self, table: str, columns: Columns, clock: str | None = None) -> None:
        pass

    def state_clock(self, stated: StatedClock, clock: str | None = None) -> None:
        pass

    def describe(self, records: int, hostname: str | None = None) -> None:
        pass

    def report(self, problem: Problem, count: int = 1, **details: object) -> None:
        pass

    def reserve_stacks(self, count: int) -> int:
        return 0

    def advance(self, byte_count: int) -> None:
        pass
