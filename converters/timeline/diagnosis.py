"""The group at the top: the first verdict, and under it the slowest requests, step by step."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from tracekit.columns.arrow import as_text
from tracekit.converters.timeline.arrows import FROM_CASE
from tracekit.converters.timeline.canvas import Canvas
from tracekit.converters.timeline.cases import Part
from tracekit.converters.timeline.shapes import Colour, Shape, Slices
from tracekit.converters.timeline.tracks import TOP, Section
from tracekit.text import format_duration

# Perfetto sorts the outermost groups by name, and no other starts so early in the alphabet.
GROUP = "Diagnosis: slowest requests"


def draw(canvas: Canvas) -> Iterator[Shape]:
    """It is the first layer, as a link selects the first slice with a given start and length."""
    if not canvas.cases:
        return
    group = canvas.tracks.get(TOP, GROUP, Section.FINDINGS)
    for number, case in enumerate(canvas.cases):
        title = f"{number + 1}. {format_duration(case.whole.dur)}: {case.cause}"
        track = canvas.tracks.get(group, title, Section.REQUESTS, number)
        yield _slices("slowest", track, case.whole, FROM_CASE + number)
    if verdict := next(iter(canvas.tables.rows("verdicts")), None):
        # A group's own slices show even while it is collapsed, and this one at any zoom.
        start, end = canvas.span
        arguments = {name: verdict[name] for name in ("cause", "culprit", "message", "advice")}
        colour = Colour.GREEN if verdict["cause"] == "healthy" else Colour.RED
        yield _slices(
            "verdict", group, Part(verdict["message"], start, end - start, colour, arguments)
        )


def _slices(category: str, track: int, whole: Part, arrow: int = 0) -> Slices:
    parts, parents = zip(*_flattened([whole], -1, []), strict=True)
    keys = dict.fromkeys(key for part in parts for key in part.arguments)
    columns = {key: pa.array([part.arguments.get(key) for part in parts]) for key in keys}
    return Slices(
        category,
        np.full(len(parts), track, np.int32),
        np.array([part.ts for part in parts], np.int64),
        np.array([part.dur for part in parts], np.int64),
        as_text(pa.array([part.name for part in parts])),
        columns,
        np.array([part.colour for part in parts]),
        np.array(parents, np.int64),
        arrow_out=np.where(np.arange(len(parts)) == 0, arrow, 0),
    )


def _flattened(
    parts: Sequence[Part], parent: int, rows: list[tuple[Part, int]]
) -> list[tuple[Part, int]]:
    """Add each part to `rows` with its parent's row, and then its own parts."""
    for part in parts:
        rows.append((part, parent))
        _flattened(part.parts, len(rows) - 1, rows)
    return rows
