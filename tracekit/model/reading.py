"""The contract between a reader and the rest: what it is given, and where its rows go."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

import pyarrow as pa

from tracekit.columns.arrow import Array
from tracekit.model.clocks import StatedClock
from tracekit.model.diagnostics import Problem
from tracekit.model.options import KeptEvents
from tracekit.model.rotation import Ends

# A column of equal length to the others, or one value for every row. None is null.
Values: TypeAlias = Array | pa.Array | str | int | float | bool | None
Columns = Mapping[str, Values]

SideKind = Literal[
    "kallsyms", "elf", "perf-map", "xl-info", "xl-list", "xl-vcpu-list", "ps", "tap-owners"
]

HEAD_BYTES = 4096


@dataclass(frozen=True)
class SideFile:
    """A file that helps to read a capture. `kallsyms` covers `System.map` too."""

    kind: SideKind
    name: str
    # Returns the path of the plain content, unpacking it on the first call.
    unpacked: Callable[[], Path]


@dataclass(frozen=True)
class Piece:
    """A file of a rotated capture. Its `sink` takes its packets, record count and problems."""

    source: str
    path: Path
    sink: "Sink"
    # The raw times between which pieces are missing, just before this one.
    gap: tuple[int, int] | None = None


@dataclass(frozen=True)
class Capture:
    """One capture to read. Paths are of plain, seekable files, whatever the user's were."""

    source: str
    path: Path
    # The other files of a capture that is a folder, in order.
    parts: Sequence[Path] = ()
    # The side files of the capture's machine, nearest first.
    side_files: Sequence[SideFile] = ()
    # Folders that may mirror the machine's file system: `--symfs`, then the machine's own.
    # Each has the name to use in messages.
    symbol_folders: Mapping[Path, str] = field(default_factory=dict)
    tsc_hz: float | None = None
    # A reader may give only `raw_ts` for the rows of event tables that are not kept.
    kept_events: KeptEvents = KeptEvents.ALL
    # All the files of a rotated capture, in order, and what their names have in common. Only a
    # reader that has `ends` is given any.
    pieces: Sequence[Piece] = ()
    series: str | None = None

    def side_files_of(self, kind: SideKind) -> list[SideFile]:
        return [file for file in self.side_files if file.kind == kind]


class Sink(Protocol):
    """Takes what a reader finds in one capture. Call it from one thread."""

    def emit(self, table: str, columns: Columns, clock: str | None = None) -> None:
        """Append rows to a declared table, or to an event table such as `xen.sched_switch`.

        Give `raw_ts` and `_raw_end`, never `ts`, `dur`, `source` or `machine`. Columns left out
        are null, and numbers are cast to the declared type. An event table takes the columns of
        `events`, `_order` among them, and any fields of its own. The arrays are kept, so do not
        reuse them. Small batches are joined as long as their single values stay the same.
        `clock` tells clocks apart in a capture that has several.
        """

    def state_clock(self, stated: StatedClock, clock: str | None = None) -> None:
        """Say what the capture knows about a clock. The last call counts."""

    def describe(self, records: int, hostname: str | None = None) -> None:
        """Fill in the capture's row in `sources`."""

    def report(self, problem: Problem, count: int = 1, **details: object) -> None:
        """Count a loss, damage or guess. A count of zero is ignored."""

    def reserve_stacks(self, count: int) -> int:
        """Return the first of `count` unused stack ids. A capture's ids are consecutive."""

    def advance(self, byte_count: int) -> None:
        """Tell the progress bar that this many more bytes are done."""


@dataclass(frozen=True)
class Reader:
    """A format. `read` raises `InputError` only when nothing useful can be read."""

    format: str
    # Given the first `HEAD_BYTES` bytes, or all of a shorter file.
    recognises: Callable[[bytes], bool]
    read: Callable[[Capture, Sink], None]
    # A folder that holds a recognised file of this name, and others named NAME.0, NAME.1 and so
    # on, is one capture.
    folder_entry: str | None = None
    # For a format that recorders rotate. It returns None for a file that cannot be a piece.
    ends: Callable[[Path], Ends | None] | None = None
    # Given the same bytes, it tells a file that tracekit wrote. In a folder, those are skipped.
    is_ours: Callable[[bytes], bool] = lambda head: False
    # The format of which this is the printed text. Given both, only one is read.
    printed_from: str | None = None
