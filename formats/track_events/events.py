"""The events that a reader finds, and the tracks that they are on."""

from dataclasses import dataclass
from enum import IntEnum, auto
from typing import NamedTuple

import pyarrow as pa

from tracekit.columns.arrow import Array, Int64s, Mask
from tracekit.columns.rows import Rows
from tracekit.model.reading import Columns

# A process or a thread. Some programs write a name in place of a number.
Id = int | str | None

_LARGEST_ID = (1 << 31) - 1


@dataclass(frozen=True)
class Events:
    """Events in the order of the file. Times are ns, and an unknown `dur` is negative."""

    # The letter of Chrome's format, as a byte.
    phase: Array
    ts: Int64s
    dur: Int64s
    track: Array
    # An end closes the latest open slice that has the same `stack`.
    stack: Int64s
    # What async and flow events have in common with their partners: a hash of category and id.
    id: Int64s
    # An instant of the whole process or trace, rather than of its thread.
    is_of_process: Mask
    # A flow that finishes in the slice around it, rather than in the next one.
    binds_to_enclosing: Mask
    name: pa.Array
    category: pa.Array
    # A compact JSON object.
    arguments: pa.Array


class Kind(IntEnum):
    """What an event does. The first two make a slice."""

    BEGIN = 0
    WHOLE = auto()
    END = auto()
    # A flow event, which attaches to the slice around it, or to the next one.
    IN_ENCLOSING = auto()
    IN_NEXT = auto()
    NOT_READ = auto()


class Role(IntEnum):
    """What an event is to its flow. More arrows may follow a `FINISH`, but none a `CLOSE`."""

    START = 0
    STEP = 1
    FINISH = 2
    CLOSE = 3


@dataclass(frozen=True)
class FlowPoints(Rows):
    """The events that lie on flows. `flow` is the same for all of one flow."""

    event: Int64s
    flow: Int64s
    role: Array


class Track(NamedTuple):
    """A thread's own row has no `name`. Any other row belongs to a thread, a process or neither."""

    pid: Id
    tid: Id
    name: str | None = None


class Tracks:
    """Numbers tracks from 0, and holds the names of processes and threads, which may come last."""

    def __init__(self) -> None:
        self.all: list[Track] = []
        self._numbers: dict[Track, int] = {}
        self.process_names: dict[Id, str] = {}
        self.thread_names: dict[tuple[Id, Id], str] = {}

    def number(self, track: Track) -> int:
        number = self._numbers.setdefault(track, len(self.all))
        if number == len(self.all):
            self.all.append(track)
        return number

    def columns(self) -> Columns:
        """Return the rows of `_tracks`."""
        processes = [self.process_names.get(pid) or _name(pid) for pid, _, _ in self.all]
        threads = [self.thread_names.get((pid, tid)) or _name(tid) for pid, tid, _ in self.all]
        return {
            "track": pa.array(range(len(self.all)), pa.int32()),
            "pid": pa.array([_number(track.pid) for track in self.all], pa.int32()),
            "tid": pa.array([_number(track.tid) for track in self.all], pa.int32()),
            "process": pa.array(processes, pa.string()),
            "thread": pa.array(threads, pa.string()),
            "name": pa.array([track.name for track in self.all], pa.string()),
        }

    def title(self, track: Track) -> str:
        """Name a track in full, such as `worker [412]` or `shop [400] queue depth`."""
        pid, tid, name = track
        owner = None
        if tid is not None:
            owner = _titled(self.thread_names.get((pid, tid)), "thread", tid)
        elif pid is not None:
            owner = _titled(self.process_names.get(pid), "process", pid)
        return " ".join(filter(None, (owner, name)))


def _titled(name: str | None, noun: str, id_: int | str) -> str:
    return f"{name or noun} [{id_}]" if isinstance(id_, int) else name or id_


def _number(id_: Id) -> int | None:
    return id_ if isinstance(id_, int) and abs(id_) <= _LARGEST_ID else None


def _name(id_: Id) -> str | None:
    """An id that fits no column serves as a name."""
    return None if id_ is None or _number(id_) is not None else str(id_)
