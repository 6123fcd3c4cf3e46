"""Write the timeline as a Perfetto trace."""

import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count, groupby
from operator import attrgetter

import numpy as np
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    BUILTIN_CLOCK_BOOTTIME,
    BUILTIN_CLOCK_REALTIME,
)

from tracekit.columns.parallel import consume_behind, ordered_map
from tracekit.converters.perfetto import track_events
from tracekit.converters.perfetto.machines import MachineWriter
from tracekit.converters.perfetto.packets import Job, packets
from tracekit.converters.protobuf.columns import Fields
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.drawing import arranged, draw
from tracekit.converters.timeline.shapes import Counters, NewTracks, Shape, Slices
from tracekit.model.tables import Tables
from tracekit.model.writing import Output, WriteOptions

_DAY = 86_400 * 10**9


def write(tables: Tables, output: Output, options: WriteOptions) -> None:
    canvas = Canvas(tables, output, options)
    write_shapes(canvas, draw(canvas), output)


def write_shapes(canvas: Canvas, shapes: Iterable[Shape], output: Output) -> None:
    """End with an id made from the content, under which the UI caches the trace for a reload."""
    origin, checksum, size = clock_origin(canvas), 0, 0

    def write_parts(parts: list[memoryview]) -> None:
        nonlocal checksum, size
        for part in parts:
            checksum, size = zlib.crc32(_digest(part), checksum), size + part.nbytes
            output.write(part)

    write_parts([_clock_snapshot(canvas, origin)])
    consume_behind(write_parts, ordered_map(lambda job: job(), _jobs(canvas, shapes, origin)))
    output.write(packets({"trace_uuid": {"msb": checksum, "lsb": size}, **track_events.HEADER}))


def _digest(part: memoryview) -> bytes:
    """Sum a part's words. A CRC of all its bytes would take as long as encoding them."""
    words, rest = divmod(part.nbytes, 8)
    total: bytes = np.frombuffer(part, np.uint64, words).sum().tobytes()
    return total + part[part.nbytes - rest :]


def clock_origin(canvas: Canvas) -> int:
    """Choose the zero of Perfetto's clock, which counts from boot and cannot be negative.

    Counting from midnight UTC makes the ruler show the time of day with no change of settings.
    """
    return canvas.start // _DAY * _DAY if canvas.is_unix_time else min(canvas.start, 0)


def _clock_snapshot(canvas: Canvas, origin: int) -> memoryview:
    clocks = [{"clock_id": BUILTIN_CLOCK_BOOTTIME, "timestamp": 0}]
    if canvas.is_unix_time and origin >= 0:
        clocks.append({"clock_id": BUILTIN_CLOCK_REALTIME, "timestamp": origin})
    snapshot = {"clocks": clocks, "primary_trace_clock": BUILTIN_CLOCK_BOOTTIME}
    return packets(
        {"clock_snapshot": snapshot, "trusted_packet_sequence_id": track_events.SEQUENCE}
    )


def _jobs(canvas: Canvas, shapes: Iterable[Shape], origin: int) -> Iterator[Job]:
    machines: dict[str, MachineWriter] = {}
    sequences = count(track_events.SEQUENCE + 1)

    def start(name: str | None) -> Iterator[Job]:
        if name is not None and name not in machines:
            machines[name] = MachineWriter(canvas, name, len(machines), sequences, origin)
            yield machines[name].start

    def header(name: str | None) -> Fields:
        return track_events.HEADER if name is None else machines[name].track_header

    for shape in arranged(canvas.tracks, shapes):
        if isinstance(shape, NewTracks):
            for name, tracks in groupby(shape.tracks, attrgetter("machine")):
                yield from start(name)
                yield partial(track_events.encode_tracks, list(tracks), header(name))
        elif isinstance(shape, Slices):
            own = header(canvas.tracks[int(shape.track[0])].machine)
            yield partial(track_events.encode_slices, shape, origin, own)
        elif isinstance(shape, Counters):
            own = header(canvas.tracks[int(shape.track[0])].machine)
            yield partial(track_events.encode_counters, shape, origin, own)
        else:
            yield from start(shape.machine)
            yield from machines[shape.machine].add(shape)
    for machine in machines.values():
        yield machine.finish
