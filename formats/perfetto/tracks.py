"""Which process and thread each of a trace's tracks belongs to, and what it is called."""

import posixpath
from typing import Any

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import CounterDescriptor, TrackDescriptor

from tracekit.columns.arrow import Array, Int64s
from tracekit.columns.groups import distinct
from tracekit.formats.binary.interning import decode_name
from tracekit.formats.perfetto.state import signed
from tracekit.formats.track_events.events import Track, Tracks

_UNDESCRIBED = TrackDescriptor()
# Parents can form a cycle, so a path ends after this many.
_DEEPEST = 16


class TrackTree:
    """Flattens the tree: a track under others is named by its path, such as `GPU / queue 1`."""

    def __init__(self, descriptors: dict[int, Any], tracks: Tracks) -> None:
        self._descriptors, self._tracks = descriptors, tracks
        for descriptor in descriptors.values():
            process, thread = descriptor.process, descriptor.thread
            program = posixpath.basename(_text(next(iter(process.cmdline), "")).split(" ")[0])
            if descriptor.HasField("thread"):
                name = _text(thread.thread_name) or _name(descriptor)
                tracks.thread_names[thread.pid, thread.tid] = name
            elif descriptor.HasField("process"):
                name = _text(process.process_name) or _name(descriptor) or program
                tracks.process_names[process.pid] = name

    def numbers(self, uuids: Int64s) -> Array:
        groups, firsts = distinct(uuids)
        numbers = [self._tracks.number(self._track(uuid)) for uuid in uuids[firsts].tolist()]
        return np.array(numbers, np.int32)[groups]

    def counter(self, uuid: int) -> Any:
        return self._descriptors.get(uuid, _UNDESCRIBED).counter

    def _track(self, uuid: int) -> Track:
        names: list[str] = []
        descriptor = self._descriptors.get(uuid, _UNDESCRIBED)
        for depth in range(_DEEPEST):
            path = " / ".join(filter(None, reversed(names)))
            if descriptor.HasField("thread"):
                name = (path or "async") if depth else None
                return Track(descriptor.thread.pid, descriptor.thread.tid, name)
            if descriptor.HasField("process"):
                return Track(descriptor.process.pid, None, path or "async")
            names.append(_name(descriptor))
            if not descriptor.parent_uuid:
                break
            descriptor = self._descriptors.get(signed(descriptor.parent_uuid), _UNDESCRIBED)
        return Track(
            None, None, " / ".join(filter(None, reversed(names))) or f"track {uuid % 2**64}"
        )


def _name(descriptor: Any) -> str:
    """A counter of a built-in type, such as a thread's CPU time, needs no name of its own."""
    name = _text(descriptor.name or descriptor.static_name or descriptor.atrace_name)
    if name or not descriptor.counter.type:
        return name
    kind: str = CounterDescriptor.BuiltinCounterType.Name(descriptor.counter.type)
    return kind.removeprefix("COUNTER_").lower()


def _text(value: str | bytes) -> str:
    """Protobuf gives a string that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else decode_name(value)
