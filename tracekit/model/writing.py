"""The contract between a converter and the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from tracekit.model.diagnostics import Problem
from tracekit.model.tables import Tables


class Output(Protocol):
    """The file being written. It appears under its name only if the converter returns."""

    def write(self, data: bytes | memoryview, /) -> object: ...

    def report(self, problem: Problem, count: int = 1, **details: object) -> None:
        """Count something that the format could not hold. A count of zero is ignored."""


@dataclass(frozen=True)
class WriteOptions:
    all_events: bool = False
    # A profile weighs its stacks by the time that threads slept or queued.
    off_cpu: bool = False


@dataclass(frozen=True)
class Converter:
    """An output format. The first suffix is the usual one; with `.gz` added, output is gzipped."""

    format: str
    suffixes: tuple[str, ...]
    write: Callable[[Tables, Output, WriteOptions], None]
