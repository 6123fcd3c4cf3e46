"""The hops of each journey, joined by arrows from machine to machine."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from tracekit.analysis.latency.steps import StepNames
from tracekit.columns.arrow import Int64s, is_in, is_valid, to_numpy
from tracekit.columns.strings import map_to_ids, map_to_text
from tracekit.converters.timeline.arrows import TO_HOPS
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.shapes import Colour, Shape, Slices
from tracekit.converters.timeline.tracks import Section

_STAYS = ("turn", "request_rest", "reply_rest")
_HOP_ARGUMENTS = ("exchange", "journey", "error_ns")
_BELOW_VCPUS = 1 << 20


def below_vcpus(canvas: Canvas, name: str, place: int, machine: str) -> int:
    """Return a track of a machine, or of a domain that recorded nothing, under its vCPUs."""
    group = canvas.group_of(machine)
    return canvas.tracks.get(group, name, Section.VCPUS, _BELOW_VCPUS + place)


def has_hops(canvas: Canvas) -> bool:
    """With one point, hops would only repeat their exchanges."""
    return len(canvas.tables.rows("points")) > 1


def draw_hops(canvas: Canvas) -> Iterator[Shape]:
    """A hop is drawn in the machine where it ends. An exchange leads to its first."""
    if not has_hops(canvas):
        return
    track = partial(below_vcpus, canvas, "Journeys", 0)
    names, has_exchanges = StepNames(canvas.tables), canvas.tables.has_rows("exchanges")
    drawn, previous = 0, (0, -1)
    columns = ["dur", "hop", "kind", "from_point", "to_point", "_to_machine", *_HOP_ARGUMENTS]
    for rows in canvas.batches("hops", columns):
        owners, hops = _owners(rows), to_numpy(rows["hop"])
        is_first = np.diff(owners, prepend=previous[0]) != 0
        follows = ~is_first & (np.diff(hops, prepend=previous[1]) == 1)
        from_exchange = np.where(is_first & (owners > 0) & has_exchanges, TO_HOPS + owners, 0)
        # Each arrow has the number of the row that it leaves. The next batch may take up the last.
        leaving = drawn + 1 + np.arange(len(rows))
        yield Slices(
            "hop",
            map_to_ids(track, rows["_to_machine"]),
            to_numpy(rows["ts"]),
            to_numpy(rows["dur"]),
            map_to_text(names.name, rows["kind"], rows["from_point"], rows["to_point"]),
            {name: rows[name] for name in _HOP_ARGUMENTS},
            colour=np.where(is_in(rows["kind"], *_STAYS), Colour.OLIVE, Colour.BLUE),
            arrow_out=np.where(np.append(follows[1:], True), leaving, 0),
            arrow_in=np.where(follows, leaving - 1, from_exchange),
        )
        drawn, previous = drawn + len(rows), (owners[-1], hops[-1])


def _owners(hops: pa.RecordBatch) -> Int64s:
    """Number each hop's exchange, or else its journey, so that the two cannot be confused."""
    return np.where(
        is_valid(hops["exchange"]), to_numpy(hops["exchange"]), -to_numpy(hops["journey"])
    )
