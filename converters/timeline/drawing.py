"""Run the layers. To draw another table, write a layer and list it here."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from tracekit.columns.rows import NEVER
from tracekit.converters.timeline import (
    applications,
    diagnosis,
    events,
    intervals,
    journeys,
    overview,
    samples,
    spans,
    threads,
    traffic,
    vcpus,
    waits,
)
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import ENDLESS, NewTracks, Shape, Slices
from tracekit.converters.timeline.tracks import Tracks

Layer = Callable[[Canvas], Iterator[Shape]]

LAYERS: tuple[Layer, ...] = (
    diagnosis.draw,
    overview.draw,
    vcpus.draw,
    threads.draw,
    threads.draw_stolen,
    samples.draw,
    intervals.draw_slices,
    intervals.draw_losses,
    spans.draw,
    applications.draw,
    traffic.draw,
    journeys.draw_hops,
    waits.draw_waits,
    waits.draw_findings,
    events.draw,
)


def draw(canvas: Canvas) -> Iterator[Shape]:
    for layer in LAYERS:
        yield from layer(canvas)


def arranged(tracks: Tracks, shapes: Iterable[Shape]) -> Iterator[Shape]:
    """Ready shapes for a writer: put slices in lanes, and announce each track before its use."""
    for shape in shapes:
        if isinstance(shape, Slices):
            shape = _in_lanes(tracks, shape)
        if new := tracks.take_new():
            yield NewTracks(new)
        yield shape


def _in_lanes(tracks: Tracks, slices: Slices) -> Slices:
    if slices.dur is None:
        return slices
    if slices.stack is not None:
        ends = np.where(slices.dur == ENDLESS, NEVER, slices.ts + slices.dur)
        lanes = tracks.nested_lanes(slices.track, slices.ts, ends, slices.stack)
        return replace(slices, track=lanes)
    if slices.parent is not None:
        slices = slices.take(np.lexsort((-slices.dur, slices.ts)))
    elif (slices.ts[1:] < slices.ts[:-1]).any():
        slices = slices.take(np.argsort(slices.ts, kind="stable"))
    assert slices.dur is not None
    return replace(slices, track=tracks.lanes(slices.track, slices.ts, slices.dur, slices.parent))
