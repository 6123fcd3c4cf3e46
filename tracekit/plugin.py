"""What another package needs to add a reader or a converter. See `docs/extending.md`.

The package names a `Plugin` in the entry point group `tracekit.plugins`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tracekit.errors import InputError
from tracekit.model.clocks import WALL_CLOCK, StatedClock
from tracekit.model.diagnostics import Problem
from tracekit.model.reading import Capture, Reader, Sink
from tracekit.model.tables import Tables
from tracekit.model.writing import Converter, Output, WriteOptions

__all__ = [
    "API_VERSION",
    "WALL_CLOCK",
    "Capture",
    "Converter",
    "InputError",
    "Output",
    "Plugin",
    "Problem",
    "Reader",
    "Sink",
    "StatedClock",
    "Tables",
    "WriteOptions",
]

# Rises only with a change that could break a plug-in. Additions leave it alone.
API_VERSION = 1


@dataclass(frozen=True)
class Plugin:
    """`api_version` is the `API_VERSION` that the plug-in was written for: give the number."""

    api_version: int
    readers: Sequence[Reader] = ()
    converters: Sequence[Converter] = ()
