"""What a layer draws and a writer encodes: batches of columns, with times as in the tables."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from enum import Enum, IntEnum, auto
from typing import Any

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, to_numpy
from tracekit.columns.intervals import FOREVER
from tracekit.columns.strings import in_hex
from tracekit.converters.timeline.tracks import Track


class Colour(IntEnum):
    BLUE = 0
    PURPLE = auto()
    TEAL = auto()
    PINK = auto()
    BROWN = auto()
    LILAC = auto()
    OLIVE = auto()
    ORANGE = auto()
    GREEN = auto()
    AMBER = auto()
    MIST = auto()
    RED = auto()
    # With these, each kind of wait has a colour of its own.
    INDIGO = auto()
    SAND = auto()
    NAVY = auto()
    MAGENTA = auto()
    PLUM = auto()
    ROSE = auto()
    YELLOW = auto()
    FOREST = auto()
    CYAN = auto()


# The colours that only tell things apart. The rest mean working, waiting, resting and wrong.
NEUTRAL_COLOURS = int(Colour.GREEN)
ENDLESS = FOREVER


@dataclass(frozen=True)
class NewTracks:
    """Comes before the first shape on any of its tracks."""

    tracks: list[Track]


@dataclass(frozen=True)
class Slices:
    """Named intervals, which may overlap. A row whose `dur` is negative or None is an instant."""

    category: str | pa.Array
    track: Array
    ts: Int64s
    dur: Int64s | None
    name: pa.Array
    # Integers (uint64 is an address), floats, booleans, text, bytes, or lists of those.
    arguments: Mapping[str, pa.Array] = field(default_factory=dict)
    # Each row's `Colour`. Without it, the viewer chooses one by the name.
    colour: Array | None = None
    # The row of this batch to nest in, if it is on the same track and encloses this one; or -1.
    parent: Int64s | None = None
    # An arrow's id is unique in the trace, and 0 is none. It must not point back in time.
    # A column of lists gives each row any number of arrows.
    arrow_out: Int64s | pa.ListArray | None = None
    arrow_in: Int64s | pa.ListArray | None = None
    # With this, rows nest by their times in others of the same value, also across batches. They
    # must then come by start, the longest first. One whose `dur` is `ENDLESS` has no end.
    stack: Int64s | None = None
    # Each row's arguments as a JSON object, in place of `arguments`.
    json_arguments: pa.Array | None = None

    def take(self, rows: Int64s) -> "Slices":
        """Reorder the rows. If `parent` is None, `rows` may also leave some out."""
        changes: dict[str, Any] = {
            column.name: values.take(rows)
            for column in fields(self)
            if isinstance(values := getattr(self, column.name), np.ndarray | pa.Array)
        }
        changes["arguments"] = {key: values.take(rows) for key, values in self.arguments.items()}
        if self.parent is not None:
            changes["parent"] = np.append(np.argsort(rows), -1)[changes["parent"]]
        return replace(self, **changes)


@dataclass(frozen=True)
class Counters:
    """Finite values, each of which holds until the next on its track."""

    track: Array
    ts: Int64s
    value: Array


@dataclass(frozen=True)
class Threads:
    """Rows of `_threads`. Comes before the machine's states and samples."""

    machine: str
    rows: pa.RecordBatch


@dataclass(frozen=True)
class ThreadStates:
    """Rows of `thread_states`. A machine's sources come in time order, one after the other.

    Runs on an unknown CPU also come as `Slices`, so a writer may leave those out.
    """

    machine: str
    rows: pa.RecordBatch


@dataclass(frozen=True)
class CallStacks:
    """Stack `i` is `frames[bounds[i]:bounds[i + 1]]`, root first; frames index the other two."""

    bounds: Int64s
    frames: Array
    functions: pa.Array
    modules: pa.Array


@dataclass(frozen=True)
class Samples:
    """Rows of `samples`, all of one event. `stack` indexes `stacks`."""

    machine: str
    event: str
    # What its periods count. Samples of one measure add up, whatever their event and machine.
    measure: str
    rows: pa.RecordBatch
    stack: Array
    stacks: CallStacks
    # The frames to put under every stack, outermost first, to keep unlike samples apart.
    roots: tuple[str, ...]


Shape = NewTracks | Slices | Counters | Threads | ThreadStates | Samples


class ArgumentKind(Enum):
    BOOLEAN = auto()
    INTEGER = auto()
    ADDRESS = auto()
    REAL = auto()
    TEXT = auto()
    LIST = auto()


def classify(column: pa.Array) -> tuple[ArgumentKind, pa.Array]:
    """Return a column's kind, and the column itself, or its text if it holds bytes."""
    kind = column.type
    if pa.types.is_boolean(kind):
        return ArgumentKind.BOOLEAN, column
    if pa.types.is_integer(kind):
        return ArgumentKind.ADDRESS if kind == pa.uint64() else ArgumentKind.INTEGER, column
    if pa.types.is_floating(kind):
        return ArgumentKind.REAL, column
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return ArgumentKind.LIST, column
    if kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
        return ArgumentKind.TEXT, in_hex(column)
    return ArgumentKind.TEXT, column


def list_items(column: pa.Array) -> tuple[Int64s, pa.Array]:
    """Return bounds and items: row `i` holds `items[bounds[i]:bounds[i + 1]]`."""
    lengths = to_numpy(column.value_lengths(), 0)
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), column.flatten()
