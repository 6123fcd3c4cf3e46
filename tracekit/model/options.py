"""The options that decide how inputs become a trace. Each is a flag and a keyword of `load`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path


@dataclass(frozen=True)
class Moment:
    """A time in ns: Unix time if `absolute`, else from the trace's start."""

    ns: int
    absolute: bool


@dataclass(frozen=True)
class Options:
    machine: Mapping[str, str] = field(default_factory=dict)
    domain: Mapping[str, int] = field(default_factory=dict)
    tsc_hz: float | None = None
    offset: Mapping[str, int] = field(default_factory=dict)
    reference: str | None = None
    symfs: Path | None = None
    no_correlate: bool = False
    start: Moment | None = None
    end: Moment | None = None
    slowest: int | None = None
    exchange: int | None = None
    connection: int | None = None
    only: Sequence[str] = ()
    skip: Sequence[str] = ()


# A store has these built in. The others only select from a trace.
DECODING_OPTIONS = ("machine", "domain", "tsc_hz", "offset", "reference", "symfs", "no_correlate")


class KeptEvents(Enum):
    """Which raw records will be read. Of the others, only the times matter."""

    ALL = auto()
    UNDRAWN = auto()
    NONE = auto()

    def includes(self, drawn: bool) -> bool:
        return self is KeptEvents.ALL or (self is KeptEvents.UNDRAWN and not drawn)
